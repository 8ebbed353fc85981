"""How a sweep's columns and values are written in its grids and plots."""

from typing import Any

from workbench.sweep.views.table import Table

BUDGETS = ("max_pixels", "total_pixels", "min_pixels", "nframes", "fps", "max_frames")
TITLES = {
    "iou": "IoU",
    "accuracy": "Accuracy at IoU 0.5",
    "exact_match": "Exact match",
    "contains": "Contains the answer",
    "yes_no": "Yes/no accuracy",
    "choice": "Choice accuracy",
    "vqa": "VQA accuracy",
    "anls": "ANLS",
    "relaxed": "Relaxed accuracy",
    "box_f1": "Box F1",
    "pointing": "Pointing accuracy",
    "answer_tokens": "Answer tokens",
    "image_tokens": "Image tokens",
    "prompt_tokens": "Prompt tokens",
    "logprob": "Log-probability of the answer",
    "seconds": "Seconds",
    "cells": "Cells",
    "failed": "Failed",
}


def shown(table: Table, name: str, value: Any) -> str:
    if value is None:
        return "none" if name == "media" else "default"
    if name in ("media", "model"):
        return table.short_names[name][value]
    if isinstance(value, bool) or name == "seed":
        return str(value)
    if isinstance(value, int | float):
        return f"{int(value):,}" if value == int(value) else f"{value:.6g}"
    return repr(value) if name == "stop" else str(value)
