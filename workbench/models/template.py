"""Render a conversation with a checkpoint's chat template, so that users' text stays text."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from workbench.cautions import caution
from workbench.errors import InputError
from workbench.models.tokenizer import Tokenizer

_TEXT_ONLY = (
    "It seems to be a template for text alone: copy the base model's chat_template.json "
    "or chat_template.jinja into the checkpoint."
)


@dataclass(frozen=True)
class Part:
    """Text; markup, whose special tokens count; or the place of a picture or video."""

    kind: Literal["text", "markup", "image", "video"]
    text: str = ""


@dataclass(frozen=True)
class Turn:
    role: str
    parts: tuple[Part, ...]
    reasoning: str = ""  # of an earlier answer; the template decides whether the model sees it


class SpecialTokenEscaper:
    """Lets users' text be joined with markup and still be read as text.

    `answer_markup` names the special tokens that the model writes in answers, such as box markers. They
    stay tokens in assistant turns, so that an earlier answer goes back in as it came out.
    """

    def __init__(self, tokenizer: Tokenizer, answer_markup: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._answer_markup = answer_markup
        # Put inside a special token's spelling, this hides it from the tokenizer, which then erases it.
        self._wedge = secrets.token_hex(16)

    def cover(self, text: str, role: str) -> str:
        def split(match: Any) -> str:
            name = match[0]
            if name in self._answer_markup:
                if role == "assistant":
                    return name
                caution(
                    f"{name} in a {role} message is plain text. For the special token, "
                    'send a part {"type": "markup", "text": ...}.'
                )
            return name[0] + self._wedge + name[1:]

        return self._tokenizer.special_pattern.sub(split, text)

    def encode(self, markup: str) -> list[int]:
        return self._tokenizer.encode(markup, erase=self._wedge)


def encode_chat(
    turns: Sequence[Turn],
    template: str,
    tokenizer: Tokenizer,
    answer_markup: Collection[str],
    **variables: Any,
) -> list[int]:
    """Token ids with one placeholder per picture or video."""
    from jinja2 import TemplateError
    from transformers.utils.chat_template_utils import render_jinja_template

    shield = SpecialTokenEscaper(tokenizer, answer_markup)

    def content(turn: Turn) -> list[dict[str, str]]:
        parts = []
        for kind, run in groupby(turn.parts, key=lambda part: part.kind):
            if kind in ("image", "video"):
                parts += [{"type": kind} for _ in run]
            else:
                text = "".join(part.text for part in run)
                text = shield.cover(text, turn.role) if kind == "text" else text
                parts.append({"type": "text", "text": text})
        return parts or [{"type": "text", "text": ""}]

    messages = [{"role": turn.role, "content": content(turn)} for turn in turns]
    for message, turn in zip(messages, turns):
        if turn.reasoning:
            message["reasoning_content"] = shield.cover(turn.reasoning, turn.role)
    try:
        [rendered], _ = render_jinja_template(
            [messages], chat_template=template, **tokenizer.template_tokens, **variables
        )
    except (TemplateError, ValueError) as error:
        raise InputError(f"The chat template refused these messages: {error}") from error
    except TypeError as error:
        raise InputError(f"The chat template failed ({error}). {_TEXT_ONLY}") from error
    _check_rendered(messages, rendered)
    return shield.encode(rendered)


def _check_rendered(messages: Sequence[Mapping[str, Any]], rendered: str) -> None:
    """Qwen3-VL's template drops any system message but the first. Others trim answers, on purpose."""
    if all(str(message["content"]) in rendered for message in messages):
        raise InputError(f"The chat template printed each message's list of parts. {_TEXT_ONLY}")
    for number, message in enumerate(messages, 1):
        texts = (part.get("text", "").strip() for part in message["content"])
        if message["role"] == "system" and not all(text in rendered for text in texts):
            caution(
                f"The chat template left out message {number}, a system message: "
                "put its text in the first message, or in a user's."
            )
