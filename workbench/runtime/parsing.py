"""Read the three ways of asking (messages, vLLM's raw prompts, media and a question) into a query."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench import media
from workbench.checks import check_int, check_names, check_number
from workbench.errors import InputError, unknown_name
from workbench.media import MediaOptions
from workbench.models.template import Part, Turn
from workbench.prompt import Kind
from workbench.runtime.query import Chat, MediaItem, Query, Source

_ROLES = ("system", "user", "assistant", "tool")


def from_messages(messages: Any, variables: Mapping[str, Any] | None = None) -> Query:
    """`variables` go to the chat template."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            "A conversation is a non-empty list of messages: [{'role': 'user', 'content': ...}]."
        )
    items: list[MediaItem] = []
    turns = tuple(_turn(message, items) for message in messages)
    return Query(Chat(turns) if variables is None else Chat(turns, variables), tuple(items))


def from_question(given: Any, question: Any, system: str | None = None) -> Query:
    """`given` is None, one picture or video, or a list of them. A list inside it is a video's frames."""
    for name, text in ("prompt", question), ("system", "" if system is None else system):
        if not isinstance(text, str):
            raise InputError(f"The {name} must be text, not a {type(text).__name__}. Media comes first.")
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    items = tuple(map(media_item, listed))
    turns = (Turn("user", (*(Part(item.source.kind) for item in items), Part("text", question))),)
    return Query(Chat(turns if system is None else (Turn("system", (Part("text", system),)), *turns)), items)


def from_settings(given: Any, question: Any, settings: Mapping[str, Any]) -> Query:
    """As `ask` reads its keywords, among which `system` may stand."""
    others = {name: value for name, value in settings.items() if name != "system"}
    return from_question(given, question, settings.get("system")).with_settings(others)


def from_raw(prompt: Any) -> Query:
    if isinstance(prompt, str):
        return Query(prompt)
    if not isinstance(prompt, Mapping):
        raise InputError(f"A prompt is text or a dict with a 'prompt' key, not a {type(prompt).__name__}.")
    if "role" in prompt:
        raise InputError("generate() takes raw prompts: pass messages to chat().")
    check_names(
        "prompt key", prompt, ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs")
    )
    body: str | tuple[int, ...]
    if (ids := prompt.get("prompt_token_ids")) is not None:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list | tuple):
            raise InputError(f"prompt_token_ids must be a list of ids, not a {type(ids).__name__}.")
        body = tuple(check_int("prompt_token_ids", token, 0) for token in ids)
    elif isinstance(prompt.get("prompt"), str):
        body = prompt["prompt"]
    else:
        raise InputError("A prompt dict needs 'prompt' (text) or 'prompt_token_ids'.")
    data = prompt.get("multi_modal_data")
    if not isinstance(data, Mapping | None):
        raise InputError("multi_modal_data must be a dict, as in {'image': picture}.")
    check_names("multi_modal_data key", data or {}, ("image", "video"))
    settings = prompt.get("mm_processor_kwargs")
    pictures = [_raw_item("image", entry) for entry in _pictures((data or {}).get("image"))]
    videos = _videos((data or {}).get("video"))
    rates, options = _split_rates(settings, len(videos))
    clips = [_raw_item("video", entry, rate) for entry, rate in zip(videos, rates)]
    return Query(body, (*pictures, *clips), options=options)


def media_item(given: Any) -> MediaItem:
    """Any picture or video, told apart by content, or a message part with its own settings."""
    if isinstance(given, MediaItem):
        return given
    if isinstance(given, Mapping):
        if (item := _media_part(given)) is None:
            raise InputError("A text part is not media: put the text in the prompt.")
        return item
    resolved = media.resolve(given)
    return _item(media.media_kind(resolved), resolved, MediaOptions())


def _turn(message: Any, items: list[MediaItem]) -> Turn:
    if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
        raise InputError("Each message is a dict with 'role' and 'content'.")
    check_names("message key", (key for key in message if message[key] is not None), ("role", "content"))
    role, content = message["role"], message["content"]
    if role not in _ROLES:
        raise unknown_name("role", role, _ROLES)
    if not isinstance(content, str | list | tuple):
        raise InputError(f"A message's content is text or a list of parts, not a {type(content).__name__}.")
    parts = []
    for part in [content] if isinstance(content, str) else content:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        is_markup = isinstance(part, Mapping) and part.get("type") == "markup"
        if (item := _media_part({**part, "type": "text"} if is_markup else part)) is not None:
            items.append(item)
            parts.append(Part(item.source.kind))
        elif isinstance(part.get("text"), str):
            parts.append(Part("markup" if is_markup else "text", part["text"]))
        else:
            raise InputError("A text part needs a string: {'type': 'text', 'text': ...}.")
    return Turn(role, tuple(parts))


def _media_part(part: Any) -> MediaItem | None:
    parsed = media.parse_part(part)
    if parsed is None:
        return None
    kind, source, options = parsed
    if source is None:
        raise InputError(
            f"A part of type {kind!r} has no source. Add one: {{'type': {kind!r}, {kind!r}: path}}."
        )
    return _item(kind, source, options)


def _item(kind: Kind, source: Any, options: MediaOptions, presized: bool = False) -> MediaItem:
    # What process_vision_info returned is traced to its original, so that boxes refer to that.
    if (found := media.origin(source)) is not None:
        source, options, presized = found[0], options.over(found[1]), kind == "video"
    return MediaItem(Source(kind, source, presized), options)


def _raw_item(kind: Kind, source: Any, fps: float | None = None) -> MediaItem:
    if kind == "video" and _has_metadata(source):
        source, metadata = source
        if media.origin(source) is None and metadata.get("fps") and "frames_indices" in metadata:
            frames = media.load_video(source).frames
            times, rate = _timing(metadata, len(frames))
            return MediaItem(Source(kind, media.Video(frames, times, fps or rate), presized=True))
    return _item(kind, source, MediaOptions(fps=fps), kind == "video" and not isinstance(source, media.Video))


def _timing(metadata: Mapping[str, Any], frames: int) -> tuple[np.ndarray, float]:
    """When each sampled frame appears, and the rate at which they sample the source."""
    fps = check_number("video metadata fps", metadata["fps"], 0, above=True)
    total = metadata.get("total_num_frames", frames)
    total = check_number("video metadata total_num_frames", total, 0, above=True)
    try:
        indices = np.asarray(metadata["frames_indices"], dtype=float)
    except (TypeError, ValueError):
        raise InputError("The video metadata's frames_indices must be a list of frame numbers.") from None
    return indices / fps, frames / total * fps


def _has_metadata(video: Any) -> bool:
    return isinstance(video, tuple) and len(video) == 2 and isinstance(video[1], Mapping)


def _pictures(given: Any) -> Sequence[Any]:
    """As in vLLM, a 4-D array is a batch of pictures."""
    if getattr(given, "ndim", None) == 4:
        return list(given)
    return [] if given is None else given if isinstance(given, list | tuple) else [given]


def _videos(given: Any) -> Sequence[Any]:
    """A list is either several videos or one video's frames."""
    if not isinstance(given, list | tuple) or _has_metadata(given):
        return [] if given is None else [given]
    resolved = [entry if _has_metadata(entry) else media.resolve(entry) for entry in given]
    return [resolved] if resolved and media.media_kind(resolved[0]) == "image" else resolved


def _split_rates(settings: Any, videos: int) -> tuple[list[float | None], MediaOptions]:
    """Take in the video_kwargs of process_vision_info, whose `fps` is a list with one rate per video."""
    rates: list[float | None] = [None] * videos
    if isinstance(settings, Mapping):
        settings = dict(settings)
        if settings.pop("do_sample_frames", False):
            raise InputError("do_sample_frames=True is not supported: set fps or nframes instead.")
        if isinstance(settings.get("fps"), list | tuple):
            rates = list(settings.pop("fps"))
            if len(rates) != videos:
                raise InputError(f"fps lists {len(rates)} rates for {videos} videos: give one for each.")
    return rates, MediaOptions.parse(settings)
