"""A video before its frames are read, and the kinds of it that need no video decoder."""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from workbench.cautions import caution
from workbench.errors import InputError
from workbench.media.images import arrays
from workbench.media.images.loading import decode_frame, load_image, open_picture, stated_crop
from workbench.media.resize import resize_picture, thread_count
from workbench.media.sources import limits
from workbench.media.sources.files import MediaFile
from workbench.media.video.sampling import DEFAULT_FPS, Timeline

Frames = Generator[np.ndarray, None, None]

# Browsers show an animation's frame for 100 ms if it asks for 10 ms or less.
_IGNORED_UP_TO_MS, _DEFAULT_MS = 10, 100
_STRETCH_TOLERANCE = 1.05


@dataclass(frozen=True)
class Clip:
    name: str
    size: tuple[int, int]
    """The upright (width, height) of the frames. In a list of pictures, that of the first."""
    timeline: Timeline
    frames: Callable[[Sequence[int]], Frames]
    """Yields upright uint8 [height, width, 3] frames for indices that strictly increase."""


def read_frames(
    clip: Clip,
    indices: Sequence[int],
    size: tuple[int, int] | None = None,
    resize: Callable[[np.ndarray, tuple[int, int]], np.ndarray] = resize_picture,
) -> np.ndarray:
    """uint8 [frames, height, width, 3]. Frames are resized as they arrive, so few are ever held whole."""
    width, height = size or clip.size
    limits.FRAMES.check(clip.name, len(indices), "Use fewer frames")
    limits.VIDEO_BYTES.check(
        f"{clip.name}, as {len(indices):,} frames of {width}x{height},",
        len(indices) * height * width * 3,
        "Lower fps or nframes",
    )
    result = np.empty((len(indices), height, width, 3), np.uint8)
    distinct, starts, counts = np.unique(indices, return_index=True, return_counts=True)

    def store(frame: np.ndarray, start: int, count: int) -> None:
        result[start : start + count] = resize(frame, (width, height))

    threads = thread_count()
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(threads) as pool, closing(clip.frames(distinct.tolist())) as frames:
        for frame, start, count in zip(frames, starts, counts, strict=True):
            pending.append(pool.submit(store, frame, start, count))
            if len(pending) > threads:
                pending.popleft().result()
        for task in pending:
            task.result()
    return result


def picture_clip(
    source: Any, fps: float | None, *, presized: bool = False, colour_profile: str | None = None
) -> Clip:
    """A 4-D array or a list of pictures, at a stated rate."""
    if not (arrays.is_array(source) or isinstance(source, list | tuple)):
        raise InputError(
            f"Cannot read a {type(source).__name__} as frames. Give a 4-D array or a list of pictures, "
            "or pass a video file to load_video."
        )
    if arrays.is_array(source) and source.ndim != 4:
        raise InputError(f"{arrays.array_name(source)} is not a video. Give [frames, height, width, 3].")
    if len(source) == 0:
        raise InputError("The video has no frames. Give at least one.")
    rate = fps or DEFAULT_FPS
    timeline = Timeline(np.arange(len(source)) / rate, rate)
    if arrays.is_array(source):
        return array_clip(source, timeline, presized)
    return _list_clip(source, timeline, colour_profile)


def array_clip(source: Any, timeline: Timeline, presized: bool = False) -> Clip:
    name, array = arrays.array_name(source), arrays.to_numpy(source)
    if array.shape[-1] != 3:
        array = arrays.channels_last(array, name)
    size = array.shape[2], array.shape[1]
    limits.check_pixels(name, size)
    # One scale for all frames: a dark one alone would pass for 0..1.
    white = arrays.white_level(array, name, integers_are_levels=presized)

    def frames(indices: Sequence[int]) -> Frames:
        for index in indices:
            yield to_rgb(arrays.to_uint8(array[index], white))

    return Clip(name, size, timeline, frames)


def to_rgb(frame: np.ndarray) -> np.ndarray:
    """A uint8 frame of 1, 3 or 4 channels as RGB over white."""
    if frame.shape[-1] == 3:
        return frame
    return np.asarray(load_image(Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame)))


def is_distorted(stretch: float) -> bool:
    """Whether a picture that is made this many times as wide would look wrong."""
    return max(stretch, 1 / stretch) > _STRETCH_TOLERANCE


def _list_clip(pictures: Sequence[Any], timeline: Timeline, colour_profile: str | None) -> Clip:
    name = f"<list of {len(pictures)} frames>"

    def load(index: int) -> Image.Image:
        try:
            return load_image(pictures[index], colour_profile)
        except InputError as error:
            raise InputError(f"Frame {index} of the video: {error}") from error

    first = load(0)

    def frames(indices: Sequence[int]) -> Frames:
        warned = False
        for index in indices:
            picture = load(index) if index else first
            if not warned and is_distorted(picture.width * first.height / (picture.height * first.width)):
                warned = True
                caution(
                    f"Frame {index} of the video is {picture.width}x{picture.height}, and is stretched to "
                    f"the shape of frame 0, {first.width}x{first.height}. "
                    "Crop them alike, or pass them as pictures."
                )
            yield np.asarray(picture)

    return Clip(name, first.size, timeline, frames)


def animation_clip(file: MediaFile, colour_profile: str | None) -> Clip:
    """An animated GIF, PNG, WebP or AVIF."""
    seconds: list[float] = []
    with open_picture(file) as image:
        if image.format != "GIF" and not (
            image.format in ("PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False)
        ):
            raise InputError(f"{file.name} is a still picture, not a video. Pass it as a picture.")
        crop = stated_crop(file, image)
        size = decode_frame(image, file.name, crop).pixels.size
        canvas = image.size
        for frame in ImageSequence.Iterator(image):
            if frame.size != canvas:
                raise ValueError("a frame lies outside the picture")
            frame.load()
            stated = frame.info.get("duration", 0)
            seconds.append((stated if stated > _IGNORED_UP_TO_MS else _DEFAULT_MS) / 1000)
            limits.SOURCE_FRAMES.check(file.name, len(seconds), "Cut it shorter")

    def frames(indices: Sequence[int]) -> Frames:
        with open_picture(file) as image:
            for index in indices:
                image.seek(index)
                yield np.asarray(decode_frame(image, file.name, crop).rgb(colour_profile))

    return Clip(file.name, size, Timeline.measured(np.cumsum([0, *seconds[:-1]]), seconds[-1]), frames)
