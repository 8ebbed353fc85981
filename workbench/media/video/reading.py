"""Tell video from pictures, and send each kind of video to its reader."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from PIL import Image

from workbench.errors import InputError
from workbench.media.images import arrays
from workbench.media.sources import formats
from workbench.media.sources.files import MediaFile, resolve
from workbench.media.video.clips import Clip, animation_clip, array_clip, picture_clip, read_frames
from workbench.media.video.container import scan
from workbench.media.video.decord_reader import decord_clip
from workbench.media.video.frames import Video
from workbench.media.video.pyav_reader import PacketMismatch, decoded_clip, indexed_clip
from workbench.media.video.sampling import ChosenFrames, Timeline, sample_frames, subsample_frames
from workbench.params import MediaOptions
from workbench.prompt import Kind

T = TypeVar("T")


def media_kind(source: Any) -> Kind:
    """By content. An animation counts as a picture; a list or a 4-D array is a video."""
    if isinstance(source, Video | list | tuple):
        return "video"
    source = resolve(source)
    if isinstance(source, MediaFile):
        return formats.identify(source.name, source.head())[0]
    if arrays.is_array(source):
        return "video" if source.ndim == 4 else "image"
    if isinstance(source, Image.Image):
        return "image"
    raise InputError(
        f"Cannot read a {type(source).__name__} as a picture or video. "
        "Give a path, a URL, bytes, a binary file, a PIL image, an array or a Video."
    )


def load_video(
    source: Any,
    fps: float | None = None,
    nframes: int | None = None,
    backend: str = "pyav",
    colour_profile: str = "ignore",
) -> Video:
    """Upright frames spread evenly over a video, not resized: `fps` a second (2 by default), or `nframes`.

    A file is given as for `load_image`. A Video, a list of pictures or a 4-D array keeps all its
    frames unless `nframes` is set; `fps` resamples a Video, and states the rate of a list or array.
    `colour_profile` applies to listed pictures and to animations, as in `load_image`.
    """
    options = MediaOptions(fps=fps, nframes=nframes, backend=backend, colour_profile=colour_profile)
    source = resolve_video(source)

    def load(clip: Clip) -> Video:
        sample = sample_source(source, clip, options)
        indices = sample.paired if isinstance(source, MediaFile) else sample.indices
        size = source.source_size if isinstance(source, Video) else clip.size
        return Video(read_frames(clip, indices), clip.timeline.times[indices], sample.fps, size)

    return with_clip(source, options, load)


def resolve_video(source: Any) -> Any:
    """As `resolve`, but a list's frames are left to be fetched if they are chosen."""
    return source if isinstance(source, list | tuple) else resolve(source)


def sample_source(source: Any, clip: Clip, options: MediaOptions) -> ChosenFrames:
    """Files are always sampled. Frames that the caller chose are kept, unless a setting says otherwise."""
    if isinstance(source, MediaFile):
        return sample_frames(clip.name, clip.timeline, options)
    return subsample_frames(clip.name, clip.timeline, options)


def with_clip(source: Any, options: MediaOptions, work: Callable[[Clip], T], *, presized: bool = False) -> T:
    """Run `work` on a resolved source: a second time if the file turns out not to hold what it listed."""
    if isinstance(source, Video):
        clip = array_clip(source.frames, Timeline(np.array(source.timestamps), source.fps))
        return work(dataclasses.replace(clip, name=repr(source)))
    if not isinstance(source, MediaFile):
        return work(
            picture_clip(source, options.fps, presized=presized, colour_profile=options.colour_profile)
        )
    if formats.picture_format(source.head()):
        if options.backend == "decord":
            raise InputError(f"{source.name} is in a picture format, which decord cannot read. Omit backend.")
        return work(animation_clip(source, options.colour_profile))
    packets = scan(source)
    if options.backend == "decord":
        return work(decord_clip(source, packets))
    try:
        return work(indexed_clip(source, packets))
    except PacketMismatch as mismatch:
        damage = mismatch.damage
    return work(decoded_clip(source, packets, damage))
