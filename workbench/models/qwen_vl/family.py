"""Qwen-VL-Chat's config, chat format, picture size and boxes."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import count, groupby
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image

from workbench.errors import InputError
from workbench.grounding import Coordinates
from workbench.layers.rotary import RopeSpec
from workbench.media import MediaOptions
from workbench.media.resize import resize_image
from workbench.models.family import Expansion, Family
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.loading.weights import Stored
from workbench.models.qwen_vl import tensors
from workbench.models.qwen_vl.vision import QUERIES_A_SIDE, QwenVLTower
from workbench.models.qwen_vl.vocabulary import BOX_TAGS, load_tokenizer
from workbench.models.spec import DecoderSpec
from workbench.models.template import Part, SpecialTokenEscaper, Turn
from workbench.models.tokenizer import Tokenizer
from workbench.models.tower import TowerSpec, VisionTower
from workbench.prompt import Kind, View, Visual

_PICTURE = "<img></img>"
_SYSTEM = Turn("system", (Part("text", "You are a helpful assistant."),))
# The release has these values, and the shared decoder has no others.
_FIXED = {"no_bias": True, "rotary_pct": 1.0, "scale_attn_weights": True}


class QwenVL(Family):
    # A video takes a picture's place, so that `fit_video` is reached and can say why it is refused.
    placeholders: ClassVar[Mapping[Kind, str]] = {"image": _PICTURE, "video": _PICTURE}
    raw_placeholders = placeholders
    placeholder_marks: ClassVar[Mapping[Kind, str]] = {"image": "<img>"}
    answer_markup = frozenset(BOX_TAGS)
    tensor_renames = tensors.RENAMES
    loads_int4 = False
    coordinates = Coordinates(steps=1000)
    grounding_prompt = "框出图中{}的位置"  # "Box where ... is in the picture", as in the makers' README
    media_settings: ClassVar[Mapping[Kind, frozenset[str]]] = {
        "image": frozenset({"colour_profile"}),
        "video": frozenset(),
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config = checkpoint.config
        if "visual" not in config:
            raise InputError(f"{checkpoint.name!r} is a Qwen without a vision tower: load Qwen-VL-Chat.")
        if config.get("quantization_config"):
            raise InputError(
                f"{checkpoint.name!r} is a quantised Qwen-VL, which is not supported: load Qwen-VL-Chat."
            )
        for key, value in _FIXED.items():
            if config.get(key, value) != value:
                raise InputError(f"config.json has {key}={config[key]!r}; only {value!r} is supported.")
        trained, visual = config["seq_length"], config["visual"]
        self.spec = DecoderSpec(
            vocab_size=config["vocab_size"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"] // 2,
            layers=config["num_hidden_layers"],
            heads=config["num_attention_heads"],
            kv_heads=config["num_attention_heads"],
            head_dim=config["kv_channels"],
            eps=config["layer_norm_epsilon"],
            rope=RopeSpec(
                float(config["rotary_emb_base"]),
                ntk_length=trained if config["use_dynamic_ntk"] else None,
                logn_length=trained if config["use_logn_attn"] else None,
            ),
            context=config["max_position_embeddings"],
            tied=config.get("tie_word_embeddings", False),
            qkv_bias=True,
        )
        self._side = visual["image_size"]
        self.tower_spec = TowerSpec(
            depth=visual["layers"],
            width=visual["width"],
            mlp_width=int(visual["width"] * visual["mlp_ratio"]),
            out_width=self.spec.width,
            activation="gelu",
            heads=visual["heads"],
            patch=visual["patch_size"],
            merge=max(1, self._side // visual["patch_size"] // QUERIES_A_SIDE),
            frames=1,
            mean=(0.48145466, 0.4578275, 0.40821073),
            std=(0.26862954, 0.26130258, 0.27577711),
        )

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.checkpoint)

    @cached_property
    def stop_token_ids(self) -> frozenset[int]:
        """The makers' chat stops at either turn marker, though the generation config names neither."""
        return frozenset(self.tokenizer.encode("<|endoftext|><|im_start|><|im_end|>"))

    def build_tower(self) -> VisionTower:
        return QwenVLTower(self.tower_spec)

    def stored_tensors(self) -> dict[str, Stored]:
        renamed, heads = super().stored_tensors().items(), self.tower_spec.heads
        return dict(pair for name, stored in renamed for pair in tensors.rearranged(name, stored, heads))

    def encode_chat(self, turns: Sequence[Turn], **variables: Any) -> list[int]:
        """ChatML, which the release builds in code. Role, newline and content are tokenized apart."""
        start, end, newline = self.tokenizer.encode("<|im_start|><|im_end|>\n")

        def header(role: str) -> list[int]:
            return [start, *self.tokenizer.encode_text(role), newline]

        ids: list[int] = []
        for turn in turns if turns[0].role == "system" else (_SYSTEM, *turns):
            ids += [*header(turn.role), *self._content(turn), end, newline]
        if variables.get("continue_final_message"):
            return ids[:-2]
        return ids + header("assistant") if variables.get("add_generation_prompt") else ids

    def template_reads(self, variable: str) -> bool:
        return False

    def fit_image(self, image: Image, options: MediaOptions) -> Visual:
        """The view is the grid of the queries' positions. What each token looks at is in `token_map`."""
        pixels = resize_image(image, (self._side, self._side))[None]
        view = View(1, QUERIES_A_SIDE, QUERIES_A_SIDE, (0, 0, *image.size))
        settings = {"resized_height": self._side, "resized_width": self._side}
        return Visual("image", pixels, (view,), image.size, settings, image)

    def fit_video(self, source: Any, options: MediaOptions, max_tokens: int, presized: bool) -> Visual:
        raise InputError("Qwen-VL-Chat takes no video: send some frames as pictures, or load a later Qwen.")

    def expand(self, visual: Visual) -> Expansion:
        """The makers write the picture's path into the slots, but the features overwrite all of them."""
        token_ids = self.tokenizer.encode(f"<img>{'<imgpad>' * visual.num_tokens}</img>")
        return Expansion(token_ids, np.arange(visual.num_tokens) + 1, any_filler=True)

    def _content(self, turn: Turn) -> list[int]:
        escaper, numbers, markup = SpecialTokenEscaper(self.tokenizer, self.answer_markup), count(1), ""
        for kind, run in groupby(turn.parts, key=lambda part: part.kind):
            if kind in ("image", "video"):
                markup += "".join(f"Picture {next(numbers)}: {_PICTURE}\n" for _ in run)
            else:
                text = "".join(part.text for part in run)
                markup += escaper.cover(text, turn.role) if kind == "text" else text
        return escaper.encode(markup)
