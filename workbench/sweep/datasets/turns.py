"""Read a fine-tuning row's conversation as a question and its answer."""

import re
from collections.abc import Mapping
from typing import Any

from workbench.errors import InputError
from workbench.sweep.datasets.values import unpacked

_SPEAKERS = {"human": "user", "gpt": "assistant"}


def first_exchange(value: Any) -> tuple[str, str | None, list[Any], bool]:
    """The first question, its answer and its media, and whether the conversation has other turns."""
    turns = unpacked(value)
    if not isinstance(turns, list | tuple) or not all(isinstance(turn, Mapping) for turn in turns):
        raise InputError("the conversation is not a list of turns: write [{'role': ..., 'content': ...}].")
    said = [str(turn.get("role") or turn.get("from")).lower() for turn in turns]
    speakers = [_SPEAKERS.get(speaker, speaker) for speaker in said]
    if "user" not in speakers:
        raise InputError("the conversation has no turn of a 'user' or 'human': add one.")
    first = speakers.index("user")
    question, media = _content(turns[first])
    answer = _content(turns[first + 1])[0] if speakers[first + 1 : first + 2] == ["assistant"] else None
    question = re.sub(
        r"<(image|video)>\n?", "", question
    ).strip()  # the model's own template places the media
    return question, answer, media, len(turns) > 1 + (answer is not None)


def _content(turn: Mapping[str, Any]) -> tuple[str, list[Any]]:
    content = turn.get("content", turn.get("value"))
    parts = [{"text": content}] if isinstance(content, str) else unpacked(content)
    if not isinstance(parts, list | tuple) or not all(isinstance(part, Mapping) for part in parts):
        raise InputError("a turn of the conversation has no text: give it 'content' or 'value'.")
    found = [part.get(key) for part in parts for key in ("image", "video", "image_url", "url", "path")]
    media = [
        item.get("url", item) if isinstance(item, Mapping) else item for item in found if item is not None
    ]
    return "\n".join(str(part["text"]) for part in parts if part.get("text")), media
