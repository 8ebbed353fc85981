"""Qwen3.5 and Qwen3.6: Qwen3-VL's tower and prompts, with gated delta nets in three layers of four."""
