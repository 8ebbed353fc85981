"""Choose a size on the token grid, and resample to it exactly as the reference does."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

# A band of this many pixels fits in a core's cache.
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
    (width, height), (new_width, new_height) = image.size, size
    threads = thread_count()
    small = max(width * height, new_width * new_height) < 4 * _BAND_PIXELS
    if small or threads == 1 or image.size == size or not _rows_first(image.size, size):
        return np.array(image.resize(size, resample))

    # Pillow resamples each row alone, rounds to 8 bits, then resamples each column alone. So the
    # passes can be cut into bands for threads without changing a bit.
    image.load()
    rows = max(1, _BAND_PIXELS // max(width, new_width))
    columns = max(1, _BAND_PIXELS // max(height, new_height))
    between = Image.new("RGB", (new_width, height), None)
    result = np.empty((new_height, new_width, 3), np.uint8)

    def across(top: int) -> None:
        band = image.crop((0, top, width, min(top + rows, height)))
        between.paste(band.resize((new_width, band.height), resample), (0, top))

    def down(left: int) -> None:
        band = between.crop((left, 0, min(left + columns, new_width), height))
        result[:, left : left + columns] = np.asarray(band.resize((band.width, new_height), resample))

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(across, range(0, height, rows)))
        list(pool.map(down, range(0, new_width, columns)))
    return result


def _rows_first(old: tuple[int, int], new: tuple[int, int]) -> bool:
    """Whether every Pillow version starts with the rows. Newer ones do not when mostly the height shrinks."""
    lost_width, lost_height = old[0] - new[0], old[1] - new[1]
    return lost_height <= 0 or (lost_height <= 2 * lost_width and old[1] <= 100 * old[0])


def resize_picture(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """A uint8 [height, width, 3] frame at `size`, as Pillow resizes it."""
    return frame if frame.shape[:2] == size[::-1] else resize_image(Image.fromarray(frame), size)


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
