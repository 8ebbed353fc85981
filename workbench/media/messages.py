"""Media inside chat messages, and a drop-in for qwen-vl-utils' `process_vision_info`."""

import dataclasses
import hashlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image

from workbench.cautions import caution
from workbench.checks import check_int, check_names, check_number
from workbench.errors import InputError, unknown_name
from workbench.media.budget import Budget
from workbench.media.fit import Fitted, fit_image, fit_video
from workbench.media.images.loading import decode_picture
from workbench.media.sizing import default_budget
from workbench.media.sources import limits
from workbench.media.video.frames import Video
from workbench.media.video.sampling import DEFAULT_FPS
from workbench.params import MediaOptions
from workbench.prompt import Kind

_KINDS: dict[str, Kind] = {
    "image": "image",
    "image_url": "image",
    "image_pil": "image",
    "input_image": "image",
    "video": "video",
    "video_url": "video",
}
_PICTURE_SETTINGS = (
    "min_pixels",
    "max_pixels",
    "resized_height",
    "resized_width",
    "do_image_splitting",
    "detail",
    "colour_profile",
)
_VIDEO_SETTINGS = (*(field.name for field in dataclasses.fields(MediaOptions)), "sample_fps", "raw_fps")
_DETAILS = ("low", "high", "auto", "original")
# Each type of text part, with the key that holds its text.
TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
# Hints for caches, and what a server reported about an earlier answer. No model reads them.
_UNREAD_KEYS = ("uuid", "cache_control", "prompt_cache_breakpoint", "annotations", "logprobs")
_REFUSED_TYPES = {
    **dict.fromkeys(("audio", "audio_url", "input_audio", "audio_embeds"), "send a transcript as text"),
    **dict.fromkeys(("file", "input_file"), "send its pages as image_url parts, or its text"),
    **dict.fromkeys(("image_embeds", "video_embeds"), "send the picture or video itself"),
}


class FrameList(list[Any]):
    """The frames of a part with `raw_fps`. As in qwen-vl-utils, frame i has the time i / raw_fps."""

    def __init__(self, frames: Iterable[Any], raw_fps: float) -> None:
        super().__init__(frames)
        self.raw_fps = raw_fps


def parse_part(part: Mapping[str, Any]) -> tuple[Kind, Any, MediaOptions] | None:
    """One message part, as Qwen, OpenAI or transformers write it: (kind, source, options).

    Text gives None. A bare {"type": "image"} has None for its source.
    """
    if not isinstance(part, Mapping):
        raise InputError(f"A message part must be a dict with a 'type', not a {type(part).__name__}.")
    limits.check_nesting("A message part", part)
    # Arrow datasets give every part every key, with None in the unused ones.
    given = {key: value for key, value in part.items() if value is not None and key not in _UNREAD_KEYS}
    implied = next((key for key in (*_KINDS, *_REFUSED_TYPES) if key in given), "text")
    part_type = given.pop("type", None) or implied
    if not isinstance(part_type, str) or part_type not in (*_KINDS, *TEXT_KEYS, *_REFUSED_TYPES):
        raise unknown_name("message part type", part_type, (*_KINDS, *TEXT_KEYS))
    if part_type in _REFUSED_TYPES:
        raise InputError(f"A part of type {part_type!r} is not supported: {_REFUSED_TYPES[part_type]}.")
    if part_type in TEXT_KEYS:
        check_names("key in a text part", given, ("type", TEXT_KEYS[part_type]))
        return None

    kind = _KINDS[part_type]
    source_keys = [*(key for key in _KINDS if _KINDS[key] == kind), "url", "path"]
    settings = _PICTURE_SETTINGS if kind == "image" else _VIDEO_SETTINGS
    check_names(f"key in the {kind} part", given, ("type", *source_keys, *settings))
    sources = {key: given.pop(key) for key in source_keys if key in given}
    if len(sources) > 1:
        raise InputError(f"One part has both {' and '.join(sources)}. Give each its own part.")
    source = next(iter(sources.values()), None)
    if (
        part.get("uuid") is not None
        and (source.get("url") if isinstance(source, Mapping) else source) is None
    ):
        raise InputError(f"A uuid cannot stand for the {kind}, which is not kept: send the {kind} too.")
    if isinstance(source, Mapping):
        check_names(f"key in {part_type}", source, ("url", "detail"))
        if source.get("url") is None:
            raise InputError(f"{part_type} has no 'url'. Write it as {{'url': ...}}.")
        given = {"detail": source.get("detail"), **given}
        source = source["url"]

    detail = given.pop("detail", None)
    if detail is not None and detail not in _DETAILS:
        raise unknown_name("detail", detail, _DETAILS)
    sample_fps, raw_fps = (_rate(name, given.pop(name, None)) for name in ("sample_fps", "raw_fps"))
    if isinstance(source, list | tuple):
        if sample_fps is not None and given.setdefault("fps", sample_fps) != sample_fps:
            raise InputError("sample_fps states the rate of a list of frames, as fps does. Give only fps.")
        source = source if raw_fps is None else FrameList(source, raw_fps)
    elif raw_fps is not None or sample_fps not in (None, given.get("fps", DEFAULT_FPS)):
        # The makers' examples send these with files too, and qwen-vl-utils does not read them there.
        caution("sample_fps and raw_fps have an effect only on a list of frames. For other videos, give fps.")
    return kind, source, MediaOptions(**given, detail="low" if detail == "low" else None)


def _rate(name: str, value: Any) -> float | None:
    if isinstance(value, str):  # Qwen3-VL's README writes 'sample_fps': '1'
        with suppress(ValueError):
            value = float(value)
    return None if value is None else check_number(name, value, 1e-6)


def process_vision_info(
    conversations: Sequence[Any],
    return_video_kwargs: bool = False,
    return_video_metadata: bool = False,
    image_patch_size: int = 14,
) -> tuple[Any, ...]:
    """The pictures and videos of one conversation or several, as qwen-vl-utils returns them.

    That is (images, videos), or (images, videos, video_kwargs): resized PIL images, and float32
    [frames, 3, height, width] tensors in 0..255. A list that would be empty is None.
    """
    budget = default_budget(2 * check_int("image_patch_size", image_patch_size, 1))
    limits.check_nesting("The conversation", conversations)
    images, videos, rates = [], [], []
    for kind, source, options in _media_parts(conversations):
        if source is None:
            raise InputError(f"A part of type {kind!r} has no source. Add one, as in {{{kind!r}: path}}.")
        if kind == "image":
            images.append(_picture(source, options, budget))
        else:
            fitted = fit_video(source, options, budget, max_tokens=None)
            fitted = _at_raw_rate(fitted, source.raw_fps) if isinstance(source, FrameList) else fitted
            tensor = _tensor(fitted)
            videos.append((tensor, fitted.metadata) if return_video_metadata else tensor)
            rates.append(fitted.fps)
    if not return_video_kwargs:
        return images or None, videos or None
    kwargs = {"do_sample_frames": False, **({} if return_video_metadata else {"fps": rates})}
    return images or None, videos or None, kwargs


def origin(item: object) -> tuple[Any, MediaOptions] | None:
    """Where an item from `process_vision_info` came from; None for any other, or one changed since.

    A picture gives the upright original and its part's options. A video tensor gives a Video of
    the same frames, and no options.
    """
    if id(item) not in _ORIGINS:
        return None
    source, options, digest = _ORIGINS[id(item)]
    unchanged = _digest(item) == digest if isinstance(item, Image.Image) else _has_frames(item, source.frames)
    return (source, options) if unchanged else None


# By identity, and only while the item lives. An attribute would follow it into copies and pickles.
_ORIGINS: dict[int, tuple[Any, MediaOptions, bytes | None]] = {}


def _remember(item: object, source: Any, options: MediaOptions, digest: bytes | None = None) -> None:
    _ORIGINS[id(item)] = source, options, digest
    weakref.finalize(item, _ORIGINS.pop, id(item), None)


def _digest(image: Image.Image) -> bytes:
    digest = hashlib.sha256(f"{image.mode} {image.size}".encode())
    digest.update(image.tobytes())
    return digest.digest()


def _has_frames(tensor: Any, frames: np.ndarray) -> bool:
    """Compared by value: a write through .numpy() leaves no other trace."""
    values = tensor.detach().numpy()
    return (
        values.ndim == 4
        and len(values) == len(frames)
        and all(map(np.array_equal, values.transpose(0, 2, 3, 1), frames))
    )


def _media_parts(conversations: Sequence[Any]) -> Iterator[tuple[Kind, Any, MediaOptions]]:
    if not isinstance(conversations, list | tuple):
        raise InputError(f"Give a list of messages, not a {type(conversations).__name__}.")
    for entry in conversations:
        if not isinstance(entry, Mapping):
            yield from _media_parts(entry)
        elif isinstance(entry.get("content"), list | tuple):
            parts = (parse_part(part) for part in entry["content"] if not isinstance(part, str))
            yield from filter(None, parts)


def _picture(source: Any, options: MediaOptions, budget: Budget) -> Image.Image:
    original = decode_picture(source)  # with its colour profile, which a later request may convert
    resized = Image.fromarray(fit_image(original, options, budget).pixels[0])
    _remember(resized, original, options, _digest(resized))
    return resized


def _at_raw_rate(fitted: Fitted, raw_fps: float) -> Fitted:
    metadata = fitted.metadata
    total = metadata["total_num_frames"] / metadata["fps"] * raw_fps
    times = tuple(index / raw_fps for index in metadata["frames_indices"])
    return dataclasses.replace(
        fitted, timestamps=times, metadata=metadata | {"fps": raw_fps, "total_num_frames": total}
    )


def _tensor(fitted: Fitted) -> Any:
    import torch

    limits.VIDEO_BYTES.check("The video as float32", 4 * fitted.pixels.size, "Lower max_pixels or nframes")
    tensor = torch.from_numpy(fitted.pixels).permute(0, 3, 1, 2).float()
    _remember(tensor, Video(fitted.pixels, fitted.timestamps, fitted.fps, fitted.extent), MediaOptions())
    return tensor
