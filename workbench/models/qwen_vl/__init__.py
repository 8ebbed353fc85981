"""Qwen-VL-Chat: a fixed square picture, a resampler, and none of the checkpoint's own code."""
