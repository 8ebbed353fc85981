"""Qwen2-VL: native-resolution pictures and video, M-RoPE, and boxes in thousandths."""
