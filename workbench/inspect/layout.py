"""Between pixels of the original and tokens of the prompt."""

from __future__ import annotations

import numpy as np
from PIL import Image

from workbench.prompt import Visual


def to_grid(visual: Visual, values: np.ndarray) -> np.ndarray:
    """Lay one value per token out as `visual.grid_shape`, keeping the sum.

    Tiles are stitched together, and each cell of their overview is spread over the cells that it covers.
    """
    *tiles, overview = visual.views
    if not tiles:
        return values.reshape(visual.grid_shape)
    down, across = visual.tiling
    stitched = values[: -overview.num_tokens].reshape(down, across, overview.rows, overview.cols)
    whole = values[-overview.num_tokens :].reshape(overview.rows, overview.cols)
    spread = whole.repeat(down, 0).repeat(across, 1) / (down * across)
    return stitched.swapaxes(1, 2).reshape(visual.grid_shape) + spread


def backdrops(visual: Visual) -> list[Image.Image]:
    """What to draw on: the original picture, or the first resized frame of each of a video's time steps."""
    if visual.original is not None:
        return [visual.original]
    (width, height), (full_width, full_height) = visual.source_size, visual.extent
    _, rows, cols, _ = visual.pixels.shape
    content = (0, 0, cols * width / full_width, rows * height / full_height)
    frames = visual.pixels[:: len(visual.pixels) // visual.views[0].frames]
    scale = min(1, max(rows, cols, 448) / max(width, height))
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    return [Image.fromarray(frame).resize(size, box=content) for frame in frames]
