"""Idefics3's configs, tiling and prompt layout."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image, Resampling

from workbench import media
from workbench.media.sources.files import MediaFile
from workbench.models.family import Expansion, Family
from workbench.models.idefics3 import tiles
from workbench.models.idefics3.vision import Idefics3Tower
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.spec import DecoderSpec
from workbench.models.template import Part, Turn
from workbench.models.tower import TowerSpec, VisionTower
from workbench.prompt import Kind, View, Visual

FENCE, OVERVIEW, PAD = "<fake_token_around_image>", "<global-img>", "<image>"
# The model has no video input, so each frame costs as much as a picture.
_DEFAULT_MAX_FRAMES = 16
# A saved config leaves out what equals the default of transformers' class.
_TEXT_DEFAULTS = {"num_attention_heads": 32}
_VISION_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "hidden_act": "gelu_pytorch_tanh",
    "layer_norm_eps": 1e-6,
}


class Idefics3(Family):
    placeholders: ClassVar[Mapping[Kind, str]] = {"image": PAD, "video": PAD}
    raw_placeholders = placeholders
    media_settings: ClassVar[Mapping[Kind, frozenset[str]]] = {
        "image": frozenset({"min_pixels", "max_pixels", "do_image_splitting", "detail", "colour_profile"}),
        "video": frozenset(
            {
                "fps",
                "nframes",
                "min_frames",
                "max_frames",
                "video_start",
                "video_end",
                "backend",
                "colour_profile",
            }
        ),
    }
    tensor_renames: ClassVar[Mapping[str, str]] = {
        r"^model\.(vision_model\.(embeddings\.|encoder\.)?|connector\.modality_projection\.)": "visual.",
        r"\.layer_norm([12])\.": r".norm\1.",
        r"^(visual\..*)\.self_attn\.": r"\1.attn.",
        r"\.out_proj\.": ".proj.",
        r"model\.text_model\.": "model.",
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, processor = checkpoint.config, checkpoint.image_config
        checkpoint.check_image_steps(Resampling.LANCZOS.value)
        self.spec = DecoderSpec.from_config(_TEXT_DEFAULTS | checkpoint.text_config)
        vision = _VISION_DEFAULTS | config["vision_config"]
        self.tower_spec = TowerSpec(
            depth=vision["num_hidden_layers"],
            width=vision["hidden_size"],
            mlp_width=vision["intermediate_size"],
            out_width=self.spec.width,
            activation=vision["hidden_act"],
            heads=vision["num_attention_heads"],
            patch=vision["patch_size"],
            merge=config["scale_factor"],
            frames=1,
            mean=tuple(processor["image_mean"]),
            std=tuple(processor["image_std"]),
        )
        self._tile, self._eps = vision["image_size"], vision["layer_norm_eps"]
        self._cells = self._tile // (self.tower_spec.patch * self.tower_spec.merge)
        self._edge = processor["size"]["longest_edge"]
        self._splits = processor.get("do_image_splitting", True)

    def build_tower(self) -> VisionTower:
        return Idefics3Tower(self.tower_spec, self._tile, self._eps)

    def encode_chat(self, turns: Sequence[Turn], **variables: Any) -> list[int]:
        def as_picture(part: Part) -> Part:
            return Part("image") if part.kind == "video" else part

        return super().encode_chat(
            [Turn(t.role, tuple(map(as_picture, t.parts))) for t in turns], **variables
        )

    def fit_image(self, image: Image, options: media.MediaOptions) -> Visual:
        splits = self._splits if options.do_image_splitting is None else options.do_image_splitting
        splits = splits and options.detail != "low"
        edge = tiles.choose_edge(image.size, self._tile, self._edge, options) if splits else self._tile
        width, height = image.size
        rects: list[tuple[float, float, float, float]] = []
        if edge > self._tile:
            pixels, rows, cols = tiles.tiled_picture(image, edge, self._tile)
            xs, ys = np.linspace(0, width, cols + 1).tolist(), np.linspace(0, height, rows + 1).tolist()
            rects = [(xs[c], ys[r], xs[c + 1], ys[r + 1]) for r in range(rows) for c in range(cols)]
        else:
            pixels = tiles.whole_picture(image, self._edge, self._tile)
        views = tuple(View(1, self._cells, self._cells, rect) for rect in [*rects, (0, 0, width, height)])
        settings = {"do_image_splitting": bool(rects), "tiles": len(views), "resampler": tiles.resampler()}
        return Visual("image", pixels, views, image.size, settings, image)

    def fit_video(self, source: Any, options: media.MediaOptions, max_tokens: int, presized: bool) -> Visual:
        tile = self._tile
        options = replace(options, resized_height=tile, resized_width=tile)
        count_is_free = not options.given().keys() & {"fps", "nframes", "min_frames", "max_frames"}
        if count_is_free and isinstance(source, MediaFile):
            most = min(max_tokens // (self._cells**2 + 3), _DEFAULT_MAX_FRAMES)
            options = replace(options, max_frames=max(most, 2))
        budget = media.Budget(tile // self._cells, tile**2, tile**2)
        fitted = media.fit_video(source, options, budget, max_tokens=max_tokens, presized=presized)
        return self.visual_of("video", fitted)

    def expand(self, visual: Visual) -> Expansion:
        *tile_views, overview = visual.views
        pads = PAD * self._cells**2
        markup = ""
        if tile_views:
            rows, cols = visual.tiling
            for row in range(rows):
                markup += "".join(f"{FENCE}<row_{row + 1}_col_{col + 1}>{pads}" for col in range(cols)) + "\n"
            markup += "\n"
        token_ids = self.tokenizer.encode(markup + f"{FENCE}{OVERVIEW}{pads}{FENCE}" * overview.frames)
        return Expansion(token_ids, np.flatnonzero(np.array(token_ids) == self.tokenizer.special_ids[PAD]))
