"""Frames to a video file."""

import os
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from workbench.checks import check_number
from workbench.errors import InputError


def write_clip(path: str | os.PathLike[str], frames: Iterable[Image.Image | np.ndarray], fps: float) -> Path:
    """Write frames of one size (PIL images, or uint8 [height, width, 3]) as an H.264 mp4."""
    import av

    rate = Fraction(check_number("fps", fps, 0.01, 1000)).limit_denominator(1001)
    arrays = _rgb_arrays(frames)
    height, width, _ = arrays[0].shape
    target = Path(path)
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {target}: there is no folder {target.parent}. Create it first.")
    # Given a name, FFmpeg would read a colon in it as a protocol.
    with target.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, options={"crf": "18", "preset": "veryfast"})
        stream.width, stream.height = width, height
        # Every player reads 4:2:0, but it cannot hold an odd side.
        stream.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        for array in arrays:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(array, format="rgb24")))
        container.mux(stream.encode())
    return target


def _rgb_arrays(frames: Iterable[Image.Image | np.ndarray]) -> list[np.ndarray]:
    arrays = [np.asarray(f.convert("RGB") if isinstance(f, Image.Image) else f) for f in frames]
    if not arrays:
        raise InputError("A clip needs frames, and there are none: give at least one.")
    for index, array in enumerate(arrays):
        if array.dtype != np.uint8 or array.shape[2:] != (3,) or not array.size:
            raise InputError(
                f"Frame {index} is {array.dtype} {list(array.shape)}: "
                "give a PIL image, or uint8 [height, width, 3]."
            )
        if array.shape != arrays[0].shape:
            raise InputError(
                f"Frame {index} has shape {list(array.shape)} but frame 0 has {list(arrays[0].shape)}: "
                "resize them to one size."
            )
    return arrays
