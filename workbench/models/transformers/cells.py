"""Find which pixels of the original each token covers.

The processor is given a picture whose red grows with x and whose green grows with y. Each tile that comes
back then shows which rectangle it was cut from, whatever the processor does to crop, pad or split.
"""

import math
from collections.abc import Sequence
from inspect import signature
from typing import Any

import numpy as np
import torch
from PIL import Image

from workbench.prompt import Cells

_BLUE = 200  # marks the picture, as no processor pads with it
_LOW, _RANGE = 8, 239  # of the two ramps, which leaves room for a resampler's overshoot
_SHORTEST_SIDE = 8  # in pixels; a shorter ramp is all edge
_GOLDEN = (5**0.5 - 1) / 2


def coordinate_picture(size: tuple[int, int]) -> Image.Image:
    """The ramps are dithered, so that a mean over lines is finer than one level."""
    ramps = [(_LOW + _RANGE * (np.arange(side) + 0.5) / side).astype(np.float32) for side in size]
    dithers = [((np.arange(side) * _GOLDEN + 0.5) % 1).astype(np.float32) for side in size]
    pixels = np.full((size[1], size[0], 3), _BLUE, np.uint8)
    pixels[..., 0] = ramps[0][None] + dithers[1][:, None]
    pixels[..., 1] = ramps[1][:, None] + dithers[0][None]
    return Image.fromarray(pixels)


def read_rects(tiles: np.ndarray, size: tuple[int, int]) -> np.ndarray | None:
    """[tiles, 4]: where each tile of the coordinate picture lies. None if one is not a plain cut of it."""
    if min(size) < _SHORTEST_SIDE:
        return None
    rects = []
    for tile in tiles:
        inside = tile[..., 2] == _BLUE
        xs, ys = _ends(tile[..., 0], inside, size[0]), _ends(tile[..., 1].T, inside.T, size[1])
        if xs is None or ys is None:
            return None
        rects.append((xs[0], ys[0], xs[1], ys[1]))
    return np.array(rects)


def _ends(levels: np.ndarray, inside: np.ndarray, side: int) -> tuple[float, float] | None:
    """Fit a line to the ramp along the second axis, and give its values at both edges of the tile."""
    columns = np.flatnonzero(inside.any(0))
    values = ((levels * inside).sum(0)[columns] / inside.sum(0)[columns] - _LOW) / _RANGE * side
    # A resampler bends the ramp where it reaches past the picture's edge.
    straight = (values > min(2, side / 4)) & (values < side - min(2, side / 4))
    straight[:1] = straight[-1:] = False
    if straight.sum() < 2:
        return None
    places, level = columns[straight] + 0.5, side / _RANGE
    slope, start = np.polyfit(places, values[straight], 1)
    if slope <= 0 or np.abs(start + slope * places - values[straight]).max() > max(2 * level, 0.5):
        return None
    low, high = (
        next((edge for edge in (0, side) if abs(end - edge) < level / 2), round(float(end), 2))
        for end in (start, start + slope * levels.shape[1])
    )
    return low, high


def without_grid(count: int, size: tuple[int, int], rects: np.ndarray | None = None) -> Cells:
    return Cells(np.full((count, 4), np.nan), None, np.array([(0, 0, *size)]) if rects is None else rects)


def on_picture(shape: Sequence[int], size: tuple[int, int]) -> Cells:
    rects = np.array([(0, 0, *size)], float)
    return _with_order(_boxes(rects, *shape).reshape(-1, 4), 0, rects)


def on_tiles(rects: np.ndarray, count: int, size: tuple[int, int]) -> Cells:
    """Each tile has a square of tokens. Of several tiles, the largest is an overview of the others."""
    side = math.isqrt(count // len(rects))
    if side**2 * len(rects) != count:
        return without_grid(count, size, rects)
    boxes, overview = _boxes(rects, side, side), np.zeros((len(rects), side**2), bool)
    areas = (rects[:, 2:] - rects[:, :2]).prod(1)
    overview[areas > 1.2 * areas.min()] = True
    return _with_order(boxes.reshape(-1, 4), overview.ravel(), rects)


def packed(rects: np.ndarray, count: int, size: tuple[int, int], model: Any) -> Cells:
    """LLaVA-NeXT's layout. Its own code stitches, trims and shrinks the cells as it would their features."""
    config = model.config
    side = config.vision_config.image_size // config.vision_config.patch_size
    names = {"vision_feature_select_strategy", "vision_aspect_ratio"}
    options = {
        name: getattr(config, name) for name in names & {*signature(model.pack_image_features).parameters}
    }
    [rows], _ = model.pack_image_features(
        [torch.from_numpy(_boxes(rects, side, side))],
        torch.tensor([size[::-1]]),
        image_newline=torch.full((4,), torch.nan, dtype=torch.float64),
        **options,
    )
    boxes = rows.numpy()
    if len(boxes) != count:
        return without_grid(count, size, rects)
    # Of a very thin picture's tiles no whole row may be left, and then the overview is all there is.
    has_tiles = not np.isnan(boxes[side**2 :]).all()
    overview = np.arange(count) < side**2 * has_tiles
    if has_tiles:
        # Shrinking moves the cells apart and keeps their size, so each is widened to meet its neighbours.
        lines = int(np.isnan(boxes[:, 0]).sum())
        grid = boxes[side**2 :].reshape(lines, -1, 4)[:, :-1]
        if min(grid.shape[:2]) > 1:
            centres = (grid[..., :2] + grid[..., 2:]) / 2
            half = (centres[-1, -1] - centres[0, 0]) / (np.array(grid.shape[1::-1]) - 1) / 2
            grid[:] = np.concatenate([centres - half, centres + half], -1)
    return _with_order(boxes, overview, rects)


def shape_over(cells: Cells, size: tuple[int, int]) -> tuple[int, int]:
    """The rows and columns of a grid over the whole picture with cells the size of the finest tokens'."""
    if cells.order is None:
        return 0, 0
    boxes = cells.boxes[cells.order.ravel()]
    cols, rows = (
        np.maximum(1, np.round(size / np.median(boxes[:, 2:] - boxes[:, :2], 0))).astype(int).tolist()
    )
    return rows, cols


def _boxes(rects: np.ndarray, rows: int, cols: int) -> np.ndarray:
    """[tiles, rows * cols, 4]."""
    row, col = np.indices((rows, cols)).reshape(2, -1)
    corners = np.stack([col / cols, row / rows, (col + 1) / cols, (row + 1) / rows], 1)
    return np.tile(rects[:, None, :2], 2) + corners * np.tile(rects[:, None, 2:] - rects[:, None, :2], 2)


def _with_order(boxes: np.ndarray, overview: np.ndarray | int, rects: np.ndarray) -> Cells:
    finest = np.flatnonzero(~np.isnan(boxes[:, 0]) & (np.asarray(overview) == 0))
    corners, sizes = boxes[finest, :2], boxes[finest, 2:] - boxes[finest, :2]
    col, row = np.round((corners - corners.min(0)) / sizes.mean(0)).astype(int).T
    order = np.full((row.max() + 1, col.max() + 1), -1)
    order[row, col] = finest
    return Cells(boxes, order, rects) if order.min() >= 0 else Cells(boxes * np.nan, None, rects)
