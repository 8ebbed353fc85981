"""What a caller asked, in one form whichever way it was spelt. Nothing here depends on a model."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from workbench import media
from workbench.checks import check_names
from workbench.media import MediaOptions
from workbench.media.sources.files import MediaFile
from workbench.models.template import Turn
from workbench.params import MEDIA_NAMES, SAMPLING_NAMES, SamplingParams
from workbench.prompt import Kind, Prompt, Visual
from workbench.taps import Tap

if TYPE_CHECKING:
    from workbench.models.family import Family

# A larger picture is kept as its file's bytes and decoded again when it is drawn on. Decoded, a thousand
# phone photos would take 45 GiB.
_KEPT_PIXELS = 2**20

# Taps are addressed by token index, which only the prompt can give for a word or a region.
TapMaker = Callable[["Family", Prompt], Iterable[Tap]]


class Source:
    """A picture or video that is fetched once, and resized once per budget, however many queries share it."""

    def __init__(self, kind: Kind, given: Any, presized: bool = False) -> None:
        self.kind = kind
        self.presized = presized  # frames that the caller has sampled and resized already
        self._content, self._loaded = given, False
        self._fits: weakref.WeakValueDictionary[Hashable, Visual] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()

    def load(self) -> Any:
        """The upright picture, or a video source that can be read again without the network."""
        with self._lock:
            if self.kind == "image" and isinstance(self._content, MediaFile) and self._loaded:
                return media.load_image(self._content)
            if self._loaded:
                return self._content
            resolved = media.resolve(self._content)
            kept = loaded = media.load_image(resolved) if self.kind == "image" else resolved
            if (
                self.kind == "image"
                and isinstance(resolved, MediaFile)
                and math.prod(loaded.size) > _KEPT_PIXELS
            ):
                with resolved.open() as file:
                    kept = MediaFile(resolved.name, file.read())
            self._content, self._loaded = kept, True
            return loaded

    def fit(self, family: Family, options: MediaOptions, max_tokens: int) -> Visual:
        """Resized for `family`, or as it was last time if a result still holds that."""
        key = (family, options, max_tokens if self.kind == "video" else None)
        with self._lock:
            visual = self._fits.get(key)
            if visual is None:
                if self.kind == "image":
                    visual = family.fit_image(self.load(), options)
                    visual = visual.reading(self.load) if isinstance(self._content, MediaFile) else visual
                else:
                    visual = family.fit_video(self.load(), options, max_tokens, self.presized)
                self._fits[key] = visual
            return visual


@dataclass(frozen=True)
class MediaItem:
    source: Source
    options: MediaOptions = field(default_factory=MediaOptions)  # these win over the query's


@dataclass(frozen=True)
class Chat:
    turns: tuple[Turn, ...]
    variables: Mapping[str, Any] = field(default_factory=lambda: {"add_generation_prompt": True})


@dataclass(frozen=True)
class Query:
    body: Chat | str | tuple[int, ...]  # a conversation, a raw prompt, or token ids
    media: tuple[MediaItem, ...] = ()
    params: SamplingParams = field(default_factory=lambda: SamplingParams(temperature=0))
    options: MediaOptions = field(default_factory=MediaOptions)
    taps: tuple[TapMaker, ...] = ()
    # A record of what `Result.but` has put into `media` and `taps`, so that it can do so again.
    edits: tuple[Any, ...] = ()

    @property
    def question(self) -> str:
        """The text of the last user turn, or the raw prompt."""
        if not isinstance(self.body, Chat):
            return self.body if isinstance(self.body, str) else ""
        asked = [turn for turn in self.body.turns if turn.role == "user"]
        return "".join(part.text for turn in asked[-1:] for part in turn.parts)

    def with_settings(self, settings: Mapping[str, Any]) -> Query:
        """The same query under other sampling or media settings, which win over each item's own."""
        check_names("setting", settings, SAMPLING_NAMES + MEDIA_NAMES)
        new = MediaOptions(**{name: value for name, value in settings.items() if name in MEDIA_NAMES})
        sampling = {name: value for name, value in settings.items() if name in SAMPLING_NAMES}
        return replace(
            self,
            media=tuple(replace(item, options=_without(item.options, new)) for item in self.media),
            params=replace(self.params, **sampling),
            options=new.over(self.options),
        )


def _without(own: MediaOptions, new: MediaOptions) -> MediaOptions:
    """What is left of `own` once `new` has overridden it."""
    kept = new.over(own).given()
    return MediaOptions(**{name: kept[name] for name in kept.keys() - new.given().keys()})
