"""Read numpy and torch arrays as 8-bit pixels, refusing those that could mean two things."""

import sys
from typing import Any

import numpy as np

from workbench.cautions import caution
from workbench.errors import InputError

TWELVE_BITS = 4095
_CHANNEL_COUNTS = (1, 3, 4)
# Fractions that peak between 1 and this may be an overshot 0..1 picture or a very dark 0..255 one.
_LOWEST_CLEAR_PEAK = 16


def is_array(source: object) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(source, np.ndarray) or (torch is not None and isinstance(source, torch.Tensor))


def array_name(array: Any) -> str:
    return f"<{str(array.dtype).removeprefix('torch.')} array of shape {list(array.shape)}>"


def to_numpy(array: Any) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    tensor = array.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()


def channels_last(array: np.ndarray, name: str) -> np.ndarray:
    """[..., height, width, channels], from that or from [..., channels, height, width]."""
    first, last = (array.shape[axis] in _CHANNEL_COUNTS for axis in (-3, -1))
    if first and last:
        raise InputError(
            f"{name} is ambiguous: its channels could come first or last. "
            "Pass PIL images instead, made with Image.fromarray from [height, width, channels]."
        )
    if not first and not last:
        raise InputError(
            f"{name} has no axis of 1, 3 or 4 channels. "
            "Give pictures as [height, width, channels] or [channels, height, width]."
        )
    return array if last else np.moveaxis(array, -3, -1)


def white_level(array: np.ndarray, name: str, *, integers_are_levels: bool = False) -> int:
    """The value of white. With `integers_are_levels`, floats of only 0 and 1 are nearly black."""
    kind = array.dtype.kind
    if kind == "b":
        return 1
    if kind == "u" and array.itemsize <= 2:
        return 255 if array.itemsize == 1 else sixteen_bit_white(array, name)
    if kind not in "iuf":
        raise InputError(f"{name} does not hold numbers. Give uint8 pixels.")
    low, high = array.min(), array.max()
    if low >= -1e-3 and high <= 255.001:
        if kind != "f" or high >= _LOWEST_CLEAR_PEAK:
            return 255
        whole = all((part == np.rint(part)).all() for part in array)
        if high <= 1.001:
            return 255 if whole and integers_are_levels else 1
        if whole:
            return 255
    raise InputError(
        f"{name} has values from {low:g} to {high:g}, so its scale is ambiguous. "
        "Give uint8, or floats in 0..1 or 0..255, with any normalisation undone."
    )


def sixteen_bit_white(array: np.ndarray, name: str) -> int:
    """Sensors put 10 or 12 bits into 16 without saying so. A dark picture looks the same, so only warn."""
    if 0 < (peak := array.max()) <= TWELVE_BITS:
        caution(
            f"{name} reaches only {peak:,} of its 65,535 levels, so it looks nearly blank. "
            "If it holds fewer than 16 bits, pass an array scaled to 0..1."
        )
    return 65535


def to_uint8(array: np.ndarray, white: int) -> np.ndarray:
    if array.dtype == np.uint8 and white == 255:
        return array
    scaled = array.astype(np.float32)
    scaled *= 255 / white
    return np.rint(scaled, out=scaled).clip(0, 255, out=scaled).astype(np.uint8)
