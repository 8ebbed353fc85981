"""Boxes, quads and points drawn on their picture."""

import math
from collections.abc import Sequence
from itertools import cycle

from PIL import Image, ImageDraw

from workbench.errors import InputError
from workbench.grounding import Box, Point, iou
from workbench.grounding.regions import XY, XYXY, bounds
from workbench.viz.canvas import INK, WHITE, Color, Segment, font, one_line, rgb_copy, stroke

# Each is dark enough to carry white text at a contrast of 4.5 or more.
PALETTE: list[Color] = [
    (0, 102, 221),
    (204, 68, 0),
    (0, 128, 96),
    (152, 56, 200),
    (208, 32, 104),
    (0, 120, 150),
    (136, 104, 0),
    (80, 90, 110),
]


def draw_boxes(image: Image.Image, boxes: Sequence[Box], points: Sequence[Point] = ()) -> Image.Image:
    """A copy of the picture with labelled boxes and points, one colour to a label.

    A flagged box is dashed, a flagged point is hollow, and their labels say what is wrong.
    """
    canvas = rgb_copy(image)
    regions: list[Box | Point] = [*boxes, *points]
    for region in regions:
        if not isinstance(region, Box | Point):
            raise InputError(f"Cannot draw {region!r}: give a Box(label, xyxy) or a Point(label, xy).")
    # A picture is shown shrunk to a column, so marks follow its size. On a panorama they must still fit.
    side = min(max(canvas.size), 3 * min(canvas.size))
    line, text_size = max(2, round(side / 170)), max(12, round(side / 34))
    colors = dict(zip(dict.fromkeys(region.label for region in regions), cycle(PALETTE)))

    anchors = [_draw_region(canvas, region, line, colors[region.label]) for region in regions]
    taken: list[XYXY] = []
    for region, anchor in zip(regions, anchors):
        if region.label.strip() or region.problem:
            tag = _tag(region, text_size, canvas.width, colors[region.label])
            taken.append(_free_spot(anchor, tag.size, canvas.size, taken))
            canvas.paste(tag, (round(taken[-1][0]), round(taken[-1][1])))
    return canvas


def _draw_region(canvas: Image.Image, region: Box | Point, line: int, color: Color) -> XYXY:
    """Draw the region and return the bounds that its label goes by.

    A white rim keeps it visible on its own colour.
    """
    if isinstance(region, Point):
        x1, y1, x2, y2 = bounds((*region.xy, *region.xy))
        segments, width = [(region.xy, region.xy)], 4 * line
    else:
        x1, y1, x2, y2 = bounds(region)
        corners = region.quad or ((x1, y1), (x2, y1), (x2, y2), (x1, y2))
        segments, width = list(zip(corners, (*corners[1:], corners[0]))), line
        # The corner of a slanted quad's bounds can be far from the quad, so start at one of its top two.
        x1 = min(x for x, _ in sorted(corners, key=lambda corner: corner[1])[:2])
        if region.problem:
            segments = [dash for start, end in segments for dash in _dashes(start, end, 3 * line)]
    stroke(canvas, segments, width + max(1.5, 0.6 * line), WHITE)
    stroke(canvas, segments, width, color)
    if isinstance(region, Point) and region.problem:
        stroke(canvas, segments, 2 * line, WHITE)
    return x1 - width / 2, y1 - width / 2, x2 + width / 2, y2 + width / 2


def _dashes(start: XY, end: XY, length: float) -> list[Segment]:
    steps = 2 * round(math.dist(start, end) / length / 2) + 1  # odd, so that both corners are inked

    def at(step: int) -> XY:
        return start[0] + (end[0] - start[0]) * step / steps, start[1] + (end[1] - start[1]) * step / steps

    return [(at(step), at(step + 1)) for step in range(0, steps, 2)]


def _tag(region: Box | Point, size: int, max_width: int, color: Color) -> Image.Image:
    text = f"{region.label} ({region.problem})" if region.problem else region.label
    padding = round(0.4 * size)
    text = one_line(text, size, max_width - 2 * padding)
    width, height = math.ceil(font(size).getlength(text)) + 2 * padding, round(1.5 * size)
    paper, ink = (WHITE, INK) if region.problem else (color, WHITE)
    tag = Image.new("RGB", (width, height), paper)
    pen = ImageDraw.Draw(tag)
    pen.rectangle((0, 0, width - 1, height - 1), outline=color, width=max(1, size // 12))
    pen.text((padding, height / 2), text, ink, font(size), anchor="lm")
    return tag


def _free_spot(anchor: XYXY, tag: tuple[int, int], picture: tuple[int, int], taken: list[XYXY]) -> XYXY:
    """Where a tag goes: inside the picture, at a corner of its region, covering other tags least."""
    (x1, y1, x2, y2), (width, height) = anchor, tag
    spots = []
    for y in (y1 - height, y1, y2, y2 - height):
        for x in (x1, x2 - width):
            left, top = round(max(min(x, picture[0] - width), 0)), round(max(min(y, picture[1] - height), 0))
            spots.append((left, top, left + width, top + height))
    return min(spots, key=lambda spot: sum(iou(spot, other) for other in taken))
