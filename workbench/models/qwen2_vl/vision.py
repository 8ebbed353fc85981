"""Qwen2-VL's vision tower, and the parts of it that later generations share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.layers.activation import Activation
from workbench.layers.linear import Linear
from workbench.layers.norm import LayerNorm, RMSNorm
from workbench.layers.rotary import patch_angles
from workbench.layers.transfer import upload
from workbench.layers.vision import VisionPass, attend_within, normalise, segments_of
from workbench.models.tower import MLP, TowerSpec, VisionTower, joined
from workbench_kernels import Ops, Segments

Angles = tuple[Tensor, Tensor]


class PackedAttention(nn.Module):
    def __init__(self, spec: TowerSpec) -> None:
        super().__init__()
        self.heads = spec.heads
        self.qkv = Linear(spec.width, 3 * spec.width, bias=True)
        self.proj = Linear(spec.width, spec.width, bias=True)

    def forward(
        self, x: Tensor, angles: Angles | None, segments: Segments, layer: int, state: VisionPass
    ) -> Tensor:
        qkv = self.qkv(x, state.ops).unflatten(1, (3, self.heads, -1))
        return self.proj(attend_within(qkv, angles, segments, layer, state), state.ops)


class Block(nn.Module):
    def __init__(self, spec: TowerSpec, mlp: nn.Module, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        self.norm1 = norm(spec.width)
        self.attn = PackedAttention(spec)
        self.norm2 = norm(spec.width)
        self.mlp = mlp

    def forward(
        self, x: Tensor, angles: Angles | None, segments: Segments, layer: int, state: VisionPass
    ) -> Tensor:
        x = x + self.attn(self.norm1(x, state.ops), angles, segments, layer, state)
        return state.tap("vision.block", layer, x + self.mlp(self.norm2(x, state.ops), state.ops))


class Merger(nn.Module):
    """Joins each square of neighbouring patches into one token. `norm` spans a patch or a whole square."""

    def __init__(self, spec: TowerSpec, out_width: int, norm: LayerNorm | RMSNorm) -> None:
        super().__init__()
        self.joined = spec.width * spec.merge**2
        self.ln_q = norm
        self.mlp = nn.ModuleDict(
            {"0": Linear(self.joined, self.joined, bias=True), "2": Linear(self.joined, out_width, bias=True)}
        )

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        squares = self.ln_q(x.view(-1, len(self.ln_q.weight)), ops).view(-1, self.joined)
        return self.mlp["2"](F.gelu(self.mlp["0"](squares, ops)), ops)


class NativeTower(VisionTower):
    """Takes a picture at its own size, with rotary angles from each patch's row and column."""

    def __init__(self, spec: TowerSpec, theta: float, patch_bias: bool = False) -> None:
        super().__init__(spec)
        self.theta = theta
        kernel = (3, spec.frames, spec.patch, spec.patch)
        self.patch_embed = nn.ModuleDict({"proj": Linear(kernel, spec.width, bias=patch_bias)})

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

    def embed(self, clips: Sequence[Tensor], state: VisionPass) -> tuple[Tensor, list[np.ndarray]]:
        """[patches, width], and for each time step of each clip the cells of its patches."""
        spec, steps = self.spec, []
        for frames, height, width, _ in (clip.shape for clip in clips):
            steps += [self.patch_cells(height // spec.patch, width // spec.patch)] * -(-frames // spec.frames)
        patches = joined([self.patchify(clip, state.dtype) for clip in clips])
        return self.patch_embed["proj"](patches, state.ops), steps

    def arrange(self, steps: Sequence[np.ndarray], device: torch.device) -> tuple[Angles, Segments]:
        """The angles of those cells, and one segment a step."""
        cells = upload(np.concatenate(steps), np.int64, device)
        angles = patch_angles(cells, self.spec.width // self.spec.heads, self.theta)
        return angles, segments_of([len(step) for step in steps], device)


class Qwen2VLTower(NativeTower):
    def __init__(self, spec: TowerSpec, out_width: int, activation: Activation, theta: float) -> None:
        super().__init__(spec, theta)
        self.blocks = nn.ModuleList(Block(spec, MLP(spec, activation), LayerNorm) for _ in range(spec.depth))
        self.merger = Merger(spec, out_width, LayerNorm(spec.width))

    def forward(self, clips: Sequence[Tensor], state: VisionPass) -> Tensor:
        x, steps = self.embed(clips, state)
        angles, segments = self.arrange(steps, x.device)
        for layer, block in enumerate(self.blocks):
            x = block(x, angles, segments, layer, state)
        return self.merger(x, state.ops)
