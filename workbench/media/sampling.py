"""Choose which frames of a video to show."""

import math
from dataclasses import dataclass

import numpy as np

from workbench.errors import InputError
from workbench.media import limits
from workbench.media.options import MediaOptions

DEFAULT_FPS = 2.0
MIN_FRAMES, MAX_FRAMES = 4, 768
_EPSILON = 1e-6


@dataclass(frozen=True, eq=False)
class Timeline:
    times: np.ndarray
    """When each frame appears, in seconds, in order."""
    rate: float
    """The number of frames over the duration."""

    @classmethod
    def measured(
        cls, times: np.ndarray, last_duration: float, stated_rate: float | None = None
    ) -> "Timeline":
        """A header's rate is exact where timestamps are rounded, so it is used if they bear it out."""
        times = times - times[0]
        if stated_rate and _keeps_time(times, stated_rate):
            return cls(times, stated_rate)
        if times[-1] > 0 and _keeps_time(times, rate := float((len(times) - 1) / times[-1])):
            return cls(times, rate)
        return cls(times, len(times) / (float(times[-1] + last_duration) or 1 / DEFAULT_FPS))

    @property
    def steady(self) -> bool:
        return _keeps_time(self.times, self.rate)

    @property
    def end(self) -> float:
        return float(max(self.times[0] + len(self.times) / self.rate, self.times[-1]))


@dataclass(frozen=True)
class Sample:
    indices: list[int]
    """Frames of the source, in order. One may come more than once."""
    fps: float

    @property
    def paired(self) -> list[int]:
        return self.indices + self.indices[-1:] * (len(self.indices) % 2)


def sample_frames(name: str, timeline: Timeline, options: MediaOptions, *, keep_all: bool = False) -> Sample:
    """Frames spread evenly from first to last. With `keep_all`, every frame unless a count is set."""
    first, last = _span(name, timeline, options)
    total, steady = last - first + 1, timeline.steady
    start = max(options.video_start or 0, timeline.times[first])
    end = min(options.video_end or math.inf, timeline.end)
    rate = timeline.rate if steady else float(total / max(end - start, _EPSILON))

    count: int | None
    if options.nframes is not None:
        count = None if options.nframes > total else max(1, round(options.nframes / 2) * 2)
        count = None if count and count > total else count
    elif keep_all:
        count = _even_floor(options.max_frames) if options.max_frames and options.max_frames < total else None
    elif steady:
        count = _count_at_rate(total / rate, total, options)
    else:
        # A frame that stays on screen may be taken twice, up to the fastest rate in the video.
        gaps = np.diff(timeline.times[first : last + 1])
        shortest = gaps[gaps > 0].min(initial=math.inf)
        count = _count_at_rate(end - start, max(total, int((end - start) / shortest)), options)

    limits.FRAMES.check(name, count or total, "Lower fps, nframes or max_frames")
    if count is None:
        return Sample(list(range(first, last + 1)), rate)
    if steady:
        indices = _spread(first, last, count)
    else:
        # The last frame may stay on screen for long, so go on to one step short of the end.
        moments = np.linspace(start, max(timeline.times[last], end - (end - start) / count), count)
        indices = (np.searchsorted(timeline.times, moments + _EPSILON) - 1).tolist()
    return Sample(indices, count / total * rate)


def _keeps_time(times: np.ndarray, rate: float) -> bool:
    """Whether every frame is within half a frame of where this rate puts it."""
    return bool(np.abs((times - times[0]) * rate - np.arange(len(times))).max() < 0.5)


def _span(name: str, timeline: Timeline, options: MediaOptions) -> tuple[int, int]:
    """The first and last frame between video_start and video_end."""
    times = timeline.times
    start, end = options.video_start or 0, min(options.video_end or math.inf, timeline.end)
    if timeline.steady:
        first = max(0, math.ceil((start - times[0]) * timeline.rate))
        last = min(len(times) - 1, math.floor((end - times[0]) * timeline.rate))
    else:
        first, last = (int(index) - 1 for index in np.searchsorted(times, np.add([start, end], _EPSILON)))
        first = max(first, 0)
    if first > last or start > timeline.end:
        raise InputError(
            f"{name} has no frame between video_start={start} and video_end={options.video_end}. "
            f"It lasts {timeline.end:.2f} s: widen or move the range."
        )
    return first, last


def _count_at_rate(seconds: float, available: int, options: MediaOptions) -> int | None:
    """An even count, or None for every frame of a video that has fewer than the minimum."""
    fewest = options.min_frames or MIN_FRAMES
    fewest += fewest % 2
    most = options.max_frames or max(MAX_FRAMES, fewest)
    if available < fewest and available <= most:
        return None
    return _even_floor(min(max(seconds * (options.fps or DEFAULT_FPS), fewest), most, available))


def _even_floor(count: float) -> int:
    return max(1, math.floor(count / 2) * 2)


def _spread(first: int, last: int, count: int) -> list[int]:
    import torch

    # In torch's float32, as qwen-vl-utils does it: float64 rounds some halves the other way.
    return torch.linspace(first, last, count).round().long().clamp(first, last).tolist()
