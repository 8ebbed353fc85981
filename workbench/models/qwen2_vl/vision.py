"""Qwen2-VL's vision tower."""

from __future__ import annotations

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.layers.activation import Activation
from workbench.layers.linear import Linear
from workbench.layers.norm import LayerNorm
from workbench.layers.rotary import patch_angles
from workbench.layers.vision import VisionPass, attend_within, normalise
from workbench.models.tower import MLP, TowerSpec, VisionTower
from workbench_kernels import Ops, Segments


class PackedAttention(nn.Module):
    def __init__(self, spec: TowerSpec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.qkv = Linear(spec.width, 3 * spec.width, bias=True)
        self.proj = Linear(spec.width, spec.width, bias=True)

    def forward(
        self, x: Tensor, angles: tuple[Tensor, Tensor], segments: Segments, layer: int, state: VisionPass
    ) -> Tensor:
        qkv = self.qkv(x, state.ops).unflatten(1, (3, self.heads, -1))
        return self.proj(attend_within(qkv, angles, segments, layer, state), state.ops)


class Block(nn.Module):
    def __init__(self, spec: TowerSpec, activation: Activation) -> None:
        super().__init__()
        self.norm1 = LayerNorm(spec.width)
        self.attn = PackedAttention(spec)
        self.norm2 = LayerNorm(spec.width)
        self.mlp = MLP(spec, activation)

    def forward(
        self, x: Tensor, angles: tuple[Tensor, Tensor], segments: Segments, layer: int, state: VisionPass
    ) -> Tensor:
        x = x + self.attn(self.norm1(x, state.ops), angles, segments, layer, state)
        return state.tap("vision.block", layer, x + self.mlp(self.norm2(x, state.ops), state.ops))


class Merger(nn.Module):
    """Joins each square of neighbouring patches into one token."""

    def __init__(self, spec: TowerSpec, out_width: int) -> None:
        super().__init__()
        self.joined = spec.width * spec.merge**2
        self.ln_q = LayerNorm(spec.width)
        self.mlp = nn.ModuleDict(
            {"0": Linear(self.joined, self.joined, bias=True), "2": Linear(self.joined, out_width, bias=True)}
        )

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        joined = self.ln_q(x, ops).view(-1, self.joined)
        return self.mlp["2"](F.gelu(self.mlp["0"](joined, ops)), ops)


class Qwen2VLTower(VisionTower):
    def __init__(self, spec: TowerSpec, out_width: int, activation: Activation, theta: float) -> None:
        super().__init__(spec)
        self.theta = theta
        kernel = (3, spec.frames, spec.patch, spec.patch)
        self.patch_embed = nn.ModuleDict({"proj": Linear(kernel, spec.width, bias=False)})
        self.blocks = nn.ModuleList(Block(spec, activation) for _ in range(spec.depth))
        self.merger = Merger(spec, out_width)

    def patch_cells(self, rows: int, cols: int) -> np.ndarray:
        """The patches of one token are adjacent."""
        merge = self.spec.merge
        cells = super().patch_cells(rows, cols).reshape(rows // merge, merge, cols // merge, merge, 2)
        return cells.swapaxes(1, 2).reshape(-1, 2)

    def patchify(self, pixels: Tensor, dtype: torch.dtype) -> Tensor:
        """Normalised [patches, channel * time * y * x]. A still picture fills every time slot."""
        spec, (_, height, width, _) = self.spec, pixels.shape
        side = spec.patch * spec.merge
        x = normalise(pixels, spec.mean, spec.std, dtype)
        x = x.expand(spec.frames, -1, -1, -1) if len(x) == 1 else x
        x = x.view(
            -1, spec.frames, height // side, spec.merge, spec.patch, width // side, spec.merge, spec.patch, 3
        )
        return x.permute(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(-1, 3 * spec.frames * spec.patch**2)

    def forward(self, pixels: Tensor, state: VisionPass) -> Tensor:
        spec = self.spec
        x = self.patch_embed["proj"](self.patchify(pixels, state.dtype), state.ops)
        cells = self.patch_cells(pixels.shape[1] // spec.patch, pixels.shape[2] // spec.patch)
        steps = len(x) // len(cells)
        repeated = torch.from_numpy(np.tile(cells, (steps, 1))).to(x.device)
        angles = patch_angles(repeated, spec.width // spec.heads, self.theta)
        segments = Segments.of([len(cells)] * steps, x.device)
        for layer, block in enumerate(self.blocks):
            x = block(x, angles, segments, layer, state)
        return self.merger(x, state.ops)
