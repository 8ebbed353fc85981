"""Qwen2.5-VL's vision tower: most blocks attend within small windows."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from workbench.layers.linear import Linear
from workbench.layers.norm import RMSNorm
from workbench.layers.transfer import upload
from workbench.layers.vision import VisionPass, in_float32, segments_of
from workbench.layers.weights.shard_range import ShardRange
from workbench.models.qwen2_vl.vision import Qwen2VLTower
from workbench.models.tower import TowerSpec
from workbench_kernels import Ops


class GatedMLP(nn.Module):
    def __init__(self, spec: TowerSpec) -> None:
        super().__init__()
        neurons = ShardRange.aligned(spec.mlp_width)  # 3,420 in the releases
        self.gate_up_proj = Linear(spec.width, {"gate_proj": neurons, "up_proj": neurons}, bias=True)
        self.down_proj = Linear(neurons, spec.width, bias=True)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return self.down_proj(ops.silu_and_mul(self.gate_up_proj(x, ops)), ops)


class Qwen25VLTower(Qwen2VLTower):
    def __init__(self, spec: TowerSpec, theta: float, window: int, full_layers: Collection[int]) -> None:
        """`window` is in pixels a side. The blocks in `full_layers` see the whole frame."""
        super().__init__(spec, theta, GatedMLP, partial(RMSNorm, eps=1e-6))
        self.window = window // (spec.patch * spec.merge) * spec.merge  # in patches, and whole tokens
        self.full_layers = frozenset(full_layers)

    def forward(self, clips: Sequence[Tensor], state: VisionPass) -> Tensor:
        x, steps = self.embed(clips, state)
        orders, sizes = zip(*map(self._by_window, steps))
        reordered = [cells[order] for cells, order in zip(steps, orders)]
        angles, frames = self.angles_and_segments(reordered, x.device)
        windows = segments_of([size for step in sizes for size in step], x.device)
        starts = np.cumsum([0, *frames.lengths])
        rows = np.concatenate([start + order for start, order in zip(starts, orders)])
        x, state = x[upload(rows, np.int64, x.device)], replace(state, patches=state.patches[rows])
        dtype = state.dtype
        for layer, block in enumerate(self.blocks):
            # The last block's output can pass float16's 65,504, until the merger's norm brings it back.
            if dtype == torch.float16 and layer == len(self.blocks) - 1:
                x, state = x.float(), in_float32(state, x.device)
            x = block(x, angles, frames if layer in self.full_layers else windows, layer, state)
        tokens = self.merger(x, state.ops).to(dtype)
        return tokens[upload(rows[:: self.spec.merge**2].argsort(), np.int64, x.device)]

    def _by_window(self, cells: np.ndarray) -> tuple[np.ndarray, list[int]]:
        """An order of a frame's patches that keeps each window together, and those windows' sizes.

        Windows at the edges are smaller. Equal sizes are put side by side, so that they run as one batch.
        """
        row, col = (cells // self.window).T
        window = row * (col.max() + 1) + col
        sizes = np.bincount(window)
        return np.lexsort((window, sizes[window])), sorted(sizes.tolist())
