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
from workbench.prompt import Visual
from workbench.result import Result
from workbench.runtime.answer import TokenOffsets, answer_parts, regions_of
from workbench.runtime.conversation import answer_turn
from workbench.runtime.parsing import from_messages, from_question
from workbench.runtime.query import THINKING_SWITCH, Query
from workbench.viz import html
from workbench.viz.frames import by_frame, draw_regions, frame_of
from workbench.webui.attachments import Attachment, with_names
from workbench.webui.examples import is_shapes
from workbench.webui.settings import FIELDS

Message = dict[str, Any]
_ENDINGS = {"abort": "stopped", "length": "cut off at the token limit"}
# Scripts from U+2E80 up are mostly written without spaces, so there each token is a word.
_LETTER = re.compile(r"[^\W\u2e80-\uffff]|[\u0300-\u036f\uac00-\ud7af]")


@dataclass(frozen=True)
class Question:
    text: str
    files: tuple[Attachment, ...]  # those that this turn brings
    messages: list[Message]  # the whole conversation, this turn included
    sampling: dict[str, Any]
    unused: tuple[str, ...]  # settings that none of the files can use, or that a greedy answer ignores
    start: dict[str, Any] = field(default_factory=dict)  # prefill and thinking, if given
    seen: tuple[Attachment, ...] = ()  # the files of the whole conversation, in its order
    notes: tuple[str, ...] = ()  # why the answer may not be what the user expects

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
        """The model sees `files` and no others: one that was removed leaves the earlier turns too.

        The media settings apply to all of them.
        """
        if not text or not text.strip():
            raise InputError("The prompt is empty: type a question.")
        sampling = {name: value for name, value in settings.items() if name in SAMPLING_NAMES}
        sizing = {name: value for name, value in settings.items() if name not in (*sampling, *ANSWER_NAMES)}
        form = {name: value for name, value in settings.items() if name in ANSWER_NAMES}
        if constraint := from_question(None, text).with_settings(form).params.structured_outputs:
            sampling["structured_outputs"] = constraint
        start = {name: value for name, value in form.items() if name in ("prefill", "thinking")}
        used: set[str] = set()
        seen: list[Attachment] = []

        def user(words: str, attached: Sequence[Attachment]) -> Message:
            parts = []
            seen.extend(attached)
            for file in attached:
                own = {name: sizing[name] for name in sizing if name in family.media_settings[file.kind]}
                used.update(own)
                parts.append({"type": file.kind, file.kind: str(file.path), **own})
            return {"role": "user", "content": [*parts, {"type": "text", "text": words}]}

        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        for earlier in history:
            messages.append(user(earlier.question.text, [f for f in earlier.question.files if f in files]))
            messages.append({"role": "assistant", "content": earlier.text_with_markup})
        new = tuple(file for file in files if file not in seen)
        messages.append(user(text, new))
        unused = tuple(name for name in sizing if name not in used)
        if not sampling.get("temperature"):
            unused += tuple(name for name in ("top_p", "seed") if name in sampling)
        notes = _question_notes(family, files, history)
        return cls(text, new, messages, sampling, unused, start, tuple(seen), notes)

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
    warnings: tuple[str, ...] = ()  # from reading the files and the prompt
    key: str = field(default_factory=lambda: secrets.token_hex(4))

    @property
    def finish_reason(self) -> str | None:
        return self.result.outputs[0].finish_reason

    @property
    def ending(self) -> str:
        """Empty if the model finished."""
        ending = _ENDINGS.get(self.finish_reason or "", "")
        return f"{ending or 'ended'}, inside its reasoning" if self.parts.final is None else ending

    @cached_property
    def settings(self) -> dict[str, Any]:
        return self.result.settings

    @property
    def visuals(self) -> list[Visual]:
        return [span.visual for span in self.result._run.prompt.spans]

    @cached_property
    def notes(self) -> list[str]:
        question, labels = self.question, {field.name: field.label for field in FIELDS}
        notes = [
            *question.notes,
            *(message for file in question.seen for message in file.warnings),
            *(with_names(message, question.seen) for message in self.warnings),
            *(f"{labels[name]} had no effect." for name in question.unused),
            self.result.box_warning,
        ]
        return list(dict.fromkeys(filter(None, notes)))

    def word_at(self, start: int) -> Word:
        return next(word for word in self.words if word.start == start)

    @property
    def sampling(self) -> dict[str, Any]:
        """The settings that write this answer again: with the seed that was drawn, up to where it stopped."""
        settings = dict(self.question.sampling)
        if settings["temperature"]:
            settings["seed"] = self.settings["seed"]
        if self.finish_reason == "abort":
            settings["max_tokens"] = len(self.result.outputs[0].token_ids)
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
    def pictures(self) -> list[Markup]:
        """Each picture, and each frame that was taken from a video. The boxes are on the last file."""
        figures = []
        for index, (file, visual) in enumerate(zip(self.question.seen, self.visuals, strict=True), 1):
            regions = regions_of(self.result._run, -1) if index == len(self.visuals) else []
            if file.kind == "image":
                figures.append(html.figure(self.result._drawing()) if regions else file.preview)
                continue
            times = visual.timestamps or ()
            marked = by_frame(regions, times) or {0: list(regions)}
            for number, seconds in enumerate(times):
                frame = frame_of(visual, number)
                if marked.get(number):
                    frame = draw_regions(frame, visual.source_size, marked[number])
                figures.append(
                    html.figure(frame, f"{seconds:.2f} s", max_side=320 if len(times) <= 64 else 128)
                )
        return figures

    @cached_property
    def small_drawing(self) -> Markup:
        return (
            html.figure(self.result._drawing(), max_side=360)
            if self.has_regions and self.visuals
            else Markup()
        )


class WordAttention:
    """The attention map or the saliency map of one word. Its figure is empty until `compute` has run."""

    def __init__(self, answer: Answer, word: Word, options: dict[str, Any]) -> None:
        if not answer.visuals:
            raise InputError("This answer saw no picture, so it has no map: add one and ask again.")
        self.answer, self.word = answer, word
        self.is_saliency = options.get("method") == "saliency"
        # Keywords of `Result.attention`, or else of `Result.saliency`.
        self.options = {name: value for name, value in options.items() if value != "saliency"}
        self.figure = Markup()
        self.image_share = 0.0
        self.legend = ""  # the method, and what the marks mean

    def compute(self) -> None:
        result, tokens = self.answer.result, slice(self.word.start, self.word.stop)
        if self.is_saliency:
            needed = result.saliency(tokens, **self.options)
            self.legend, picture = METHODS[needed.method], needed.draw()
        else:
            looked = result.attention(tokens, **self.options)
            self.legend, picture = repr(looked).rpartition("on pictures; ")[2], looked.draw()
            self.image_share = looked.image_share
        self.figure = html.figure(picture)


def _question_notes(
    family: Family, files: Sequence[Attachment], history: Sequence[Answer]
) -> tuple[str, ...]:
    notes = [] if files else ["The model saw no picture, so anything that it says of one is a guess."]
    if removed := [file.name for answer in history for file in answer.question.files if file not in files]:
        notes.append(f"Removed, and so not seen: {', '.join(removed)}. The earlier answers were still read.")
    if history and is_shapes(family):
        notes.append(
            "The shapes model was not trained on conversations like this one, so the answer may be nonsense. "
            "Press New chat before each question."
        )
    return tuple(notes)


def _continues_word(word: Word, piece: str) -> bool:
    # A token that holds only the first bytes of a character has no text of its own.
    if not word.text:
        return True
    return not word.is_markup and bool(_LETTER.match(word.text[-1]) and _LETTER.match(piece))
