"""Cut a picture into square tiles and an overview, through the same sizes as Idefics3's processor."""

import math
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from workbench.media import MediaOptions

# The vocabulary has markers for this many rows and columns.
_MOST_TILES_A_SIDE = 6


def choose_edge(size: tuple[int, int], tile: int, default: int, options: MediaOptions) -> int:
    """The long edge whose tiles best meet the pixel budget. `tile` itself means a single tile."""

    def pixels(edge: int) -> int:
        return math.prod(_tile_counts(_scaled(size, edge), tile)) * tile**2

    edge = default
    while options.min_pixels and pixels(edge) < options.min_pixels and edge < _MOST_TILES_A_SIDE * tile:
        edge += tile
    while options.max_pixels and pixels(edge) > options.max_pixels and edge > tile:
        edge -= tile
    return edge


def whole_picture(image: Image.Image, edge: int, tile: int) -> np.ndarray:
    """uint8 [1, tile, tile, 3]."""
    return _resize(_resize(np.array(image), _scaled(image.size, edge)), (tile, tile))[None]


def tiled_picture(image: Image.Image, edge: int, tile: int) -> tuple[np.ndarray, int, int]:
    """uint8 [rows * cols + 1, tile, tile, 3] with the overview last, then rows and cols."""
    scaled = _scaled(image.size, edge)
    cols, rows = _tile_counts(scaled, tile)
    pixels = _resize(_resize(np.array(image), scaled), (cols * tile, rows * tile))
    tiles = pixels.reshape(rows, tile, cols, tile, 3).swapaxes(1, 2).reshape(-1, tile, tile, 3)
    return np.concatenate([tiles, _resize(pixels, (tile, tile))[None]]), rows, cols


@cache
def resampler() -> str:
    """transformers resizes with torch where torch has Lanczos. Pillow's differs by up to two levels."""
    try:
        F.interpolate(torch.zeros(1, 3, 8, 8, dtype=torch.uint8), (4, 4), mode="lanczos", antialias=True)
    except (NotImplementedError, ValueError):
        return "pillow"
    return "torch"


def _resize(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if pixels.shape[1::-1] == size:
        return pixels
    # torch's kernel fails an internal check on a side of one pixel.
    if resampler() == "pillow" or 1 in (*size, *pixels.shape[:2]):
        return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.LANCZOS))
    planes = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    return F.interpolate(planes, size[::-1], mode="lanczos", antialias=True)[0].permute(1, 2, 0).numpy()


def _short_side(size: tuple[int, int], long_side: int) -> int:
    ratio = size[0] / size[1]
    return int(long_side / ratio if ratio >= 1 else long_side * ratio)


def _scaled(size: tuple[int, int], edge: int) -> tuple[int, int]:
    short = _short_side(size, edge)
    short = max(short + short % 2, 1)
    return (edge, short) if size[0] >= size[1] else (short, edge)


def _tile_counts(size: tuple[int, int], tile: int) -> tuple[int, int]:
    """Columns and rows."""
    along = math.ceil(max(size) / tile)
    across = max(math.ceil(_short_side(size, along * tile) / tile), 1)
    return (along, across) if size[0] >= size[1] else (across, along)
