"""Decode chosen frames with decord, for comparison with pipelines built on it.

decord trusts headers, and can hang or silently return the wrong frame. So PyAV supplies the
times, files of the kinds that decord misreads are refused, and two frames are compared with PyAV's.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.errors import InputError
from workbench.media.sources import formats
from workbench.media.sources.files import MediaFile
from workbench.media.video.clips import Clip, Frames
from workbench.media.video.container import Packets
from workbench.media.video.pyav_reader import PacketMismatch, indexed_clip

_CONTAINERS = ("mov", "matroska", "avi")
# Mean difference in levels. Two FFmpeg versions round colours differently by less than this.
_TOLERANCE = 2.0


def decord_clip(file: MediaFile, packets: Packets) -> Clip:
    if packets.damage:
        raise _refusal(file, f"it is damaged ({packets.damage})")
    if formats.video_format(file.head()) not in _CONTAINERS:
        raise _refusal(file, "it is not MP4, QuickTime, Matroska, WebM or AVI")
    if not packets.shown.all():
        raise _refusal(file, "an edit list hides some of its frames")
    try:
        reference = indexed_clip(file, packets)
    except PacketMismatch:
        raise _refusal(file, "its packets do not match its frames") from None

    def frames(indices: Sequence[int]) -> Frames:
        ends = sorted({indices[0], indices[-1]})
        try:
            expected = dict(zip(ends, reference.frames(ends), strict=True))
        except PacketMismatch:
            raise _refusal(file, "its packets do not match its frames") from None
        for index, frame in zip(indices, _decode(file, indices, len(packets.pts))):
            if index in expected and not _agree(frame, expected[index]):
                raise _refusal(file, f"its frame {index} differs from PyAV's")
            yield frame

    return dataclasses.replace(reference, frames=frames)


def _decode(file: MediaFile, indices: Sequence[int], total: int) -> Frames:
    decord = _import_decord()
    try:
        with file.open() as stream:
            reader = decord.VideoReader(stream if isinstance(file.content, bytes) else str(file.content))
        if len(reader) != total:
            raise _refusal(file, f"it counts {len(reader)} frames where there are {total}")
        for index in indices:
            # Other code may have asked decord for torch tensors, process-wide.
            frame = reader[index]
            yield frame.asnumpy() if hasattr(frame, "asnumpy") else np.asarray(frame)
    except (decord.DECORDError, RuntimeError) as error:
        raise _refusal(file, "it cannot decode the video stream") from error


def _import_decord() -> Any:
    # Importing decord before torch can crash the process when CUDA starts.
    import torch  # noqa: F401

    try:
        import decord
    except ImportError:
        raise InputError(
            "backend='decord' needs `pip install decord`. Or leave the default, 'pyav'."
        ) from None
    return decord


def _agree(frame: np.ndarray, expected: np.ndarray) -> bool:
    return frame.shape == expected.shape and np.abs(frame.astype(np.int16) - expected).mean() <= _TOLERANCE


def _refusal(file: MediaFile, reason: str) -> InputError:
    return InputError(f"decord would misread {file.name}: {reason}. Use backend='pyav', the default.")
