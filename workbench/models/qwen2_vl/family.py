"""Qwen2-VL's configs, media sizes, positions and boxes."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, ClassVar

import numpy as np
from PIL.Image import Image, Resampling

from workbench import media
from workbench.errors import InputError
from workbench.grounding import Coordinates
from workbench.media import Budget
from workbench.models.family import Expansion, Family
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.qwen2_vl.vision import Qwen2VLTower
from workbench.models.spec import DecoderSpec
from workbench.models.tower import TowerSpec, VisionTower
from workbench.prompt import Kind, Visual


class Qwen2VL(Family):
    budget: Budget
    placeholders: ClassVar[Mapping[Kind, str]] = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
    raw_placeholders: ClassVar[Mapping[Kind, str]] = {
        kind: f"<|vision_start|>{pad}<|vision_end|>" for kind, pad in placeholders.items()
    }
    answer_markup = frozenset(
        f"<|{name}_{edge}|>" for name in ("object_ref", "box", "quad") for edge in ("start", "end")
    )
    media_settings: ClassVar[Mapping[Kind, frozenset[str]]] = {
        "image": frozenset(
            {"min_pixels", "max_pixels", "resized_height", "resized_width", "detail", "colour_profile"}
        ),
        "video": frozenset(field.name for field in fields(media.MediaOptions)) - {"do_image_splitting"},
    }
    coordinates: ClassVar[Coordinates | None] = Coordinates(steps=1000)
    grounding_prompt: ClassVar[str | None] = (
        "Please provide the bounding box coordinate of the region this sentence describes: {}"
    )
    tensor_renames: ClassVar[Mapping[str, str]] = {
        r"model\.visual\.": "visual.",
        r"model\.language_model\.": "model.",
    }
    # Where the config has no mrope_section. Without any, rows and columns would have no positions.
    default_sections: ClassVar[tuple[int, ...]] = (16, 24, 24)
    # Quantised releases leave these out.
    vision_defaults: ClassVar[Mapping[str, Any]] = {
        "depth": 32,
        "embed_dim": 1280,
        "mlp_ratio": 4,
        "num_heads": 16,
        "patch_size": 14,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "hidden_act": "quick_gelu",
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        checkpoint.check_image_steps(Resampling.BICUBIC.value)
        spec = self.read_spec()
        sections = spec.rope.sections or self.default_sections
        if len(sections) != 3 or sum(sections) != spec.rotary_dim // 2:
            raise InputError(
                f"mrope_section is {list(sections)}, but a head has {spec.rotary_dim // 2} rotary "
                "frequencies: give three counts with that sum in config.json."
            )
        self.spec = replace(spec, rope=replace(spec.rope, sections=sections))
        self.vision = vision = {**self.vision_defaults, **checkpoint.config["vision_config"]}
        self.tower_theta: float = (vision.get("rope_parameters") or {}).get("rope_theta", 1e4)
        width, mlp_width = self.tower_widths()
        self.tower_spec = TowerSpec(
            depth=vision["depth"],
            width=width,
            mlp_width=mlp_width,
            out_width=spec.width,
            activation=vision["hidden_act"],
            heads=vision["num_heads"],
            patch=vision["patch_size"],
            merge=vision["spatial_merge_size"],
            frames=vision["temporal_patch_size"],
            mean=tuple(checkpoint.image_config["image_mean"]),
            std=tuple(checkpoint.image_config["image_std"]),
        )
        self.budget = read_budget(checkpoint.image_config, self.tower_spec.patch * self.tower_spec.merge)

    def read_spec(self) -> DecoderSpec:
        return DecoderSpec.from_config(self.checkpoint.text_config, qkv_bias=True)

    def tower_widths(self) -> tuple[int, int]:
        """Of a block and of its MLP. In this generation, `hidden_size` is the output's."""
        return self.vision["embed_dim"], int(self.vision["embed_dim"] * self.vision["mlp_ratio"])

    def build_tower(self) -> VisionTower:
        return Qwen2VLTower(self.tower_spec, self.tower_theta)

    def fit_image(self, image: Image, options: media.MediaOptions) -> Visual:
        return self.visual_of("image", media.fit_image(image, options, self.budget), image)

    def fit_video(self, source: Any, options: media.MediaOptions, max_tokens: int, presized: bool) -> Visual:
        fitted = media.fit_video(source, options, self.budget, max_tokens=max_tokens, presized=presized)
        return self.visual_of("video", fitted)

    def expand(self, visual: Visual) -> Expansion:
        [view] = visual.views
        pad = self.tokenizer.special_ids[self.placeholders[visual.kind]]
        positions = np.indices((view.frames, view.rows, view.cols)).reshape(3, -1)
        positions[0] = self.step_times(visual)[positions[0]]
        return Expansion([pad] * view.num_tokens, np.arange(view.num_tokens), positions)

    def step_times(self, visual: Visual) -> np.ndarray:
        """int64 [time steps]: each one's position on the time axis."""
        return np.arange(visual.views[0].frames)


def read_budget(config: Mapping[str, Any], factor: int) -> media.Budget:
    """The pixel limits have three spellings. The "edges" are areas too."""
    size = config.get("size") or {}
    return media.Budget(
        factor,
        config.get("min_pixels") or size.get("min_pixels") or size["shortest_edge"],
        config.get("max_pixels") or size.get("max_pixels") or size["longest_edge"],
    )
