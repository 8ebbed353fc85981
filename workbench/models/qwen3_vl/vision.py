"""Qwen3-VL's vision tower: learned positions, and features from several depths (DeepStack)."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.layers.activation import Activation
from workbench.layers.embedding import Embedding
from workbench.layers.norm import LayerNorm
from workbench.layers.vision import VisionPass
from workbench.models.qwen2_vl.vision import Block, Merger, NativeTower
from workbench.models.tower import MLP, TowerSpec


class Qwen3VLTower(NativeTower):
    def __init__(
        self,
        spec: TowerSpec,
        out_width: int,
        activation: Activation,
        theta: float,
        positions: int,
        deepstack_layers: Sequence[int],
    ) -> None:
        super().__init__(spec, theta, patch_bias=True)
        self.deepstack_layers = list(deepstack_layers)
        self.pos_embed = Embedding(positions, spec.width)
        self.blocks = nn.ModuleList(Block(spec, MLP(spec, activation), LayerNorm) for _ in range(spec.depth))
        self.merger = Merger(spec, out_width, LayerNorm(spec.width))
        self.deepstack_merger_list = nn.ModuleList(
            Merger(spec, out_width, LayerNorm(spec.width * spec.merge**2)) for _ in deepstack_layers
        )

    def forward(self, pixels: Tensor, state: VisionPass) -> Tensor:
        x, cells = self.embed(pixels, state)
        steps = len(x) // len(cells)
        row, col = torch.from_numpy(cells).to(x.device).T
        learned = self._stretched_positions(*(cells[-1] + 1).tolist())[row, col]
        x = (x.unflatten(0, (steps, -1)) + learned.to(x.dtype)).flatten(0, 1)
        angles, segments = self.arrange(cells, steps, x.device)
        levels = []
        for layer, block in enumerate(self.blocks):
            x = block(x, angles, segments, layer, state)
            if layer in self.deepstack_layers:
                levels.append(self.deepstack_merger_list[self.deepstack_layers.index(layer)](x, state.ops))
        return torch.cat([self.merger(x, state.ops), *levels], dim=1)

    def _stretched_positions(self, rows: int, cols: int) -> Tensor:
        """The square table of learned positions as float32 [rows, cols, width]."""
        table = self.pos_embed.weight.float()
        square = table.unflatten(0, (math.isqrt(len(table)), -1)).permute(2, 0, 1)[None]
        return F.interpolate(square, (rows, cols), mode="bilinear", align_corners=True)[0].permute(1, 2, 0)
