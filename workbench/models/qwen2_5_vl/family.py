"""Where Qwen2.5-VL differs from Qwen2-VL."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from workbench.errors import InputError
from workbench.grounding import Coordinates
from workbench.models.qwen2_5_vl.vision import Qwen25VLTower
from workbench.models.qwen2_vl.family import Qwen2VL
from workbench.models.tower import VisionTower
from workbench.prompt import Visual


class Qwen25VL(Qwen2VL):
    coordinates = Coordinates(steps=None)
    grounding_prompt = "Locate {}, output its bbox coordinates using JSON format."
    vision_defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen2VL.vision_defaults,
        "intermediate_size": 3420,
        "hidden_act": "silu",
        "window_size": 112,
        "fullatt_block_indexes": (7, 15, 23, 31),
        "tokens_per_second": 4,  # transformers' default; the releases all say 2
    }

    def tower_widths(self) -> tuple[int, int]:
        return self.vision["hidden_size"], self.vision["intermediate_size"]

    def build_tower(self) -> VisionTower:
        vision = self.vision
        if vision["hidden_act"] != "silu":
            raise InputError(f"The tower's hidden_act is {vision['hidden_act']!r}; only 'silu' is supported.")
        window, full_layers = vision["window_size"], vision["fullatt_block_indexes"]
        return Qwen25VLTower(self.tower_spec, self.tower_theta, window, full_layers)

    def step_times(self, visual: Visual) -> np.ndarray:
        steps = super().step_times(visual)
        if visual.fps is None:
            return steps
        # In float32, as the model's own code does it: float64 floors some whole numbers differently.
        stride = np.float32(self.vision["tokens_per_second"]) * np.float32(
            self.tower_spec.frames / visual.fps
        )
        return (steps.astype(np.float32) * stride).astype(np.int64)
