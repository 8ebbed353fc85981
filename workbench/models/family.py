"""What a model family supplies. Nothing above this layer asks which family it runs."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image

from workbench.grounding import Coordinates, Reading, parse_regions
from workbench.layers.state import PagedState, RecurrentState
from workbench.media import Budget, Fitted, MediaOptions
from workbench.models.decoder import DecoderLayer, LayerKind
from workbench.models.loading.adapter import Lora
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.loading.weights import Stored, list_weights, unnested
from workbench.models.model import Model
from workbench.models.shards import Shard, plan_shards
from workbench.models.spec import DecoderSpec
from workbench.models.template import Turn, encode_chat
from workbench.models.tokenizer import Tokenizer
from workbench.models.tower import TowerSpec, VisionTower
from workbench.prompt import Kind, Span, Stretches, View, Visual

_outline = lru_cache(DecoderLayer)


@dataclass(frozen=True)
class Expansion:
    """The tokens that replace one placeholder."""

    token_ids: list[int]
    feature_offsets: np.ndarray  # which of them take the tower's rows, in order
    positions: np.ndarray | None = None  # int64 [3, tokens], counted from 0; None runs on like text
    # Text that comes first. It is tokenized with the text before the placeholder, since the two can merge.
    lead: str = ""
    trail: str = ""  # the same for text that comes last
    # Where ids come expanded already, the features' slots may hold any tokens.
    any_filler: bool = False

    def matches(self, token_ids: list[int]) -> bool:
        if not self.any_filler or len(token_ids) != len(self.token_ids):
            return token_ids == self.token_ids
        return not np.delete(np.not_equal(token_ids, self.token_ids), self.feature_offsets).any()


class Family(ABC):
    # What stands for a picture or a video in a rendered prompt, and what to write in a raw one.
    placeholders: ClassVar[Mapping[Kind, str]]
    raw_placeholders: ClassVar[Mapping[Kind, str]]
    # For a placeholder of several tokens, the one that never stands outside it.
    placeholder_marks: ClassVar[Mapping[Kind, str]] = {}
    # Whether its 4-bit releases load, and so may be advised when memory is short.
    loads_int4: ClassVar[bool] = True
    # Opens a turn, and so shows that a raw prompt is already in the chat format.
    turn_marker: ClassVar[str] = "<|im_start|>"
    # Special tokens that belong to the text of an answer.
    answer_markup: ClassVar[frozenset[str]] = frozenset()
    # How to ask for a box, as markup with {} for the description. None if there is no box format.
    grounding_prompt: ClassVar[str | None] = None
    # The scale and axis order of the numbers in its boxes. None if there is no box format.
    coordinates: ClassVar[Coordinates | None] = None
    # The media settings that have an effect, for each kind.
    media_settings: ClassVar[Mapping[Kind, frozenset[str]]]
    # The tap sites of its vision tower.
    tower_sites: ClassVar[frozenset[str]] = frozenset({"vision.block", "vision.pattern", "vision.out"})
    # Regex substitutions, applied in order, that turn a stored tensor's name into its name in our model.
    tensor_renames: ClassVar[Mapping[str, str]]

    budget: Budget | None = None  # None where the family itself limits a picture's size
    spec: DecoderSpec
    tower_spec: TowerSpec

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    @property
    def title(self) -> str:
        """What messages call it."""
        return type(self).__name__

    def notes(self) -> list[str]:
        """Lines for `explain()`."""
        return []

    @property
    def layer_kinds(self) -> Sequence[LayerKind]:
        return [LayerKind()] * self.spec.layers

    def build_model(self, shard: Shard | None = None, *, stored_head: bool = False) -> Model:
        """On the meta device. As in transformers, a stored head wins over a config that ties it."""
        spec = replace(self.spec, tied=self.spec.tied and not stored_head)
        return Model(spec, self.build_tower(), self.layer_kinds, shard or plan_shards(spec, 1)[0])

    def layer_outlines(self, shard: Shard | None = None) -> list[DecoderLayer]:
        """The layers on the meta device, to ask for their sites and state. Those of a kind are one object."""
        shard = shard or plan_shards(self.spec, 1)[0]
        return [_outline(kind, self.spec, shard) for kind in self.layer_kinds]

    def kv_bytes_per_token(self, dtype: torch.dtype, shard: Shard | None = None) -> int:
        states = (layer.state for layer in self.layer_outlines(shard))
        return sum(state.bytes_per_token(dtype) for state in states if isinstance(state, PagedState))

    def recurrent_bytes(self, dtype: torch.dtype, shard: Shard | None = None) -> int:
        """One sequence's recurrent state, or one snapshot of it."""
        states = (layer.state for layer in self.layer_outlines(shard))
        return sum(state.bytes_per_sequence(dtype) for state in states if isinstance(state, RecurrentState))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.checkpoint)

    @cached_property
    def stop_token_ids(self) -> frozenset[int]:
        ids = self.checkpoint.read_json("generation_config.json").get("eos_token_id")
        if ids is None:
            ids = self.checkpoint.text_config.get("eos_token_id")
        ids = [ids] if isinstance(ids, int) else list(ids or ())
        if (closer := self.tokenizer.template_tokens.get("eos_token")) in self.tokenizer.special_ids:
            ids.append(self.tokenizer.special_ids[closer])
        return frozenset(ids)

    def encode_chat(self, turns: Sequence[Turn], **variables: Any) -> list[int]:
        return encode_chat(
            turns, self.checkpoint.chat_template, self.tokenizer, self.answer_markup, **variables
        )

    def encode_raw(self, markup: str) -> list[int]:
        """A prompt that is given as text."""
        return self.tokenizer.encode(markup)

    def is_expanded(self, token_ids: Sequence[int]) -> bool:
        """True if these ids hold expanded pictures, in which a placeholder may still stand."""
        return False

    def prepare_media(self, kinds: Sequence[Kind]) -> MediaOptions:
        """Refuse a prompt with these items, or return the default settings that they call for."""
        return MediaOptions()

    def two_way_stretches(self, spans: Sequence[Span], length: int) -> Stretches:
        """Of a prompt with these pictures and this many tokens."""
        return ()

    def template_reads(self, variable: str) -> bool:
        return variable in re.findall(r"\w+", self.checkpoint.chat_template)

    def rename(self, stored: str) -> str:
        """A stored tensor's name in our model, which has `visual.*`, `model.*` and `lm_head.*`."""
        stored = unnested(stored)
        for pattern, replacement in self.tensor_renames.items():
            stored = re.sub(pattern, replacement, stored)
        return stored

    def stored_tensors(self) -> dict[str, Stored]:
        """The checkpoint's tensors, not yet read, under our model's names and with its adapter."""
        stored = {self.rename(tensor.name): tensor for tensor in list_weights(self.checkpoint)}
        return stored if self.lora is None else self.lora.over(stored, self.rename)

    @cached_property
    def lora(self) -> Lora | None:
        return Lora.read(self.checkpoint.adapter) if self.checkpoint.adapter else None

    def visual_of(self, kind: Kind, fitted: Fitted, original: Image | None = None) -> Visual:
        """A picture or video whose tokens form one grid over each frame."""
        spec, (frames, height, width, _) = self.tower_spec, fitted.pixels.shape
        cell = spec.patch * spec.merge
        view = View(-(-frames // spec.frames), height // cell, width // cell, (0, 0, *fitted.extent))
        times = None if fitted.timestamps is None else tuple(map(float, fitted.timestamps))
        return Visual(
            kind, fitted.pixels, (view,), fitted.source_size, fitted.settings, original, times, fitted.fps
        )

    def parse_boxes(self, answer: str, visual: Visual, start: str = "") -> Reading:
        """What an answer, with its special tokens and its given start, marks in the pixels of `visual`."""
        if (units := self.coordinates) is None:
            return parse_regions(answer, None, visual.source_size, start=start)
        _, height, width, _ = visual.pixels.shape
        scale = units.scale(visual.extent, (width, height))
        return parse_regions(
            answer,
            scale,
            visual.source_size,
            y_first=units.y_first,
            location_tokens=units.location_tokens,
            start=start,
        )

    @abstractmethod
    def build_tower(self) -> VisionTower:
        """On the meta device."""

    @abstractmethod
    def fit_image(self, image: Image, options: MediaOptions) -> Visual: ...

    @abstractmethod
    def fit_video(self, source: Any, options: MediaOptions, max_tokens: int, presized: bool) -> Visual:
        """Defaults shrink to `max_tokens`. `presized` frames were sampled and resized by the caller."""

    @abstractmethod
    def expand(self, visual: Visual) -> Expansion: ...
