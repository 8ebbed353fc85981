"""Read the three ways of asking (messages, vLLM's raw prompts, media and a question) into a query."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from os import PathLike
from typing import Any

import numpy as np

from workbench import media
from workbench.checks import check_int, check_names, check_number
from workbench.errors import InputError, unknown_name
from workbench.media import MediaOptions
from workbench.media.messages import TEXT_KEYS, FrameList
from workbench.media.sources.files import MediaFile
from workbench.media.sources.limits import check_nesting
from workbench.media.video.sampling import DEFAULT_FPS
from workbench.models.template import Part, Turn
from workbench.processor_kwargs import from_media_io_kwargs, from_processor_kwargs
from workbench.prompt import Kind
from workbench.runtime.query import Chat, MediaItem, Query, Source

_ROLES = ("system", "developer", "user", "assistant", "tool")
# Other keys of a message, such as name, are passed over. These hold something that the model should see.
_REFUSED_MESSAGE_KEYS = {
    **dict.fromkeys(("tool_calls", "function_call", "tools"), "write it as text in content"),
    **dict.fromkeys(("image", "images", "video", "videos"), "put each in content, as a part"),
    "audio": "put a transcript in content",
}
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "multi_modal_data", "mm_processor_kwargs", "media_io_kwargs")
_CACHE_HINTS = ("multi_modal_uuids", "cache_salt")  # our caches go by content


def from_messages(messages: Any, variables: Mapping[str, Any] | None = None) -> Query:
    """`variables` go to the chat template."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError(
            "A conversation is a non-empty list of messages: [{'role': 'user', 'content': ...}]."
        )
    check_nesting("The conversation", messages)
    items: list[MediaItem] = []
    turns = tuple(_turn(message, items) for message in messages)
    # A template that knows no reasoning would drop it from the very answer that is being continued.
    for message in takewhile(lambda message: message["role"] != "user", reversed(messages)):
        for key in "reasoning", "reasoning_content":
            if _is_filled(message.get(key)):
                raise InputError(
                    f"{key!r} is not supported after the last user message: "
                    "put it in content, between <think> and </think>."
                )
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
    check_nesting("The prompt", prompt)
    if "prompt_embeds" in prompt:
        raise InputError("prompt_embeds is not supported: give 'prompt' (text) or 'prompt_token_ids'.")
    check_names("prompt key", prompt, _PROMPT_KEYS + _CACHE_HINTS)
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
    pictures, videos = _raw_media(prompt)
    settings = prompt.get("mm_processor_kwargs")
    rates, options = _split_rates(settings, len(videos))
    options = options.over(MediaOptions(**from_media_io_kwargs(prompt.get("media_io_kwargs"))))
    if settings and settings.get("do_sample_frames"):
        clips = [_to_be_sampled(entry, options) for entry in videos]
    else:
        clips = [_raw_item("video", entry, rate) for entry, rate in zip(videos, rates)]
    return Query(body, (*(_raw_item("image", entry) for entry in pictures), *clips), options=options)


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
    for key, remedy in _REFUSED_MESSAGE_KEYS.items():
        if isinstance(message, Mapping) and _is_filled(message.get(key)):
            raise InputError(f"{key!r} in a message is not supported: {remedy}.")
    if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
        raise InputError("Each message is a dict with 'role' and 'content'.")
    role, content = message["role"], message["content"]
    if not isinstance(role, str) or role not in _ROLES:
        raise unknown_name("role", role, _ROLES)
    if content is None and role == "assistant":
        content = message.get("refusal") or ""
    if not isinstance(content, str | list | tuple):
        raise InputError(f"A message's content is text or a list of parts, not a {type(content).__name__}.")
    parts = []
    for part in [content] if isinstance(content, str) else content:
        part = {"type": "text", "text": part} if isinstance(part, str) else part
        is_markup = isinstance(part, Mapping) and part.get("type") == "markup"
        if (item := _media_part({**part, "type": "text"} if is_markup else part)) is not None:
            items.append(item)
            parts.append(Part(item.source.kind))
        elif isinstance(text := part.get(TEXT_KEYS.get(part.get("type", ""), "text")), str):
            parts.append(Part("markup" if is_markup else "text", text))
        else:
            raise InputError("A text part needs a string: {'type': 'text', 'text': ...}.")
    reasoning = message.get("reasoning") or message.get("reasoning_content")
    reasoning = reasoning if isinstance(reasoning, str) else ""
    return Turn("system" if role == "developer" else role, tuple(parts), reasoning)


def _is_filled(value: Any) -> bool:
    """Clients send None, or an empty list, for what a message does not use."""
    return len(value) > 0 if isinstance(value, str | list | tuple | Mapping) else value is not None


def _media_part(part: Any) -> MediaItem | None:
    parsed = media.parse_part(part)
    if parsed is None:
        return None
    kind, source, options = parsed
    if source is None:
        raise InputError(
            f"A part of type {kind!r} has no source. Add one: {{'type': {kind!r}, {kind!r}: path}}."
        )
    if isinstance(source, FrameList) and source.raw_fps != (rate := options.fps or DEFAULT_FPS):
        paired = [*source, *source[-1:] * (len(source) % 2)]
        source = media.Video(paired, np.arange(len(paired)) / source.raw_fps, rate)
    return _item(kind, source, options)


def _item(kind: Kind, source: Any, options: MediaOptions, presized: bool = False) -> MediaItem:
    # What process_vision_info returned is traced to its original, so that boxes refer to that.
    if (found := media.origin(source)) is not None:
        source, options, presized = found[0], options.over(found[1]), kind == "video"
    return MediaItem(Source(kind, source, presized), options)


def _raw_media(prompt: Mapping[str, Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The pictures and the videos."""
    data = prompt.get("multi_modal_data")
    if not isinstance(data, Mapping | None):
        raise InputError("multi_modal_data must be a dict, as in {'image': picture}.")
    data = {kind: given for kind, given in (data or {}).items() if _is_filled(given)}
    if "audio" in data:
        raise InputError("'audio' in multi_modal_data is not supported: put a transcript in the prompt.")
    check_names("multi_modal_data key", data, ("image", "video"))
    found = {"image": _pictures(data.get("image")), "video": _videos(data.get("video"))}
    for kind, entries in found.items():
        if any(isinstance(entry, Mapping) for entry in entries):
            raise InputError(f"A dict, such as {kind}_embeds, is not supported: give the {kind} itself.")
        if any(entry is None for entry in entries):
            raise InputError(
                f"multi_modal_data has None for a {kind}, and a uuid cannot stand for it: give it."
            )
    return found["image"], found["video"]


def _to_be_sampled(video: Any, options: MediaOptions) -> MediaItem:
    """With do_sample_frames=True, decoded frames are a whole video, and are sampled as a file is."""
    if _has_metadata(video):
        video = _timed(*video) or video[0]
    if options.nframes or isinstance(video, MediaFile | str | bytes | PathLike):
        return _item("video", video, MediaOptions())
    if not isinstance(video, media.Video):
        raise InputError(
            "do_sample_frames=True needs the rate of the frames: give (frames, metadata), or set nframes."
        )
    return _item("video", video, MediaOptions(fps=options.fps or DEFAULT_FPS))


def _raw_item(kind: Kind, source: Any, fps: float | None = None) -> MediaItem:
    if kind == "video" and _has_metadata(source):
        source, metadata = source
        if media.origin(source) is None and (video := _timed(source, metadata, fps)) is not None:
            return MediaItem(Source(kind, video, presized=True))
    return _item(kind, source, MediaOptions(fps=fps), kind == "video" and not isinstance(source, media.Video))


def _timed(source: Any, metadata: Mapping[str, Any], fps: float | None = None) -> media.Video | None:
    """None if the metadata does not say when the frames appear."""
    if not metadata.get("fps") or "frames_indices" not in metadata:
        return None
    frames = media.load_video(source).frames
    times, rate = _timing(metadata, len(frames))
    return media.Video(frames, times, fps or rate)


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
    is_media = bool(resolved) and not isinstance(resolved[0], Mapping | None)
    return [resolved] if is_media and media.media_kind(resolved[0]) == "image" else resolved


def _split_rates(settings: Any, videos: int) -> tuple[list[float | None], MediaOptions]:
    """Take in the video_kwargs of process_vision_info, whose `fps` is a list with one rate per video."""
    rates: list[float | None] = [None] * videos
    if isinstance(settings, Mapping):
        settings = dict(settings)
        if isinstance(settings.get("fps"), list | tuple) and not settings.get("do_sample_frames"):
            rates = list(settings.pop("fps"))
            if len(rates) != videos:
                raise InputError(f"fps lists {len(rates)} rates for {videos} videos: give one for each.")
        settings = from_processor_kwargs(settings)
    return rates, MediaOptions.parse(settings)
