"""From the corners that a model wrote, in any syntax, to a checked Box or Point."""

from typing import NamedTuple

from workbench.grounding.regions import XY, Box, Point

# Scaling rounds, so a corner on the picture's edge may land this many pixels past it.
_SLACK = 1e-6


class Found(NamedTuple):
    """A region as an answer spells it, in the model's units."""

    label: str
    corners: list[XY]
    span: tuple[int, int]
    problem: str | None = None
    time: float | None = None
    named_axes: bool = False  # the answer itself says which number is x


def place(found: Found, scale: XY, size: tuple[int, int]) -> Box | Point:
    """One corner (in model units) makes a point, four a quad, and any other number a box around them.

    A bad region is kept and flagged, because a model's mistakes are results too. Its coordinates are
    clipped to the picture and put in order, so it is always safe to crop or draw.
    """
    (label, corners, span, problem, time, _), (width, height) = found, size
    given = [(x * scale[0], y * scale[1]) for x, y in corners]
    inside = [(min(max(x, 0.0), float(width)), min(max(y, 0.0), float(height))) for x, y in given]
    problems = [problem] if problem else []
    if scale[0] < width and _look_like_fractions(corners):
        problems.append("these look like fractions of the picture")
    if any(abs(x - u) > _SLACK or abs(y - v) > _SLACK for (x, y), (u, v) in zip(given, inside)):
        problems.append("outside the picture")
    if len(inside) == 1:
        return Point(label, inside[0], problem="; ".join(problems) or None, span=span, time=time)

    xs, ys = zip(*given)
    if len(given) == 2 and (xs[0] > xs[1] or ys[0] > ys[1]):
        problems.append("corners reversed")
    if min(xs) == max(xs) or min(ys) == max(ys):
        problems.append("no area")
    xs, ys = zip(*inside)
    return Box(
        label,
        (min(xs), min(ys), max(xs), max(ys)),
        quad=tuple(inside) if len(inside) == 4 else None,
        problem="; ".join(problems) or None,
        span=span,
        time=time,
    )


def _look_like_fractions(corners: list[XY]) -> bool:
    values = [value for corner in corners for value in corner]
    if not all(0 <= value <= 1 for value in values):
        return False
    return any(value % 1 for value in values) or values == [0, 0, 1, 1]
