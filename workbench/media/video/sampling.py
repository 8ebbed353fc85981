"""Choose which frames of a video to show."""

import math
from dataclasses import dataclass

import numpy as np

from workbench.cautions import caution
from workbench.errors import InputError
from workbench.media.sources import limits
from workbench.params import MediaOptions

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
        if stated_rate and _matches_rate(times, stated_rate):
            return cls(times, stated_rate)
        if times[-1] > 0 and _matches_rate(times, rate := float((len(times) - 1) / times[-1])):
            return cls(times, rate)
        return cls(times, len(times) / (float(times[-1] + last_duration) or 1 / DEFAULT_FPS))

    @property
    def has_constant_rate(self) -> bool:
        return _matches_rate(self.times, self.rate)

    @property
    def end(self) -> float:
        return float(max(self.times[0] + len(self.times) / self.rate, self.times[-1]))


@dataclass(frozen=True)
class ChosenFrames:
    indices: list[int]
    """Frames of the source, in order. One may come more than once."""
    fps: float

    @property
    def paired(self) -> list[int]:
        return self.indices + self.indices[-1:] * (len(self.indices) % 2)


def sample_frames(name: str, timeline: Timeline, options: MediaOptions) -> ChosenFrames:
    """Frames of a file, spread evenly from first to last."""
    span = _FrameRange.of(name, timeline, options)
    if options.nframes is not None:
        count = _even_count(options.nframes, span.total)
    else:
        available = span.total
        if not timeline.has_constant_rate:
            # A frame that stays on screen may be taken twice, up to the fastest rate in the video.
            gaps = np.diff(timeline.times[span.first : span.last + 1])
            available = max(available, int(span.seconds / gaps[gaps > 0].min(initial=math.inf)))
        count = _count_at_rate(name, span.seconds, available, options)
    limits.FRAMES.check(name, count or span.total, "Lower fps, nframes or max_frames")
    if count is None or timeline.has_constant_rate:
        return span.by_index(count)
    # The last frame may stay on screen for long, so go on to one step short of the end.
    final = max(timeline.times[span.last], span.start + span.seconds * (1 - 1 / count))
    on_screen = np.searchsorted(timeline.times, np.linspace(span.start, final, count) + _EPSILON) - 1
    return ChosenFrames(on_screen.tolist(), count / span.seconds)


def subsample_frames(name: str, timeline: Timeline, options: MediaOptions) -> ChosenFrames:
    """Frames that the caller has chosen already: all of them, unless a setting asks for fewer."""
    span = _FrameRange.of(name, timeline, options)
    if options.nframes is not None:
        return span.by_index(_even_count(options.nframes, span.total))
    if options.fps is None or options.fps >= span.rate:
        too_many = options.max_frames is not None and options.max_frames < span.total
        return span.by_index(_even_floor(options.max_frames or 0) if too_many else None)
    count = _count_at_rate(name, span.seconds, span.total, options)
    if count is None or count == span.total or timeline.has_constant_rate:
        return span.by_index(count)
    times = timeline.times[span.first : span.last + 1]
    nearest = np.searchsorted((times[:-1] + times[1:]) / 2, np.linspace(times[0], times[-1], count))
    return ChosenFrames((span.first + nearest).tolist(), count / span.seconds)


@dataclass(frozen=True)
class _FrameRange:
    """The frames between video_start and video_end."""

    first: int
    last: int
    start: float
    rate: float

    @classmethod
    def of(cls, name: str, timeline: Timeline, options: MediaOptions) -> "_FrameRange":
        times, rate = timeline.times, timeline.rate
        if options.video_start is None and options.video_end is None:
            return cls(0, len(times) - 1, float(times[0]), rate)
        start = max(options.video_start or 0, float(times[0]))
        end = min(options.video_end or math.inf, timeline.end)
        if timeline.has_constant_rate:
            first = math.ceil((start - times[0]) * rate)
            last = min(len(times) - 1, math.floor((end - times[0]) * rate))
        else:
            first, last = (np.searchsorted(times, np.add([start, end], _EPSILON)) - 1).tolist()
            rate = (last - first + 1) / max(end - start, _EPSILON)
        if first > last or start >= timeline.end:
            raise InputError(
                f"{name} has no frame between video_start={options.video_start} and "
                f"video_end={options.video_end}. It ends at {timeline.end:.2f} s: widen or move the range."
            )
        return cls(first, last, start, rate)

    @property
    def total(self) -> int:
        return self.last - self.first + 1

    @property
    def seconds(self) -> float:
        return self.total / self.rate

    def by_index(self, count: int | None) -> ChosenFrames:
        if count is None:
            return ChosenFrames(list(range(self.first, self.last + 1)), self.rate)
        import torch

        # In torch's float32, as qwen-vl-utils does it: float64 rounds some halves the other way.
        indices = torch.linspace(self.first, self.last, count, dtype=torch.float32, device="cpu")
        return ChosenFrames(indices.round().long().tolist(), count / self.total * self.rate)


def _matches_rate(times: np.ndarray, rate: float) -> bool:
    """Whether every frame is within half a frame of where this rate puts it."""
    return bool(np.abs((times - times[0]) * rate - np.arange(len(times))).max() < 0.5)


def _even_count(nframes: int, total: int) -> int | None:
    """The nearest even count, or None for every frame of a video that has too few."""
    count = max(1, round(nframes / 2) * 2)
    return None if max(count, nframes) > total else count


def _count_at_rate(name: str, seconds: float, available: int, options: MediaOptions) -> int | None:
    """An even count, or None for every frame of a video that has fewer than the minimum."""
    fewest = options.min_frames or MIN_FRAMES
    fewest += fewest % 2
    most = options.max_frames or max(MAX_FRAMES, fewest)
    if available < fewest and available <= most:
        return None
    wanted = min(max(seconds * (options.fps or DEFAULT_FPS), fewest), available)
    if options.fps and not options.max_frames and _even_floor(wanted) > most:
        caution(
            f"{name} has {int(wanted):,} frames at fps={options.fps:g}; taking {most}, "
            "the default max_frames. Set max_frames or nframes for more."
        )
    return _even_floor(min(wanted, most))


def _even_floor(count: float) -> int:
    return max(1, math.floor(count / 2) * 2)
