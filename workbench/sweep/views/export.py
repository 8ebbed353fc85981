"""Write a sweep's table, page and boxes to files."""

from __future__ import annotations

import csv
import json
import math
import os
import re
import shutil
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from workbench.errors import InputError
from workbench.sweep.cell import Cell

if TYPE_CHECKING:
    import pandas as pd

# Text that starts with an apostrophe gets one too, so that removing the first always restores the text.
_FORMULA = re.compile(r"['\t\r]|\s*[=+\-@＝＋－＠]")


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> Path:
    guarded = frame.astype(object).map(_guarded).rename(columns=_guarded)
    # Excel needs the byte order mark to read UTF-8.
    text = guarded.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\r\n")
    return write_text(path, text, "utf-8-sig")


def write_text(path: str | os.PathLike[str], text: str, encoding: str = "utf-8") -> Path:
    file = Path(path).expanduser()
    if file.is_dir():
        raise InputError(f"{file} is a folder: give the name of a file.")
    file.parent.mkdir(parents=True, exist_ok=True)
    data, target = text.encode(encoding, errors="backslashreplace"), file.resolve()
    if file.exists() and not file.is_file():  # a pipe or a terminal cannot be replaced
        file.write_bytes(data)
        return file
    # A write that fails must leave the older file whole.
    partial = target.with_name(f".{uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        if target.exists():
            shutil.copymode(target, partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return file


def write_coco(cells: Sequence[Cell], path: str | os.PathLike[str]) -> Path:
    answered = [cell for cell in cells if not cell.error]
    keys = [(cell.columns.get("image_id"), cell.columns.get("category_id")) for cell in answered]
    if any(None in key for key in keys):
        raise InputError(
            "to_coco needs an image_id and a category_id in every row: sweep a COCO file, or add the columns."
        )
    if len(set(keys)) < len(keys):
        raise InputError(
            "Several cells answer for the same picture and class, and COCO would count their boxes as "
            "duplicates. Export one setting at a time, as in s[s.df['max_pixels'] == 200704].to_coco(path)."
        )
    detections = []
    for cell, (image, category) in zip(answered, keys):
        for box in cell.boxes:
            x1, y1, x2, y2 = box.xyxy
            bbox, score = [x1, y1, max(0, x2 - x1), max(0, y2 - y1)], math.exp(box.logprob or 0)
            detections.append({"image_id": image, "category_id": category, "bbox": bbox, "score": score})
    if failed := len(cells) - len(answered):
        warnings.warn(f"{failed:,} cells failed, so COCO will count their objects as missed.", stacklevel=3)
    if not detections:
        warnings.warn("No answer has a box, so the file holds an empty list.", stacklevel=3)
    return write_text(path, json.dumps(detections))


def _guarded(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False)
    return "'" + value if isinstance(value, str) and _FORMULA.match(value) else value
