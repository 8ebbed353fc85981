"""Qwen-VL-Chat's vision tower: a ViT, and a resampler whose learned queries each become one token."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.layers.attention import head_products
from workbench.layers.linear import Linear
from workbench.layers.norm import LayerNorm
from workbench.layers.transfer import upload
from workbench.layers.vision import VisionPass, segments_of
from workbench.layers.weights.parameter import unloaded
from workbench.models.tower import MLP, Block, TowerSpec, VisionTower, joined
from workbench.prompt import Visual
from workbench_kernels import Ops

# No config key states these.
QUERIES_A_SIDE = 16
_RESAMPLER_HEAD_DIM = 128


class Resampler(nn.Module):
    def __init__(self, in_width: int, width: int) -> None:
        super().__init__()
        self.query = unloaded(QUERIES_A_SIDE**2, width)
        self.pos_embed = unloaded(QUERIES_A_SIDE**2, width)
        self.kv_proj = Linear(in_width, width, bias=False)
        self.ln_q = LayerNorm(width)
        self.ln_kv = LayerNorm(width)
        names = "q_proj", "k_proj", "v_proj", "out_proj"
        self.attn = nn.ModuleDict({name: Linear(width, width, bias=True) for name in names})

    def attend(self, patches: Tensor, ops: Ops) -> tuple[Tensor, Tensor]:
        """float32 probabilities [heads, queries, patches] and values [heads, patches, head_dim]."""
        memory = self.ln_kv(self.kv_proj(patches, ops), ops)
        inputs = {
            "q_proj": self.ln_q(self.query.to(memory.dtype), ops) + self.pos_embed.to(memory.dtype),
            "k_proj": memory + _stretched(self.pos_embed, memory),
            "v_proj": memory,
        }
        heads = memory.shape[1] // _RESAMPLER_HEAD_DIM
        q, k, v = (
            self.attn[name](x, ops).float().unflatten(1, (heads, -1)).transpose(0, 1)
            for name, x in inputs.items()
        )
        return (head_products(q, k, ops) * q.shape[-1] ** -0.5).softmax(-1), v

    def forward(self, patches: Tensor, ops: Ops) -> Tensor:
        probabilities, values = self.attend(patches, ops)
        mixed = head_products(probabilities, values.mT, ops).transpose(0, 1).flatten(1)
        return self.attn["out_proj"](mixed.to(patches.dtype), ops)


class QwenVLTower(VisionTower):
    has_token_map = True

    def __init__(self, spec: TowerSpec) -> None:
        super().__init__(spec)
        self.conv1 = Linear((3, spec.patch, spec.patch), spec.width, bias=False)
        self.positional_embedding = unloaded(QUERIES_A_SIDE**2, spec.width)
        self.ln_pre = LayerNorm(spec.width)
        self.blocks = nn.ModuleList(Block(spec, MLP(spec)) for _ in range(spec.depth))
        self.attn_pool = Resampler(spec.width, spec.out_width)
        self.ln_post = LayerNorm(spec.out_width)
        self.proj = Linear(spec.out_width, spec.out_width, bias=False)

    def forward(self, clips: Sequence[Tensor], state: VisionPass) -> Tensor:
        pixels = joined(clips)
        pictures = self._patches(pixels, state).chunk(len(pixels))
        pooled = joined([self.attn_pool(patches, state.ops) for patches in pictures])
        return self.proj(self.ln_post(pooled, state.ops), state.ops)

    def token_map(self, visual: Visual, ops: Ops, dtype: torch.dtype) -> Tensor:
        """The resampler's attention, averaged over its heads."""
        pixels = upload(visual.pixels, np.uint8, self.positional_embedding.device)
        state = VisionPass(ops, dtype, np.arange(self.spec.patches_per_step(visual)))
        probabilities, _ = self.attn_pool.attend(self._patches(pixels, state), ops)
        return probabilities.mean(0).unflatten(1, (pixels.shape[1] // self.spec.patch, -1))

    def _patches(self, pixels: Tensor, state: VisionPass) -> Tensor:
        """Square pictures of one size to the ViT's [pictures * patches, width]."""
        side = pixels.shape[1] // self.spec.patch
        x = self.conv1(self.patchify(pixels, state.dtype), state.ops)
        x = x.unflatten(0, (len(pixels), -1)) + _stretched(self.positional_embedding, x[: side**2])
        x = self.ln_pre(x.flatten(0, 1), state.ops)
        segments = segments_of([side**2] * len(pixels), x.device)
        for layer, block in enumerate(self.blocks):
            x = block(x, None, segments, layer, state)
        return x


def _stretched(table: Tensor, like: Tensor) -> Tensor:
    """A square table of positions, [cells, width], resized to as many rows as `like`, in its dtype."""
    square = table.float().T.unflatten(1, (QUERIES_A_SIDE, -1))[None]
    resized = F.interpolate(square, math.isqrt(len(like)), mode="bicubic", align_corners=False)
    return resized[0].flatten(1).T.contiguous().to(like.dtype)
