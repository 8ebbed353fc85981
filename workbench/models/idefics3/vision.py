"""Idefics3's vision tower (SigLIP) and its connector."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from workbench.layers.embedding import Embedding
from workbench.layers.linear import Linear
from workbench.layers.norm import LayerNorm
from workbench.layers.transfer import to_device
from workbench.layers.vision import VisionPass, segments_of
from workbench.models.tower import MLP, Block, TowerSpec, VisionTower, joined


class Idefics3Tower(VisionTower):
    def __init__(self, spec: TowerSpec, tile: int, eps: float) -> None:
        super().__init__(spec)
        self.side = tile // spec.patch
        self.patch_embedding = Linear((3, spec.patch, spec.patch), spec.width, bias=True)
        self.position_embedding = Embedding(self.side**2, spec.width)
        norm, parts = partial(LayerNorm, eps=eps), dict.fromkeys(("q_proj", "k_proj", "v_proj"), spec.width)
        self.layers = nn.ModuleList(Block(spec, MLP(spec), norm, parts) for _ in range(spec.depth))
        self.post_layernorm = norm(spec.width)
        self.proj = Linear(spec.width * spec.merge**2, spec.out_width, bias=False)

    def forward(self, clips: Sequence[Tensor], state: VisionPass) -> Tensor:
        pixels = joined(clips)
        spec, side, tiles = self.spec, self.side, len(pixels)
        x = self.patch_embedding(self.patchify(pixels, state.dtype), state.ops)
        x = x + self.position_embedding(to_device(self._position_ids().repeat(tiles), x.device)).to(x.dtype)
        segments = segments_of([side**2] * tiles, x.device)
        for layer, block in enumerate(self.layers):
            x = block(x, None, segments, layer, state)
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
