"""Places in a picture. Coordinates are pixels of the upright original: x first, origin top left."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.errors import InputError

XY = tuple[float, float]
XYXY = tuple[float, float, float, float]


@dataclass(frozen=True)
class Box:
    """A box that an answer gave.

    Attributes:
        label: What the answer called it; empty if it gave no name.
        xyxy: Left, top, right, bottom. For a quad, the bounds of its corners.
        logprob: The log-probability of the tokens that spell its coordinates.
        media: The index of the picture or video that it refers to.
        quad: The four corners, if the answer gave a quadrilateral.
        problem: What is wrong with it, if it is malformed or out of range.
        span: Start and stop of its coordinates, in characters of the answer with its special tokens.
        time: The second of the video that it refers to, if the answer gave one.
    """

    label: str
    xyxy: XYXY
    logprob: float | None = None
    media: int = 0
    quad: tuple[XY, ...] | None = None
    problem: str | None = None
    span: tuple[int, int] = (0, 0)
    time: float | None = None


@dataclass(frozen=True)
class Point:
    """A point that an answer gave. The other attributes are those of `Box`."""

    label: str
    xy: XY
    logprob: float | None = None
    media: int = 0
    problem: str | None = None
    span: tuple[int, int] = (0, 0)
    time: float | None = None


def iou(a: Box | Sequence[float], b: Box | Sequence[float]) -> float:
    """Intersection over union. A quad counts as its bounds; an empty box overlaps nothing."""
    first, second = bounds(a), bounds(b)
    overlap = _area((*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:])))
    return overlap / (_area(first) + _area(second) - overlap) if overlap else 0.0


def bounds(box: Box | Sequence[float]) -> XYXY:
    """The checked (x1, y1, x2, y2) of a Box or of four numbers."""
    refusal = InputError(f"{box!r} is not a box: give a Box, or four finite numbers (x1, y1, x2, y2).")
    if isinstance(box, str | bytes):
        raise refusal
    try:
        x1, y1, x2, y2 = map(float, box.xyxy if isinstance(box, Box) else box)
    except (TypeError, ValueError):
        raise refusal from None
    if not all(map(math.isfinite, (x1, y1, x2, y2))):
        raise refusal
    return x1, y1, x2, y2


def _area(xyxy: Sequence[float]) -> float:
    x1, y1, x2, y2 = xyxy
    return max(x2 - x1, 0.0) * max(y2 - y1, 0.0)


def position_text(region: Box | Point) -> str:
    """As in "40, 40, 120, 120 px at 1.5 s (cut off)"."""
    numbers = ", ".join(f"{value:.0f}" for value in (region.xyxy if isinstance(region, Box) else region.xy))
    time = "" if region.time is None else f" at {region.time:g} s"
    return f"{numbers} px{time}" + (f" ({region.problem})" if region.problem else "")
