"""Read a caller's choice of layers, heads, tokens or picture into checked indices."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from workbench.checks import check_int
from workbench.errors import InputError
from workbench.grounding import Box, Point
from workbench.prompt import Prompt

Selection = int | Iterable[int] | slice | None


def select(name: str, chosen: Selection, count: int) -> list[int]:
    """Indices counted from 0, from one index, several, a slice, or None for all."""
    given = plain(chosen)
    if given is None or isinstance(given, slice):
        try:
            given = range(count)[given or slice(None)]
        except (TypeError, ValueError):
            raise InputError(f"{name}={chosen!r}: give a slice of whole numbers, and no step of 0.") from None
    listed = list(given) if is_several(given) else [given]
    if not listed:
        raise InputError(f"{name} is empty: give at least one of 0 to {count - 1}, or None for all.")
    return [check_int(name, index, -count, count - 1) % count for index in listed]


def plain(chosen: Any) -> Any:
    """Arrays and tensors as Python's own numbers and lists."""
    return chosen.tolist() if hasattr(chosen, "tolist") else chosen


def is_several(chosen: object) -> bool:
    """Whether a selection keeps its axis, as it would when indexing a tensor."""
    chosen = plain(chosen)
    return chosen is None or (isinstance(chosen, Iterable | slice) and not isinstance(chosen, str))


def media_of(place: object, media: int | None) -> int:
    """The picture that the caller named, or else a Box's or Point's own, or else the first."""
    if media is not None:
        return media
    return place.media if isinstance(place, Box | Point) else 0


def select_media(prompt: Prompt, media: int) -> int:
    count = len(prompt.spans)
    if not count:
        raise InputError("The prompt has no picture or video: ask again with one.")
    return check_int("media", media, -count, count - 1) % count
