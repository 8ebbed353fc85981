"""A region that was edited, drawn on its picture, and the script with which a user drags one."""

from pathlib import Path

import numpy as np
from PIL import Image

from workbench.grounding.regions import XYXY
from workbench.viz.canvas import INK, rgb_copy, stroke

PICKER_SCRIPT = Path(__file__).with_name("region.js")  # defines the element <wb-region>
_AMBER = (255, 196, 0)  # as in region.js
_SHADE = 215  # the opacity over a hidden cell, out of 255


def mark_region(picture: Image.Image, size: tuple[int, int], box: XYXY, hidden: np.ndarray) -> Image.Image:
    """A copy with the box outlined and the cells [cells, 4] darkened. Both are in pixels of `size`.

    Where tiles have an overview, a place that only the overview's cell covers is half as dark.
    """
    canvas = rgb_copy(picture)
    scale = np.tile(np.divide(canvas.size, size), 2)
    depth = np.zeros(canvas.size[::-1], np.float32)
    for x1, y1, x2, y2 in (hidden * scale).round().clip(0).astype(int):
        depth[y1:y2, x1:x2] += 1
    if depth.any():
        canvas.paste(INK, mask=Image.fromarray((_SHADE / depth.max() * depth).astype(np.uint8)))
    x1, y1, x2, y2 = np.multiply(box, scale).tolist()
    corners = [(x1, y1), (x2, y1), (x2, y2), (x1, y2)]
    sides, width = list(zip(corners, [*corners[1:], corners[0]])), max(1.5, max(canvas.size) / 170)
    stroke(canvas, sides, 2 * width, INK)
    stroke(canvas, sides, width, _AMBER)
    return canvas
