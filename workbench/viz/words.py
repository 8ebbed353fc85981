"""A word written in each cell of a grid over its picture."""

import math

import numpy as np
from PIL import Image, ImageDraw

from workbench.viz.canvas import INK, WHITE, font, one_line, rgb_copy

_CELL, _LONGEST_SIDE = 96, 1536  # pixels
_MOST_CELLS = 20  # a side; more could not be read


def draw_words(
    image: Image.Image, words: np.ndarray, weights: np.ndarray, extent: tuple[float, float]
) -> Image.Image:
    """The picture, resized to fit the words. The grids are [rows, cols]; `extent` is as in `draw_heat`.

    A word is darker the higher its weight, from 0 to 1. On a fine grid, a block shows its weightiest.
    """
    block = math.ceil(max(words.shape) / _MOST_CELLS)
    rows, cols = words.shape
    zoom = min(_CELL / block * cols / extent[0], _LONGEST_SIDE / max(image.size))
    size = max(1, round(image.width * zoom)), max(1, round(image.height * zoom))
    canvas = Image.blend(rgb_copy(image).resize(size), Image.new("RGB", size, WHITE), 0.45)
    width, height = extent[0] * zoom / cols, extent[1] * zoom / rows
    text_size = max(8, round(min(block * width / 5.5, block * height / 1.6)))
    pen = ImageDraw.Draw(canvas, "RGBA")
    for top in range(0, rows, block):
        for left in range(0, cols, block):
            part = np.s_[top : top + block, left : left + block]
            (down, across), best = words[part].shape, weights[part].argmax()
            x1, y1, x2, y2 = left * width, top * height, (left + across) * width, (top + down) * height
            pen.rectangle((x1, y1, x2, y2), outline=(*WHITE, 150))
            word = str(words[part].flat[best])
            text = one_line(word, text_size, x2 - x1 - 4) or one_line(repr(word), text_size, x2 - x1 - 4)
            strength = math.sqrt(min(max(float(weights[part].flat[best]), 0), 1))
            ink = tuple(round(135 + (dark - 135) * strength) for dark in INK)
            centre = (x1 + x2) / 2, (y1 + y2) / 2
            pen.text(centre, text, ink, font(text_size), "mm", stroke_width=2, stroke_fill=WHITE)
    return canvas
