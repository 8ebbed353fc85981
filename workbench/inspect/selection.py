"""Read a caller's choice of layers, heads, tokens or picture into checked indices."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar

from workbench.checks import check_int
from workbench.errors import InputError
from workbench.grounding import Box, Point
from workbench.prompt import Prompt

Selection = int | Iterable[int] | slice | None
_Returned = TypeVar("_Returned")


def select(name: str, chosen: Selection, count: int) -> list[int]:
    """Indices counted from 0, from one index, several, a slice, or None for all."""
    given = plain(chosen)
    if given is None or isinstance(given, slice):
        try:
            indices = list(range(count)[given or slice(None)])
        except (TypeError, ValueError):
            raise InputError(f"{name}={chosen!r}: give a slice of whole numbers, and no step of 0.") from None
    else:
        indices = [check_int(name, index, -count, count - 1) % count for index in as_list(given)]
    if not indices:
        raise InputError(f"{name} is empty: give at least one of 0 to {count - 1}, or None for all.")
    return indices


def as_list(chosen: Any) -> list[Any]:
    """One value or several."""
    return list(chosen) if isinstance(chosen, Iterable) and not isinstance(chosen, str) else [chosen]


def layer_or_layers(function: Callable[..., _Returned]) -> Callable[..., _Returned]:
    """Let a function that has a parameter `layer` or `layers` take either keyword."""
    names = list(inspect.signature(function).parameters)
    own, other = ("layer", "layers") if "layer" in names else ("layers", "layer")

    @wraps(function)
    def call(*args: Any, **options: Any) -> _Returned:
        if other in options:
            if own in options or own in names[: len(args)]:
                raise InputError(
                    f"{function.__name__} got both layer and layers, which mean the same: give one."
                )
            options[own] = options.pop(other)
        return function(*args, **options)

    return call


def plain(chosen: Any) -> Any:
    """Arrays and tensors as Python's own numbers and lists."""
    return chosen.tolist() if hasattr(chosen, "tolist") else chosen


def snapshot(chosen: Any) -> Any:
    """A selection that can be read again, and that the caller can no longer change."""
    chosen = plain(chosen)
    return [*chosen] if is_several(chosen) and not isinstance(chosen, slice | range | None) else chosen


def is_several(chosen: object) -> bool:
    """Whether a selection keeps its axis, as it would when indexing a tensor."""
    chosen = plain(chosen)
    return chosen is None or (isinstance(chosen, Iterable | slice) and not isinstance(chosen, str))


def media_of(region: object, media: int | None) -> int:
    """The picture that the caller named, or else a Box's or Point's own, or else the first."""
    if media is not None:
        return media
    return region.media if isinstance(region, Box | Point) else 0


def select_media(prompt: Prompt, media: int) -> int:
    count = len(prompt.spans)
    if not count:
        raise InputError("The prompt has no picture or video: ask again with one.")
    return check_int("media", media, -count, count - 1) % count
