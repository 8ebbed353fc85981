"""A question as the Python API takes it, and its answer as the page shows it."""

from __future__ import annotations

import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from markupsafe import Markup

from workbench.errors import InputError
from workbench.grounding.reasoning import CLOSE, AnswerParts
from workbench.inspect.gradients.saliency import METHODS
from workbench.models.family import Family
from workbench.params import ANSWER_NAMES, SAMPLING_NAMES, SamplingParams
from workbench.result import Result
from workbench.runtime.answer import TokenOffsets, answer_parts
from workbench.runtime.conversation import answer_turn
from workbench.runtime.parsing import from_messages, from_question
from workbench.runtime.query import THINKING_SWITCH, Query
from workbench.viz import html
from workbench.webui.attachments import Attachment

Message = dict[str, Any]
# Scripts from U+2E80 up are mostly written without spaces, so there each token is a word.
_LETTER = re.compile(r"[^\W\u2e80-\uffff]|[\u0300-\u036f\uac00-\ud7af]")


@dataclass(frozen=True)
class Question:
    text: str
    files: tuple[Attachment, ...]  # those that this turn brings
    messages: list[Message]  # the whole conversation, this turn included
    sampling: dict[str, Any]
    unused: tuple[str, ...]  # media settings that none of the files can use
    start: dict[str, Any] = field(default_factory=dict)  # prefill and thinking, if given

    @classmethod
    def of(
        cls,
        family: Family,
        text: str | None,
        files: Sequence[Attachment],
        settings: dict[str, Any],
        history: Sequence[Answer] = (),
        system: str | None = None,
    ) -> Question:
        """The media settings apply to the files of earlier turns too."""
        if not text or not text.strip():
            raise InputError("The prompt is empty: type a question.")
        sampling = {name: value for name, value in settings.items() if name in SAMPLING_NAMES}
        sizing = {name: value for name, value in settings.items() if name not in (*sampling, *ANSWER_NAMES)}
        form = {name: value for name, value in settings.items() if name in ANSWER_NAMES}
        if constraint := from_question(None, text).with_settings(form).params.structured_outputs:
            sampling["structured_outputs"] = constraint
        start = {name: value for name, value in form.items() if name in ("prefill", "thinking")}
        used: set[str] = set()

        def user(words: str, attached: Sequence[Attachment]) -> Message:
            parts = []
            for file in attached:
                own = {name: sizing[name] for name in sizing if name in family.media_settings[file.kind]}
                used.update(own)
                parts.append({"type": file.kind, file.kind: str(file.path), **own})
            return {"role": "user", "content": [*parts, {"type": "text", "text": words}]}

        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        for earlier in history:
            messages.append(user(earlier.question.text, earlier.question.files))
            messages.append({"role": "assistant", "content": earlier.text_with_markup})
        messages.append(user(text, files))
        unused = tuple(name for name in sizing if name not in used)
        return cls(text, tuple(files), messages, sampling, unused, start)

    def query(self) -> Query:
        query = replace(from_messages(self.messages), params=SamplingParams(**self.sampling))
        return query.with_settings(self.start)

    def chat_arguments(self) -> tuple[list[Message], dict[str, Any]]:
        """The messages and keywords that ask the same of `llm.chat`."""
        messages, keywords = list(self.messages), dict[str, Any]()
        if "prefill" in self.start:
            messages.append({"role": "assistant", "content": self.start["prefill"]})
            keywords["continue_final_message"] = True
        if "thinking" in self.start:
            keywords["chat_template_kwargs"] = {THINKING_SWITCH: self.start["thinking"]}
        return messages, keywords


@dataclass(frozen=True)
class Word:
    text: str
    start: int  # answer tokens
    stop: int
    is_markup: bool = False


@dataclass(frozen=True, eq=False)
class Answer:
    question: Question
    result: Result
    key: str = field(default_factory=lambda: secrets.token_hex(4))

    @property
    def finish_reason(self) -> str | None:
        return self.result.outputs[0].finish_reason

    @property
    def sampling(self) -> dict[str, Any]:
        """The settings that write this answer again: with the seed that was drawn, up to where it stopped."""
        settings = dict(self.question.sampling)
        if settings["temperature"]:
            settings["seed"] = self.result.settings["seed"]
        if self.finish_reason == "abort":
            settings["max_tokens"] = len(self.result.tokens)
        return settings

    @cached_property
    def words(self) -> list[Word]:
        """Runs of whole tokens that join to the answer's text, and the box markers between them."""
        family = self.result._run.runtime.family
        special = set(family.tokenizer.special_ids.values())
        words: list[Word] = []
        for index, (token, piece) in enumerate(zip(self.result.outputs[0].token_ids, self.result.tokens)):
            if token in special:
                if piece in family.answer_markup:
                    words.append(Word(piece, index, index + 1, is_markup=True))
            elif words and index != self.final_start and _continues_word(words[-1], piece):
                words[-1] = Word(words[-1].text + piece, words[-1].start, index + 1)
            else:
                words.append(Word(piece, index, index + 1))
        return words

    @property
    def text_with_markup(self) -> str:
        """With its box markers, so that a later turn reads the answer as the model wrote it."""
        return answer_turn(self.result._run).parts[0].text.strip()

    @cached_property
    def parts(self) -> AnswerParts:
        return answer_parts(self.result._run)

    @cached_property
    def final_start(self) -> int:
        """The first token after the reasoning."""
        run = self.result._run
        if self.parts.reasoning is None:
            return 0
        offsets = TokenOffsets(run.runtime.tokenizer, run.answer_ids)
        if self.parts.final is None or CLOSE not in offsets.text:
            return len(run.answer_ids)
        after = offsets.text.rpartition(CLOSE)[2].lstrip("\n")
        return offsets.tokens_of(len(offsets.text) - len(after), len(offsets.text)).start

    @property
    def has_regions(self) -> bool:
        return bool(self.result._reading.regions)

    @cached_property
    def drawing(self) -> Markup:
        """The last picture with the answer's boxes, if there is a picture."""
        return html.figure(self.result._drawing()) if self.result.settings["media"] else Markup()

    @cached_property
    def small_drawing(self) -> Markup:
        return html.figure(self.result._drawing(), max_side=360) if self.has_regions else Markup()


@dataclass(frozen=True)
class WordAttention:
    """The attention map or the saliency map of one word."""

    answer: Answer
    word: Word
    options: dict[str, Any]  # keywords of `Result.attention`, or else of `Result.saliency`
    figure: Markup
    image_share: float | None  # None for a saliency map
    legend: str  # the method, and what the marks mean

    @classmethod
    def at(cls, answer: Answer, word: Word, options: dict[str, Any]) -> WordAttention:
        if not answer.result.settings["media"]:
            raise InputError("This answer saw no picture, so it has no map: add one and ask again.")
        if options.get("method") == "saliency":
            options = {name: value for name, value in options.items() if name != "method"}
            needed = answer.result.saliency(slice(word.start, word.stop), **options)
            return cls(answer, word, options, html.figure(needed.draw()), None, METHODS[needed.method])
        attention = answer.result.attention(slice(word.start, word.stop), **options)
        legend = repr(attention).rpartition("on pictures; ")[2]
        return cls(answer, word, options, html.figure(attention.draw()), attention.image_share, legend)


def _continues_word(word: Word, piece: str) -> bool:
    # A token that holds only the first bytes of a character has no text of its own.
    if not word.text:
        return True
    return not word.is_markup and bool(_LETTER.match(word.text[-1]) and _LETTER.match(piece))
