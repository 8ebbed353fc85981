"""Qwen2.5-VL: windowed vision attention, positions in real time, and boxes in resized pixels."""
