"""Qwen3-VL, Qwen3.5 and Qwen3.6 with mixtures of experts in place of their MLPs."""
