"""The text boxes that hold settings, and how to read them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from workbench.errors import InputError


@dataclass(frozen=True)
class Field:
    name: str  # as the Python API spells it
    label: str
    read: Callable[[str], Any]
    wanted: str
    when_empty: str
    initial: str = ""


def _area(text: str) -> int:
    return math.prod(int(factor) for factor in re.split("[*x×]", text))


def _layers(text: str) -> list[int]:
    chosen: list[int] = []
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d{1,3})\s*[-–]\s*(\d{1,3})\s*", part)
        if span and int(span[1]) > int(span[2]):
            raise ValueError(part)
        chosen += range(int(span[1]), int(span[2]) + 1) if span else [int(part)]
    return chosen


# Text boxes rather than number boxes, which turn a typing slip into an empty value without a word.
FIELDS = (
    Field("max_pixels", "Pixel budget", _area, "an area, such as 256*28*28 or 640x480", "default"),
    Field("temperature", "Temperature", float, "a number, such as 0.7", "0"),
    Field("top_p", "Top p", float, "a number, such as 0.9", "1"),
    Field("seed", "Seed", int, "a whole number", "random"),
    Field("max_tokens", "Max tokens", int, "a whole number", "what fits", "256"),
    Field("fps", "Video fps", float, "a number, such as 2", "default"),
)
LAYERS = Field("layers", "Layers", _layers, "numbers or ranges, such as 3, 20-23", "all")


def read_field(field: Field, text: str | None) -> Any:
    """None for an empty box. The range is left to the API that takes the value."""
    if not (text := (text or "").strip()):
        return None
    try:
        return field.read(text)
    except ValueError:
        raise InputError(f"{field.label} is {text!r}: give {field.wanted}, or leave it empty.") from None


def read_settings(texts: Sequence[str | None]) -> dict[str, Any]:
    """One text for each of FIELDS. As with `llm.ask`, an answer is greedy unless told otherwise."""
    values = {field.name: read_field(field, text) for field, text in zip(FIELDS, texts, strict=True)}
    return {"temperature": 0} | {name: value for name, value in values.items() if value is not None}
