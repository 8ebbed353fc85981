"""What the engine asks of a vision tower."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from workbench.layers.activation import Activation
from workbench.layers.linear import Linear
from workbench.layers.tapping import Tapper
from workbench.layers.vision import VisionPass
from workbench.prompt import Visual
from workbench_kernels import Ops

# Frames and tiles do not attend to one another, so a long video goes through in passes of about this size.
_PATCHES_PER_PASS = 4096


@dataclass(frozen=True)
class TowerSpec:
    depth: int
    width: int
    mlp_width: int
    heads: int
    patch: int  # pixels a side
    merge: int  # patches a side of one token
    frames: int  # per time step
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def patches_per_step(self, visual: Visual) -> int:
        return (visual.pixels.shape[1] // self.patch) * (visual.pixels.shape[2] // self.patch)

    def frames_per_pass(self, visual: Visual) -> int:
        return max(1, _PATCHES_PER_PASS // self.patches_per_step(visual)) * self.frames

    def peak_values(self, visual: Visual) -> int:
        """Roughly how many activations a pass holds at once, which is inside an MLP."""
        steps = -(-min(len(visual.pixels), self.frames_per_pass(visual)) // self.frames)
        return steps * self.patches_per_step(visual) * (3 * self.width + 2 * self.mlp_width)


class MLP(nn.Module):
    def __init__(self, spec: TowerSpec, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.fc1 = Linear(spec.width, spec.mlp_width, bias=True)
        self.fc2 = Linear(spec.mlp_width, spec.width, bias=True)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return self.fc2(self.activation(self.fc1(x, ops), ops), ops)


class VisionTower(nn.Module):
    # True where a token is not a square of patches, so that maps have to go through `token_map`.
    has_token_map = False

    def __init__(self, spec: TowerSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, pixels: Tensor, state: VisionPass) -> Tensor:
        """uint8 [frames or tiles, height, width, 3] to [tokens, (1 + deepstack levels) * decoder width]."""
        raise NotImplementedError

    def patch_cells(self, rows: int, cols: int) -> np.ndarray:
        """int64 [rows * cols, 2]: the row and column of each patch of a frame, in this tower's order."""
        return np.indices((rows, cols)).reshape(2, -1).T

    def token_map(self, visual: Visual, ops: Ops, dtype: torch.dtype) -> Tensor | None:
        """float32 [tokens, rows, cols]: how much each token draws on each patch. A token's sum is 1."""
        return None

    def encode(
        self, visual: Visual, ops: Ops, dtype: torch.dtype, tapper: Tapper | None = None, media: int = 0
    ) -> Tensor:
        spec, device = self.spec, next(self.parameters()).device
        per_step, at_once = spec.patches_per_step(visual), spec.frames_per_pass(visual)
        parts = []
        for start in range(0, len(visual.pixels), at_once):
            pixels = torch.tensor(visual.pixels[start : start + at_once]).to(device)
            steps = -(-len(pixels) // spec.frames)
            patches = np.arange(steps * per_step) + start // spec.frames * per_step
            parts.append(self(pixels, VisionPass(ops, dtype, patches, tapper, media)))
        features = torch.cat(parts)
        if tapper is None:
            return features
        return tapper.apply("vision.out", 0, features, np.arange(len(features)), media)
