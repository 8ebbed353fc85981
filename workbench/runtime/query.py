"""What a caller asked, in one form whichever way it was spelt. Nothing here depends on a model."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench import media
from workbench.checks import check_names
from workbench.errors import InputError
from workbench.media import MediaOptions
from workbench.media.digest import content_digest
from workbench.media.images.loading import DecodedPicture, decode_picture, open_picture
from workbench.media.sources import limits
from workbench.media.sources.files import MediaFile
from workbench.models.template import Part, Turn
from workbench.params import (
    ANSWER_NAMES,
    CONSTRAINT_KEYS,
    MEDIA_NAMES,
    SAMPLING_NAMES,
    AnswerOptions,
    SamplingParams,
)
from workbench.prompt import Kind, Prompt, Visual
from workbench.taps import Tap

if TYPE_CHECKING:
    from PIL.Image import Image

    from workbench.models.family import Family

# A larger picture is kept as its file's bytes and decoded again when it is drawn on. Decoded, a thousand
# phone photos would take 45 GiB.
_KEPT_PIXELS = 2**20
# A smaller picture's file is kept too, for `verify` to open, unless further pages make it longer than this.
_KEPT_BYTES = 2**24

THINKING_SWITCH = "enable_thinking"  # the chat template's variable

# Taps are addressed by token index, which only the prompt can give for a word or a region.
TapMaker = Callable[["Family", Prompt], Iterable[Tap]]


class Source:
    """A picture or video that is fetched once, and resized once per budget, however many queries share it."""

    def __init__(self, kind: Kind, given: Any, presized: bool = False, sha256: str | None = None) -> None:
        """`sha256` is the digest that the content must have, if that is known already."""
        self.kind = kind
        self.presized = presized  # frames that the caller has sampled and resized already
        self.content = given  # a picture's is dropped once it is read
        self._sha256 = sha256
        self._kept: MediaFile | DecodedPicture | None = None
        self._small: Image | None = None  # the default reading, if it is small enough to hold
        self._fits: weakref.WeakValueDictionary[tuple[Any, ...], Visual] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()

    def kept(self) -> MediaFile | DecodedPicture:
        """The picture as it was when it was first read: its file's bytes, or else its pixels."""
        with self._lock:
            if self._kept is None:
                self._kept, self.content = _snapshot(self._unchanged_content()), None
            return self._kept

    def picture(self, colour_profile: str) -> Image:
        if colour_profile == "convert":
            return media.load_image(self.kept(), colour_profile)
        with self._lock:
            picture = self._small or media.load_image(self.kept())
            self._small = picture if math.prod(picture.size) <= _KEPT_PIXELS else None
            return picture

    def fit(self, family: Family, options: MediaOptions, max_tokens: int) -> Visual:
        """Resized for `family`, or as it was last time if a result still holds that."""
        key = (family, options, max_tokens if self.kind == "video" else None)
        colour_profile = options.colour_profile or "ignore"
        with self._lock:
            visual = self._fits.get(key)
            if visual is None:
                if self.kind == "image":
                    visual = family.fit_image(self.picture(colour_profile), options)
                    if math.prod(visual.source_size) > _KEPT_PIXELS:
                        visual = visual.reading(partial(self.picture, colour_profile))
                else:
                    # A video is too large to keep, so other settings read it again.
                    visual = family.fit_video(self._unchanged_content(), options, max_tokens, self.presized)
                    self._sha256 = self._sha256 or content_digest(self.content)
                # Nothing else holds it yet, and `replace` would hash its pixels again.
                object.__setattr__(visual, "settings", {**visual.settings, "colour_profile": colour_profile})
                self._fits[key] = visual
            return visual

    def has_fitted(self, visual: Visual) -> bool:
        with self._lock:
            return any(visual is fitted for fitted in self._fits.values())

    def max_tokens_of(self, visual: Visual) -> int | None:
        """The room that a video was fitted to. None for a picture."""
        with self._lock:
            return next((key[2] for key, fitted in self._fits.items() if fitted is visual), None)

    def _unchanged_content(self) -> Any:
        """In a form that can be read again without the network."""
        self.content = media.resolve(self.content)
        if self._sha256 is not None and content_digest(self.content) != self._sha256:
            raise InputError(self._change_message())
        return self.content

    def _change_message(self) -> str:
        name = self.content.name if isinstance(self.content, MediaFile) else "The video"
        return f"{name} has changed since it was first read: ask again, or pass it to but(media=...)."


def _snapshot(content: Any) -> MediaFile | DecodedPicture:
    if not isinstance(content, MediaFile):
        return decode_picture(content)
    with content.open() as stream:
        if stream.seek(0, os.SEEK_END) > _KEPT_BYTES:
            with open_picture(content) as header:
                limits.check_pixels(content.name, header.size)
                if math.prod(header.size) <= _KEPT_PIXELS:
                    return decode_picture(content)
        stream.seek(0)
        return MediaFile(content.name, stream.read())


@dataclass(frozen=True)
class MediaItem:
    source: Source
    options: MediaOptions = field(default_factory=MediaOptions)  # these win over the query's
    max_tokens: int | None = None  # a video's room in an earlier turn, which it keeps


@dataclass(frozen=True)
class Chat:
    turns: tuple[Turn, ...]
    variables: Mapping[str, Any] = field(default_factory=lambda: {"add_generation_prompt": True})

    @property
    def prefill(self) -> str | None:
        """The last message, if it is an answer to be continued."""
        if self.variables.get("continue_final_message") and self.turns[-1].role == "assistant":
            return "".join(part.text for part in self.turns[-1].parts)
        return None

    def with_prefill(self, text: str | None) -> Chat:
        turns = self.turns if self.prefill is None else self.turns[:-1]
        variables = {
            **self.variables,
            "add_generation_prompt": not text,
            "continue_final_message": bool(text),
        }
        return Chat((*turns, Turn("assistant", (Part("text", text),))) if text else turns, variables)

    def with_thinking(self, thinking: bool | None) -> Chat:
        others = {name: value for name, value in self.variables.items() if name != THINKING_SWITCH}
        return Chat(self.turns, others if thinking is None else {**others, THINKING_SWITCH: thinking})


@dataclass(frozen=True)
class Query:
    body: Chat | str | tuple[int, ...]  # a conversation, a raw prompt, or token ids
    media: tuple[MediaItem, ...] = ()
    params: SamplingParams = field(default_factory=lambda: SamplingParams(temperature=0))
    options: MediaOptions = field(default_factory=MediaOptions)
    taps: tuple[TapMaker, ...] = ()
    # A record of what `Result.but` has put into `media` and `taps`, so that it can do so again.
    edits: tuple[Any, ...] = ()
    thinking: bool | None = None  # as asked by that keyword, which needs a template that has the switch

    @property
    def question(self) -> str:
        """The text of the last user turn, or the raw prompt."""
        if not isinstance(self.body, Chat):
            return self.body if isinstance(self.body, str) else ""
        asked = [turn for turn in self.body.turns if turn.role == "user"]
        return "".join(part.text for turn in asked[-1:] for part in turn.parts)

    def with_settings(self, settings: Mapping[str, Any]) -> Query:
        """The same query under other settings. Those for media win over each item's own."""
        limits.check_nesting("A setting", settings)
        check_names("setting", settings, SAMPLING_NAMES + MEDIA_NAMES + ANSWER_NAMES)
        new = MediaOptions(**{name: value for name, value in settings.items() if name in MEDIA_NAMES})
        sampling = {name: value for name, value in settings.items() if name in SAMPLING_NAMES}
        answer = AnswerOptions(**{name: value for name, value in settings.items() if name in ANSWER_NAMES})
        sampling["structured_outputs"] = self._constraint(answer, settings)
        return replace(
            self._with_start(answer, settings),
            media=tuple(replace(item, options=_without(item.options, new)) for item in self.media),
            params=replace(self.params, **sampling),
            options=new.over(self.options),
        )

    def _constraint(self, answer: AnswerOptions, settings: Mapping[str, Any]) -> Any:
        """A new constraint replaces the old one, and None takes away one of its own kind."""
        names = [name for name in (*CONSTRAINT_KEYS, "structured_outputs") if settings.get(name) is not None]
        if len(names) > 1:
            raise InputError(f"{' and '.join(names)} each say what the answer must be: give one.")
        if names and names[0] in CONSTRAINT_KEYS:
            return {CONSTRAINT_KEYS[names[0]]: getattr(answer, names[0])}
        old = self.params.structured_outputs or {}
        is_removed = any(CONSTRAINT_KEYS.get(name) in old for name in settings)
        return settings.get("structured_outputs", None if is_removed else old or None)

    def _with_start(self, answer: AnswerOptions, settings: Mapping[str, Any]) -> Query:
        body, thinking = self.body, settings.get("thinking", self.thinking)
        if not (given := sorted(settings.keys() & {"prefill", "thinking"})):
            return self
        if not isinstance(body, Chat):
            raise InputError(f"{given[0]} needs a chat template: write it into the raw prompt instead.")
        body = body.with_prefill(answer.prefill) if "prefill" in given else body
        body = body.with_thinking(thinking) if "thinking" in given else body
        if thinking and body.prefill:
            raise InputError(
                "thinking=True, but a prefill begins the final answer and leaves no place for reasoning: "
                "remove one."
            )
        return replace(self, body=body, thinking=thinking)


def check_thinking(family: Family, thinking: bool | None) -> None:
    if thinking is not None and not family.template_reads(THINKING_SWITCH):
        raise InputError(
            f"thinking={thinking}, but the chat template of {family.checkpoint.name!r} has no "
            f"{THINKING_SWITCH} switch: leave thinking out, or load a model such as Qwen3.5."
        )


def share_sources(queries: Sequence[Query]) -> list[Query]:
    """The queries of one call, with one source for each object or path that is yet to be read.

    Nothing is shared between calls, since a picture may be changed from one to the next.
    """
    first: dict[Hashable, Source] = {}

    def shared(item: MediaItem) -> MediaItem:
        source = item.source
        if type(source) is not Source or source.content is None:
            return item
        key = source.kind, source.presized, _identity(source.content)
        return replace(item, source=first.setdefault(key, source))

    return [replace(query, media=tuple(map(shared, query.media))) for query in queries]


def _identity(given: Any) -> Hashable:
    def of(one: Any) -> Hashable:
        return one if isinstance(one, str | Path | MediaFile) else id(one)

    return tuple(map(of, given)) if isinstance(given, list | tuple) else of(given)


def _without(own: MediaOptions, new: MediaOptions) -> MediaOptions:
    """What is left of `own` once `new` has overridden it."""
    kept = new.over(own).given()
    return MediaOptions(**{name: kept[name] for name in kept.keys() - new.given().keys()})
