"""Choose a size on the token grid, and resample to it exactly as the reference does."""

import math
import os

import numpy as np
from PIL import Image

# A band of this many pixels stays in the cache between Pillow's passes.
_BAND_PIXELS = 1 << 18
_MAX_THREADS = 8


def smart_resize(
    height: int, width: int, factor: int, min_pixels: float, max_pixels: float
) -> tuple[int, int]:
    """The (height, width) in whole cells of `factor` that qwen-vl-utils chooses.

    Where it would shrink a thin picture's side to nothing, that side is one cell, and the other
    gives way to stay within `max_pixels`.
    """
    rows, columns = (max(1, round(side / factor)) for side in (height, width))
    area = rows * columns * factor**2
    if area > max_pixels:
        shrink = math.sqrt(height * width / max_pixels)
        most = int(max_pixels // factor**2)
        rows, columns = (max(1, min(most, math.floor(side / shrink / factor))) for side in (height, width))
    elif area < min_pixels:
        grow = math.sqrt(min_pixels / (height * width))
        rows, columns = (math.ceil(side * grow / factor) for side in (height, width))
    return rows * factor, columns * factor


def resize_image(
    image: Image.Image, size: tuple[int, int], resample: int = Image.Resampling.BICUBIC
) -> np.ndarray:
    """An RGB image at `size` (width, height) as uint8 [height, width, 3], bit for bit `image.resize`."""
    return np.array(image.resize(size, resample))


def resize_frame(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A uint8 [height, width, 3] frame at `size`, as torchvision resizes it: bicubic in float32."""
    import torch

    if frame.shape[:2] == size[::-1]:
        return frame
    planes = torch.from_numpy(frame.astype(np.float32)).permute(2, 0, 1)[None]
    resized = torch.nn.functional.interpolate(planes, size[::-1], mode="bicubic", antialias=True)
    return resized[0].clamp_(0, 255).round_().to(torch.uint8).permute(1, 2, 0).numpy()


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_THREADS)
