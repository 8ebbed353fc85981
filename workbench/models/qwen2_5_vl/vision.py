"""Qwen2.5-VL's vision tower: most blocks attend within small windows."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from workbench.layers.linear import Linear
from workbench.layers.norm import RMSNorm
from workbench.layers.vision import VisionPass
from workbench.models.qwen2_vl.vision import Block, Merger, NativeTower
from workbench.models.tower import TowerSpec
from workbench_kernels import Ops, Segments

_norm = partial(RMSNorm, eps=1e-6)


class GatedMLP(nn.Module):
    def __init__(self, spec: TowerSpec) -> None:
        super().__init__()
        parts = {"gate_proj": spec.mlp_width, "up_proj": spec.mlp_width}
        self.gate_up_proj = Linear(spec.width, parts, bias=True)
        self.down_proj = Linear(spec.mlp_width, spec.width, bias=True)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return self.down_proj(ops.silu_and_mul(self.gate_up_proj(x, ops)), ops)


class Qwen25VLTower(NativeTower):
    def __init__(
        self, spec: TowerSpec, out_width: int, theta: float, window: int, full_layers: Collection[int]
    ) -> None:
        """`window` is in pixels a side. The blocks in `full_layers` see the whole frame."""
        super().__init__(spec, theta)
        self.window = window // (spec.patch * spec.merge) * spec.merge  # in patches, and whole tokens
        self.full_layers = frozenset(full_layers)
        self.blocks = nn.ModuleList(Block(spec, GatedMLP(spec), _norm) for _ in range(spec.depth))
        self.merger = Merger(spec, out_width, _norm(spec.width))

    def forward(self, pixels: Tensor, state: VisionPass) -> Tensor:
        x, cells = self.embed(pixels, state)
        steps, per_token = len(x) // len(cells), self.spec.merge**2
        order, sizes = self._by_window(cells)
        angles, frames = self.arrange(cells[order], steps, x.device)
        windows = Segments.of(sizes * steps, x.device)
        rows = (np.arange(steps)[:, None] * len(cells) + order).ravel()
        x, state = x[torch.from_numpy(rows).to(x.device)], replace(state, patches=state.patches[rows])
        for layer, block in enumerate(self.blocks):
            x = block(x, angles, frames if layer in self.full_layers else windows, layer, state)
        return self.merger(x, state.ops)[torch.from_numpy(rows[::per_token].argsort()).to(x.device)]

    def _by_window(self, cells: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """An order of a frame's patches that keeps each window together, and those windows' sizes.

        Windows at the edges are smaller. Equal sizes are put side by side, so that they run as one batch.
        """
        row, col = (cells // self.window).T
        window = row * (col.max() + 1) + col
        sizes = np.bincount(window)
        return np.lexsort((window, sizes[window])), sorted(sizes.tolist())
