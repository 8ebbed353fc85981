"""Qwen3-VL (dense): DeepStack, interleaved M-RoPE, timestamps as text, and boxes in thousandths."""
