"""The family of every checkpoint that runs through transformers' class."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from inspect import signature
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from workbench.errors import InputError
from workbench.media import MediaOptions
from workbench.models.family import Expansion, Family
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.qwen2_vl.family import Qwen2VL
from workbench.models.shards import Shard
from workbench.models.template import SpecialTokenEscaper, Turn
from workbench.models.tokenizer import Tokenizer
from workbench.models.tower import TowerSpec, VisionTower
from workbench.models.transformers.outline import UnservedError, read_decoder
from workbench.models.transformers.pictures import PictureReader
from workbench.models.transformers.traits import TRAITS, Traits
from workbench.prompt import Kind, Span, Stretches, Visual

_BOX_MARKUP = Qwen2VL.answer_markup | {"<ref>", "</ref>", "<box>", "</box>", "<quad>", "</quad>"}


def has_class(model_type: str) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

    return model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


@contextmanager
def refusing(name: str, doing: str) -> Iterator[None]:
    """A class that expects other inputs than we give may raise anything."""
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        said = " ".join(str(error).split())[:300].rstrip(".")
        raise UnservedError(name, f"{doing} failed ({type(error).__name__}: {said})") from error


class TransformersFamily(Family):
    """The checkpoint's class and processor come from the installed transformers, never from its folder."""

    loads_int4 = False
    tower_sites = frozenset({"vision.out"})

    def __init__(self, checkpoint: Checkpoint) -> None:
        import transformers

        super().__init__(checkpoint)
        name, folder = checkpoint.name, checkpoint.folder
        if checkpoint.config.get("quantization_config"):
            raise UnservedError(name, "it is quantised, and that route reads only plain weights")
        self.traits = TRAITS.get(checkpoint.config["model_type"], Traits())
        with refusing(name, "building it from config.json"):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            with torch.device("meta"):
                self.outline = transformers.AutoModelForImageTextToText.from_config(
                    config, trust_remote_code=False
                )
            self.spec, self.outlines = read_decoder(name, self.outline, self.traits)
        checkpoint.image_config  # noqa: B018  # which says what to do if it is missing
        with refusing(name, "loading its processor"):
            self.processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        self._placeholder = placeholder = str(getattr(self.processor, "image_token", None))
        token = getattr(config, "image_token_id", None)
        if not hasattr(self.processor, "image_processor"):
            raise UnservedError(name, "its processor takes no pictures")
        if not isinstance(token, int) or placeholder not in self.tokenizer.special_ids:
            raise UnservedError(name, "it has no special token that stands for a picture")
        self.feature_token = token
        self.multi_axis = hasattr(self.outline.base_model, "get_rope_index")
        self.pictures = PictureReader(self.processor, self.outline, self.traits, token)
        self.tower_spec = _tower_spec(getattr(config, "vision_config", None), self.spec.width)
        self.one_picture_only = False  # the check at load may find so

        settings = frozenset({"colour_profile", *["do_image_splitting"] * self.pictures.can_split})
        # What other families declare on the class depends here on the checkpoint.
        vars(self).update(
            placeholders={"image": placeholder},
            raw_placeholders={"image": placeholder},
            turn_marker=placeholder,
            media_settings={"image": settings, "video": frozenset()},
            answer_markup=frozenset(self.tokenizer.special_ids).intersection(_BOX_MARKUP),
            coordinates=self.traits.coordinates,
            grounding_prompt=self.traits.grounding_prompt,
        )

    @property
    def title(self) -> str:
        return f"transformers' {type(self.outline).__name__}"

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The processor's, since some processors add tokens to it."""
        return Tokenizer.of(self.processor.tokenizer, self.checkpoint.name)

    @cached_property
    def stop_token_ids(self) -> frozenset[int]:
        stated = self.outline.generation_config.eos_token_id  # a config.json may leave it to the class
        return super().stop_token_ids | frozenset([stated] if isinstance(stated, int) else stated or ())

    def layer_outlines(self, shard: Shard | None = None) -> list[Any]:
        return self.outlines

    def build_tower(self) -> VisionTower:
        return VisionTower(self.tower_spec)

    def notes(self) -> list[str]:
        import transformers

        lines = [
            f"Served by {self.title} ({transformers.__version__}). Its decoder uses our pages, attention and "
            "projections, and agreed with the class's own forward pass at load. Its vision tower is its own."
        ]
        rules, plain = [outline.rule for outline in self.outlines], []
        if self.traits.two_way:
            plain.append(f"the tokens of a {self.traits.two_way}, which see each other both ways")
        if windows := [rule.window for rule in rules if rule.window]:
            plain.append(f"tokens past the window of {min(windows):,} in {len(windows)} layers")
        if any(rule.softcap for rule in rules):
            plain.append("all tokens, since the scores are soft-capped")
        return lines + [f"Attention is plain PyTorch over gathered pages for {rows}." for rows in plain]

    def prepare_media(self, kinds: Sequence[Kind]) -> MediaOptions:
        if "video" in kinds:
            raise self._no_video()
        if len(kinds) > 1 and self.one_picture_only:
            raise InputError(
                f"The prompt has {len(kinds)} pictures, but {self.title} lays out several otherwise than "
                "one, which is not supported: send one."
            )
        return MediaOptions(
            do_image_splitting=False if self.traits.splits_only_alone and len(kinds) > 1 else None
        )

    def encode_chat(self, turns: Sequence[Turn], **variables: Any) -> list[int]:
        if not self.traits.one_line:
            return self._opened(super().encode_chat(turns, **variables))
        if [turn.role for turn in turns] != ["user"]:
            raise InputError(
                f"{self.checkpoint.name!r} has no chat format, so it takes no system message or earlier "
                "turn: send one user message."
            )
        escaper, parts = SpecialTokenEscaper(self.tokenizer, self.answer_markup), turns[0].parts
        text = "".join(escaper.cover(p.text, "user") if p.kind == "text" else p.text for p in parts)
        return escaper.encode(
            self._one_line(self._placeholder * sum(p.kind == "image" for p in parts) + text)
        )

    def template_reads(self, variable: str) -> bool:
        return not self.traits.one_line and super().template_reads(variable)

    def encode_raw(self, markup: str) -> list[int]:
        if self.traits.one_line:
            return self.tokenizer.encode(self._one_line(markup))
        return self._opened(self.tokenizer.encode(markup)) if markup else []

    def is_expanded(self, token_ids: Sequence[int]) -> bool:
        return (
            self.feature_token != self.tokenizer.special_ids[self._placeholder]
            and self.feature_token in token_ids
        )

    def fit_image(self, image: Image, options: MediaOptions) -> Visual:
        try:
            return self.pictures.fit(image, options.do_image_splitting)
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            raise InputError(
                f"The processor refused a picture of {image.width}x{image.height} ({error}): resize it."
            ) from error

    def fit_video(self, source: Any, options: MediaOptions, max_tokens: int, presized: bool) -> Visual:
        raise self._no_video()

    def expand(self, visual: Visual) -> Expansion:
        assert visual.inputs is not None
        tokenizer, ids = self.tokenizer, visual.inputs["input_ids"][0].tolist()
        marked = [
            i for i, token in enumerate(ids) if token == self.feature_token or tokenizer.is_special(token)
        ]
        if self.traits.one_line:  # the processor has added the rest of a prompt
            return Expansion([self.feature_token] * visual.num_tokens, np.arange(visual.num_tokens))
        own = slice(marked[0], marked[-1] + 1)
        positions = None
        if self.multi_axis:
            find = self.outline.base_model.get_rope_index
            given = {
                name: value for name, value in visual.inputs.items() if name in signature(find).parameters
            }
            positions = find(**given)[0][:, 0, own].numpy() - own.start
        return Expansion(
            ids[own],
            np.flatnonzero(np.array(ids[own]) == self.feature_token),
            positions,
            lead=tokenizer.decode(ids[: own.start]),
            trail=tokenizer.decode(ids[own.stop :]),
        )

    def two_way_stretches(self, spans: Sequence[Span], length: int) -> Stretches:
        if self.traits.two_way == "prompt":
            return ((0, length),)
        if self.traits.two_way is None:
            return ()
        runs = (np.split(s.indices, np.flatnonzero(np.diff(s.indices) > 1) + 1) for s in spans)
        return tuple((int(run[0]), int(run[-1]) + 1) for parts in runs for run in parts)

    def _opened(self, ids: list[int]) -> list[int]:
        """With the token that the tokenizer puts first, unless the text has it already."""
        bos = self.processor.tokenizer.bos_token_id
        return [bos, *ids] if self._adds_bos and ids[:1] != [bos] else ids

    @cached_property
    def _adds_bos(self) -> bool:
        return self.processor(text=["a"])["input_ids"][0][0] == self.processor.tokenizer.bos_token_id

    def _one_line(self, markup: str) -> str:
        bos = self.tokenizer.template_tokens["bos_token"]
        pictures, last, text = markup.rpartition(self._placeholder)
        return markup if text.startswith(bos) else f"{pictures}{last}{bos}{text}\n"

    def _no_video(self) -> InputError:
        return InputError(
            f"Video is not supported through {self.title}: send some of its frames as pictures."
        )


def _tower_spec(config: Any, out_width: int) -> TowerSpec:
    """Only estimates of memory and rounding read this, so a size that the config lacks is a usual one."""

    def size(name: str, usual: int) -> int:
        return value if isinstance(value := getattr(config, name, None), int) else usual

    spec = TowerSpec(0, 1024, 4096, out_width, "", 0, 14, 1, 1, (), ())
    return replace(
        spec,
        width=size("hidden_size", spec.width),
        mlp_width=size("intermediate_size", spec.mlp_width),
        patch=size("patch_size", spec.patch),
    )
