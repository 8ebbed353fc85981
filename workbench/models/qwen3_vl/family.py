"""Where Qwen3-VL differs from Qwen2-VL."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from workbench import media
from workbench.models.family import Expansion
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.qwen2_vl.family import Qwen2VL
from workbench.models.qwen3_vl.vision import Qwen3VLTower
from workbench.models.tower import VisionTower
from workbench.prompt import Kind, Visual

_START, _PAD, _END = "<|vision_start|>", "<|video_pad|>", "<|vision_end|>"


class Qwen3VL(Qwen2VL):
    # Each frame pair gets its own start and end, so the template's pair is part of the placeholder.
    placeholders: ClassVar[Mapping[Kind, str]] = {"image": "<|image_pad|>", "video": _START + _PAD + _END}
    placeholder_marks: ClassVar[Mapping[Kind, str]] = {"video": _PAD}
    # The tower is made of Qwen2-VL's modules, which this release names differently.
    tensor_renames: ClassVar[Mapping[str, str]] = {
        **Qwen2VL.tensor_renames,
        r"mlp\.linear_fc": "mlp.fc",
        r"linear_fc1": "mlp.0",
        r"linear_fc2": "mlp.2",
        r"^(visual\..*)\.norm\.": r"\1.ln_q.",
    }
    default_sections = (24, 20, 20)
    grounding_prompt = (
        'Locate every object that matches the description "{}" in the image. '
        "Report bbox coordinates in JSON format."
    )
    vision_defaults: ClassVar[Mapping[str, Any]] = {
        "num_heads": 16,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "hidden_act": "gelu_pytorch_tanh",
        "num_position_embeddings": 2304,
    }

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self.spec = replace(
            self.spec,
            qkv_bias=False,
            qk_norm=True,
            deepstack=len(self.vision["deepstack_visual_indexes"]),
            rope=replace(self.spec.rope, interleaved=True),
        )

    def tower_widths(self) -> tuple[int, int]:
        return self.vision["hidden_size"], self.vision["intermediate_size"]

    def build_tower(self) -> VisionTower:
        positions, layers = self.vision["num_position_embeddings"], self.vision["deepstack_visual_indexes"]
        return Qwen3VLTower(self.tower_spec, self.tower_theta, positions, layers)

    def fit_video(self, source: Any, options: media.MediaOptions, max_tokens: int, presized: bool) -> Visual:
        # The checkpoint's minimum of 64 tokens is for pictures. A frame may be as small as one.
        budget = replace(self.budget, min_pixels=min(self.budget.min_pixels, self.budget.factor**2))
        extra = 0 if presized else len(self.tokenizer.encode(_stamp(9999.9) + _START + _END))
        fitted = media.fit_video(
            source, options, budget, max_tokens=max_tokens, presized=presized, extra_per_pair=extra
        )
        return self.visual_of("video", fitted)

    def expand(self, visual: Visual) -> Expansion:
        """A video is a row of pictures, each after its time in words."""
        if visual.timestamps is None:
            return super().expand(visual)
        [view], frames = visual.views, self.tower_spec.frames
        start, pad, end = self.tokenizer.encode(self.placeholders["video"])
        times = zip(visual.timestamps[::frames], visual.timestamps[frames - 1 :: frames])
        stamps = [_stamp((first + last) / 2) for first, last in times]
        grid = np.indices((1, view.rows, view.cols)).reshape(3, -1)
        token_ids: list[int] = []
        positions, free = [], 0
        for stamp in "", *stamps[1:]:
            before = [*self.tokenizer.encode_text(stamp), start]
            token_ids += [*before, *[pad] * grid.shape[1], end]
            corner = free + len(before)
            closer = corner + max(view.rows, view.cols)
            positions += [np.tile(np.arange(free, corner), (3, 1)), grid + corner, np.full((3, 1), closer)]
            free = closer + 1
        offsets = np.flatnonzero(np.array(token_ids) == pad)
        return Expansion(token_ids, offsets, np.concatenate(positions, axis=1), lead=stamps[0])


def _stamp(seconds: float) -> str:
    return f"<{seconds:.1f} seconds>"
