"""A numbered category in each cell of a grid over its picture."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from workbench.viz.boxes import PALETTE
from workbench.viz.canvas import INK, WHITE, font, rgb_copy

COLORS = PALETTE[:-1]  # the last is grey, which would not stand out
_CELL, _LONGEST_SIDE, _SMALLEST_TEXT = 44, 1536, 8  # pixels


def draw_categories(
    image: Image.Image, grid: np.ndarray, colored: Sequence[int], extent: tuple[float, float]
) -> Image.Image:
    """The picture in grey, resized to fit the numbers. `extent` is as in `draw_heat`.

    The categories in `colored` get the `COLORS` in order, and the others none.
    """
    rows, cols = grid.shape
    zoom = min(_CELL * cols / extent[0], _LONGEST_SIDE / max(image.size))
    size = max(1, round(image.width * zoom)), max(1, round(image.height * zoom))
    canvas = rgb_copy(image).convert("L").resize(size).convert("RGB")
    width, height = extent[0] * zoom / cols, extent[1] * zoom / rows
    text_size = round(min(width, height) / 2.6)
    pen, colors = ImageDraw.Draw(canvas, "RGBA"), dict(zip(colored, COLORS))
    for (row, col), category in np.ndenumerate(grid):
        x, y = col * width, row * height
        fill = (*colors[category], 135) if category in colors else None
        pen.rectangle((x, y, x + width, y + height), fill, (*WHITE, 110))
        if text_size >= _SMALLEST_TEXT:
            centre = x + width / 2, y + height / 2
            pen.text(centre, str(category), WHITE, font(text_size), "mm", stroke_width=1, stroke_fill=INK)
    return canvas
