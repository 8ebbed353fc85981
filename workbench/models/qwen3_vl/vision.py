"""Qwen3-VL's vision tower: learned positions, and features from several depths (DeepStack)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.layers.embedding import Embedding
from workbench.layers.norm import LayerNorm
from workbench.layers.transfer import upload
from workbench.layers.vision import VisionPass
from workbench.models.qwen2_vl.vision import Merger, Qwen2VLTower
from workbench.models.tower import TowerSpec, joined


class Qwen3VLTower(Qwen2VLTower):
    patch_bias = True

    def __init__(
        self, spec: TowerSpec, theta: float, positions: int, deepstack_layers: Sequence[int]
    ) -> None:
        super().__init__(spec, theta)
        self.deepstack_layers = list(deepstack_layers)
        self.pos_embed = Embedding(positions, spec.width)
        self.deepstack_merger_list = nn.ModuleList(
            Merger(spec, LayerNorm(spec.width * spec.merge**2)) for _ in deepstack_layers
        )

    def forward(self, clips: Sequence[Tensor], state: VisionPass) -> Tensor:
        x, steps = self.embed(clips, state)
        grids = [tuple((cells[-1] + 1).tolist()) for cells in steps]
        learned = {grid: self._learned_positions(*grid).to(x.dtype) for grid in set(grids)}
        x = x + joined([learned[grid] for grid in grids])
        angles, segments = self.angles_and_segments(steps, x.device)
        levels = []
        for layer, block in enumerate(self.blocks):
            x = block(x, angles, segments, layer, state)
            if layer in self.deepstack_layers:
                levels.append(self.deepstack_merger_list[self.deepstack_layers.index(layer)](x, state.ops))
        return torch.cat([self.merger(x, state.ops), *levels], dim=1)

    def _learned_positions(self, rows: int, cols: int) -> Tensor:
        """The square table stretched over a frame, as float32 [patches, width] in this tower's order."""
        table = self.pos_embed.weight.float()
        square = table.unflatten(0, (math.isqrt(len(table)), -1)).permute(2, 0, 1)[None]
        stretched = F.interpolate(square, (rows, cols), mode="bilinear", align_corners=True)[0]
        row, col = upload(self.patch_cells(rows, cols).T, np.int64, table.device)
        return stretched.permute(1, 2, 0)[row, col]
