"""Decoded frames and their times."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.checks import check_int, check_number
from workbench.errors import InputError
from workbench.media.video.clips import picture_clip, read_frames


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Video:
    """Frames ready to be shown to a model.

    Build one from a 4-D array or a list of pictures, with `fps` or `timestamps`; with neither,
    the rate is 2 frames a second. A uint8 [frames, height, width, 3] array is kept, not copied.
    """

    frames: np.ndarray
    """uint8 [frames, height, width, 3]."""
    timestamps: tuple[float, ...]
    """When each frame appears, in seconds from the first frame of the source."""
    fps: float
    """The rate at which these frames sample the source."""
    source_size: tuple[int, int]
    """The upright (width, height) before any resize."""

    def __init__(
        self,
        frames: Any,
        timestamps: Any = None,
        fps: float | None = None,
        source_size: tuple[int, int] | None = None,
    ) -> None:
        if fps is not None:
            fps = check_number("fps", fps, 0, above=True)
        clip = picture_clip(frames, fps)
        times = clip.timeline.times
        if timestamps is not None:
            times = _checked_times(timestamps, len(times))
        if fps is None:
            span = times[-1] - times[0]
            fps = float((len(times) - 1) / span) if span else clip.timeline.rate
        if not _is_decoded(frames):
            frames = read_frames(clip, range(len(times)))
        object.__setattr__(self, "frames", frames)
        object.__setattr__(self, "timestamps", tuple(times.tolist()))
        object.__setattr__(self, "fps", fps)
        object.__setattr__(
            self, "source_size", clip.size if source_size is None else _checked_size(source_size)
        )

    def __len__(self) -> int:
        return len(self.frames)

    def __repr__(self) -> str:
        count, height, width, _ = self.frames.shape
        return f"Video({count} frames of {width}x{height} at {self.fps:.3g} fps)"


def _is_decoded(frames: Any) -> bool:
    return isinstance(frames, np.ndarray) and frames.dtype == np.uint8 and frames.shape[3:] == (3,)


def _checked_times(timestamps: Any, count: int) -> np.ndarray:
    try:
        times = np.array([float(time) for time in timestamps])
    except (TypeError, ValueError):
        raise InputError("timestamps must be a list of seconds, one for each frame.") from None
    if len(times) != count:
        raise InputError(f"{len(times)} timestamps for {count} frames: give one for each frame.")
    if not np.isfinite(times).all() or (np.diff(times, prepend=0) < 0).any():
        raise InputError("timestamps must be finite, at least 0 and in order: sort the frames by time.")
    return times


def _checked_size(size: Any) -> tuple[int, int]:
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise InputError(f"source_size={size!r}: give (width, height).")
    return check_int("source width", size[0], 1), check_int("source height", size[1], 1)
