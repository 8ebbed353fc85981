"""Size pictures and video for a checkpoint, with one resize."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from workbench.errors import ContextLengthError
from workbench.media.budget import Budget
from workbench.media.images.colour import WHITE
from workbench.media.images.loading import load_image
from workbench.media.resize import resize_frame, resize_image, resize_picture
from workbench.media.sizing import Sizing, frame_sizing, picture_sizing, shrunk_sizing
from workbench.media.sources.files import MediaFile
from workbench.media.video.clips import Clip, read_frames
from workbench.media.video.frames import Video
from workbench.media.video.reading import resolve_video, sample_source, with_clip
from workbench.media.video.sampling import MIN_FRAMES, ChosenFrames, Timeline
from workbench.params import MediaOptions


@dataclass(frozen=True, eq=False)
class Fitted:
    """A picture or video at the size that the model takes."""

    pixels: np.ndarray = field(repr=False)
    """uint8 [frames, height, width, 3]; a picture has one frame."""
    source_size: tuple[int, int]
    extent: tuple[int, int]
    """The (width, height) in source pixels that `pixels` covers: past `source_size` only where padded."""
    timestamps: tuple[float, ...] | None
    fps: float | None
    settings: dict[str, Any]
    """The limits and sampling that took effect."""
    metadata: dict[str, Any] = field(default_factory=dict, repr=False)
    """A video's source rate, length and chosen frames, as transformers' VideoMetadata names them."""


def image_size(width: int, height: int, options: MediaOptions, budget: Budget) -> tuple[int, int]:
    """The (width, height) that `fit_image` gives a picture of this size."""
    return picture_sizing((width, height), options, budget).size


def fit_image(image: Any, options: MediaOptions, budget: Budget) -> Fitted:
    """Resize a picture from `load_image`. Any other source is loaded first."""
    if type(image) is not Image.Image or image.mode != "RGB" or image.info:
        image = load_image(image, options.colour_profile)
    sizing = picture_sizing(image.size, options, budget)
    canvas = image
    if sizing.extent != image.size:
        canvas = Image.new("RGB", sizing.extent, WHITE)
        canvas.paste(image)
    pixels = resize_image(canvas, sizing.size, Image.Resampling.BICUBIC)
    return Fitted(pixels[None], image.size, sizing.extent, None, None, sizing.settings)


def fit_video(
    source: Any,
    options: MediaOptions,
    budget: Budget,
    *,
    max_tokens: int | None,
    presized: bool = False,
    extra_per_pair: int = 0,
) -> Fitted:
    """Sample a video and resize each frame as it is decoded. The last is repeated to make a pair.

    Defaults shrink to fit `max_tokens`; settings that the caller gave are kept or refused.
    `presized` frames have been sampled and sized already: only a picture's limits apply to them,
    and `fps` states their rate. `extra_per_pair` counts the tokens that a model writes around each pair.
    """
    source = resolve_video(source)
    presized = presized and not isinstance(source, MediaFile)
    if presized and isinstance(source, Video) and options.fps is not None:
        if not math.isclose(options.fps, source.fps):
            source = Video(source.frames, None, options.fps, source.source_size)
        options = dataclasses.replace(options, fps=None)

    def fit(clip: Clip) -> Fitted:
        sample, sizing = _plan(source, clip, options, budget, max_tokens, presized, extra_per_pair)
        indices = sample.paired
        # qwen-vl-utils resizes listed pictures with Pillow and decoded frames with torch, which round apart.
        resize = resize_picture if isinstance(source, list | tuple) else resize_frame
        pixels = read_frames(
            clip,
            indices,
            sizing.size,
            lambda frame, size: resize(_padded(frame, clip.size, sizing.extent), size),
        )
        width, height = source.source_size if isinstance(source, Video) else clip.size
        extent = (
            round(sizing.extent[0] * width / clip.size[0]),
            round(sizing.extent[1] * height / clip.size[1]),
        )
        settings = {**sizing.settings, "fps": sample.fps, "nframes": len(indices)}
        settings |= {k: v for k, v in options.given().items() if k in ("video_start", "video_end", "backend")}
        numbers, times = _numbers_and_times(source, clip.timeline, sample)
        metadata = _metadata(clip.timeline, numbers, times, sample, options)
        return Fitted(pixels, (width, height), extent, tuple(times.tolist()), sample.fps, settings, metadata)

    return with_clip(source, options, fit, presized=presized)


def _plan(
    source: Any,
    clip: Clip,
    options: MediaOptions,
    budget: Budget,
    max_tokens: int | None,
    presized: bool,
    extra: int,
) -> tuple[ChosenFrames, Sizing]:
    """To fit, frames first shrink to the usual minimum, then become fewer, then shrink further."""
    sample = sample_source(source, clip, options)
    pairs = len(sample.paired) // 2
    if presized and options.total_pixels is None:
        sizing = picture_sizing(clip.size, options, budget)
    else:
        sizing = frame_sizing(clip.size, pairs, options, budget)
    if max_tokens is None:
        return sample, sizing

    size_is_free = not (presized or options.max_pixels or options.total_pixels or options.resized_height)
    count_is_free = isinstance(source, MediaFile) and not (options.fps or options.nframes)
    if size_is_free and pairs * (sizing.cells + extra) > max_tokens:
        sizing = shrunk_sizing(clip.size, sizing, max_tokens // pairs - extra, budget, keep_minimum=True)
    if count_is_free and pairs * (sizing.cells + extra) > max_tokens:
        fewest = math.ceil((options.min_frames or MIN_FRAMES) / 2)
        fewer = max(fewest, max_tokens // (sizing.cells + extra))
        if fewer < pairs:
            sample = sample_source(source, clip, dataclasses.replace(options, max_frames=2 * fewer))
            pairs = len(sample.paired) // 2
    if size_is_free and options.min_pixels is None and pairs * (sizing.cells + extra) > max_tokens:
        sizing = shrunk_sizing(clip.size, sizing, max_tokens // pairs - extra, budget, keep_minimum=False)
    if pairs * (sizing.cells + extra) > max_tokens:
        raise ContextLengthError(
            f"{clip.name} takes {pairs * (sizing.cells + extra):,} tokens ({2 * pairs} frames of "
            f"{sizing.size[0]}x{sizing.size[1]}), but the context leaves {max(max_tokens, 0):,}. "
            f"Lower {_settings_to_lower(options)}, or raise max_model_len, the maximum context length."
        )
    return sample, sizing


def _numbers_and_times(source: Any, timeline: Timeline, sample: ChosenFrames) -> tuple[list[int], np.ndarray]:
    """Each frame's number and time, as qwen-vl-utils counts them. Qwen3-VL writes the times in its prompt."""
    indices, times = sample.paired, timeline.times[sample.paired]
    if isinstance(source, list | tuple) and len(sample.indices) % 2:
        # The copy that completes a list's last pair comes a step later.
        indices[-1] += round(timeline.rate / sample.fps)
        times[-1] = indices[-1] / timeline.rate
    exact = np.array(indices) / timeline.rate
    # Containers round times, often to milliseconds, which can tip a time that is written to one decimal.
    rounded = isinstance(source, MediaFile) and np.allclose(times, exact, rtol=0, atol=1e-3)
    return indices, exact if rounded else times


def _metadata(
    timeline: Timeline, indices: list[int], times: np.ndarray, sample: ChosenFrames, options: MediaOptions
) -> dict[str, Any]:
    if not timeline.has_constant_rate:
        # transformers divides these by the rate to get times, so at a variable rate they count time.
        indices = np.rint(times * timeline.rate).astype(int).tolist()
    return {
        "fps": timeline.rate,
        "frames_indices": indices,
        "total_num_frames": round(len(indices) / sample.fps * timeline.rate),
        "video_backend": options.backend or "pyav",
    }


def _settings_to_lower(options: MediaOptions) -> str:
    given = options.given()
    names = (
        "min_pixels",
        "max_pixels",
        "total_pixels",
        "resized_height",
        "resized_width",
        "fps",
        "nframes",
        "min_frames",
    )
    return " or ".join(f"{name}={given[name]}" for name in names if name in given) or "nframes or max_pixels"


def _padded(frame: np.ndarray, size: tuple[int, int], extent: tuple[int, int]) -> np.ndarray:
    if extent == size:
        return frame
    margins = (0, extent[1] - size[1]), (0, extent[0] - size[0]), (0, 0)
    return np.pad(resize_picture(frame, size), margins, constant_values=255)
