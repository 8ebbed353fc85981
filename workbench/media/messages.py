"""Media inside chat messages, and a drop-in for qwen-vl-utils' `process_vision_info`."""

import dataclasses
import hashlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from workbench.checks import check_int, check_names
from workbench.errors import InputError, unknown_name
from workbench.media.budget import Budget
from workbench.media.fit import Fitted, fit_image, fit_video
from workbench.media.images.loading import load_image
from workbench.media.sizing import default_budget
from workbench.media.sources import limits
from workbench.media.video.frames import Video
from workbench.params import MediaOptions
from workbench.prompt import Kind

_KINDS: dict[str, Kind] = {
    "image": "image",
    "image_url": "image",
    "image_pil": "image",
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
)
_VIDEO_SETTINGS = (*(field.name for field in dataclasses.fields(MediaOptions)), "sample_fps")
_DETAILS = ("low", "high", "auto")


def parse_part(part: Mapping[str, Any]) -> tuple[Kind, Any, MediaOptions] | None:
    """One message part, as Qwen, OpenAI or transformers write it: (kind, source, options).

    Text gives None. A bare {"type": "image"} has None for its source.
    """
    if not isinstance(part, Mapping):
        raise InputError(f"A message part must be a dict with a 'type', not a {type(part).__name__}.")
    # Arrow datasets give every part every key, with None in the unused ones.
    given = {key: value for key, value in part.items() if value is not None}
    part_type = given.pop("type", None) or next((key for key in _KINDS if key in given), "text")
    if not isinstance(part_type, str) or part_type not in (*_KINDS, "text"):
        raise unknown_name("message part type", part_type, (*_KINDS, "text"))
    if part_type == "text":
        check_names("key in a text part", given, ("type", "text"))
        return None

    kind = _KINDS[part_type]
    source_keys = [*(key for key in _KINDS if _KINDS[key] == kind), "url", "path"]
    settings = _PICTURE_SETTINGS if kind == "image" else _VIDEO_SETTINGS
    check_names(f"key in the {kind} part", given, ("type", *source_keys, *settings))
    sources = {key: given.pop(key) for key in source_keys if key in given}
    if len(sources) > 1:
        raise InputError(f"One part has both {' and '.join(sources)}. Give each its own part.")
    source = next(iter(sources.values()), None)
    if isinstance(source, Mapping):
        check_names(f"key in {part_type}", source, ("url", "detail"))
        if source.get("url") is None:
            raise InputError(f"{part_type} has no 'url'. Write it as {{'url': ...}}.")
        given = {"detail": source.get("detail"), **given}
        source = source["url"]

    detail = given.pop("detail", None)
    if detail is not None and detail not in _DETAILS:
        raise unknown_name("detail", detail, _DETAILS)
    if "sample_fps" in given:
        if "fps" in given or not isinstance(source, list | tuple):
            raise InputError("sample_fps states the rate of a list of frames, as fps does. Give only fps.")
        given["fps"] = given.pop("sample_fps")
    return kind, source, MediaOptions(**given, detail="low" if detail == "low" else None)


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
    images, videos, rates = [], [], []
    for kind, source, options in _media_parts(conversations):
        if source is None:
            raise InputError(f"A part of type {kind!r} has no source. Add one, as in {{{kind!r}: path}}.")
        if kind == "image":
            images.append(_picture(source, options, budget))
        else:
            fitted = fit_video(source, options, budget, max_tokens=None)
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
    original = load_image(source)
    resized = Image.fromarray(fit_image(original, options, budget).pixels[0])
    _remember(resized, original, options, _digest(resized))
    return resized


def _tensor(fitted: Fitted) -> Any:
    import torch

    limits.VIDEO_BYTES.check("The video as float32", 4 * fitted.pixels.size, "Lower max_pixels or nframes")
    tensor = torch.from_numpy(fitted.pixels).permute(0, 3, 1, 2).float()
    _remember(tensor, Video(fitted.pixels, fitted.timestamps, fitted.fps, fitted.extent), MediaOptions())
    return tensor
