"""Idefics3's vision tower (SigLIP) and its connector."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from workbench.layers.activation import Activation
from workbench.layers.embedding import Embedding
from workbench.layers.linear import Linear
from workbench.layers.norm import LayerNorm
from workbench.layers.transfer import to_device
from workbench.layers.vision import VisionPass, attend_within, normalise, segments_of
from workbench.models.tower import MLP, TowerSpec, VisionTower, joined
from workbench_kernels import Segments


class Block(nn.Module):
    def __init__(self, spec: TowerSpec, activation: Activation, eps: float) -> None:
        super().__init__()
        self.heads = spec.heads
        self.layer_norm1 = LayerNorm(spec.width, eps)
        qkv = Linear(spec.width, dict.fromkeys(("q_proj", "k_proj", "v_proj"), spec.width), bias=True)
        self.self_attn = nn.ModuleDict(
            {"qkv_proj": qkv, "out_proj": Linear(spec.width, spec.width, bias=True)}
        )
        self.layer_norm2 = LayerNorm(spec.width, eps)
        self.mlp = MLP(spec, activation)

    def forward(self, x: Tensor, segments: Segments, layer: int, state: VisionPass) -> Tensor:
        ops = state.ops
        qkv = self.self_attn["qkv_proj"](self.layer_norm1(x, ops), ops).unflatten(1, (3, self.heads, -1))
        x = x + self.self_attn["out_proj"](attend_within(qkv, None, segments, layer, state), ops)
        return state.tap("vision.block", layer, x + self.mlp(self.layer_norm2(x, ops), ops))


class Idefics3Tower(VisionTower):
    def __init__(
        self, spec: TowerSpec, tile: int, out_width: int, activation: Activation, eps: float
    ) -> None:
        super().__init__(spec)
        self.side = tile // spec.patch
        self.patch_embedding = Linear((3, spec.patch, spec.patch), spec.width, bias=True)
        self.position_embedding = Embedding(self.side**2, spec.width)
        self.layers = nn.ModuleList(Block(spec, activation, eps) for _ in range(spec.depth))
        self.post_layernorm = LayerNorm(spec.width, eps)
        self.proj = Linear(spec.width * spec.merge**2, out_width, bias=False)

    def forward(self, clips: Sequence[Tensor], state: VisionPass) -> Tensor:
        pixels = joined(clips)
        spec, side, tiles = self.spec, self.side, len(pixels)
        x = normalise(pixels, spec.mean, spec.std, state.dtype).view(
            tiles, side, spec.patch, side, spec.patch, 3
        )
        x = self.patch_embedding(x.permute(0, 1, 3, 5, 2, 4).reshape(tiles * side**2, -1), state.ops)
        x = x + self.position_embedding(to_device(self._position_ids().repeat(tiles), x.device)).to(x.dtype)
        segments = segments_of([side**2] * tiles, x.device)
        for layer, block in enumerate(self.layers):
            x = block(x, segments, layer, state)
        # The pixel shuffle: each square of patches becomes one token.
        cells = side // spec.merge
        x = self.post_layernorm(x, state.ops).view(tiles, cells, spec.merge, cells, spec.merge, -1)
        return self.proj(x.transpose(2, 3).reshape(tiles * cells**2, -1), state.ops)

    def _position_ids(self) -> Tensor:
        """The model buckets float32 fractions, which is the identity only where `side` is a power of two."""
        edges = torch.arange(1 / self.side, 1.0, 1 / self.side)
        fractions = torch.arange(self.side, dtype=torch.float32) * (1.0 / torch.tensor(self.side))
        buckets = torch.bucketize(fractions, edges, right=True)
        return (buckets[:, None] * self.side + buckets).flatten()
