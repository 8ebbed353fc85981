"""Write a sweep's table and page to files."""

from __future__ import annotations

import csv
import json
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.errors import InputError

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
    file.write_bytes(text.encode(encoding, errors="backslashreplace"))
    return file


def _guarded(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return json.dumps(value, ensure_ascii=False)
    return "'" + value if isinstance(value, str) and _FORMULA.match(value) else value
