"""The two kinds of token mixer in Qwen3.5."""

from functools import partial

import torch
from torch import Tensor

from workbench.layers.attention import attend, rows_at_once
from workbench.layers.linear import Linear
from workbench.layers.norm import RMSNorm
from workbench.layers.recurrent.delta_trace import Convolved, DeltaTokens, DeltaTrace
from workbench.layers.recurrent.recurrence import advance
from workbench.layers.state import PagedState, RecurrentState
from workbench.layers.step import Step
from workbench.layers.weights.loading import Loadable, WeightLoader
from workbench.layers.weights.parameter import unloaded, unloaded_as
from workbench.layers.weights.shard_range import ShardRange
from workbench.models.decoder import Mixer
from workbench.models.shards import Shard
from workbench.models.spec import DecoderSpec


class GatedAttention(Mixer):
    """`head_out` comes before the gate, so that it is the pattern times the values."""

    name = "self_attn"
    extra_ops = ("sigmoid_mul",)

    def __init__(self, spec: DecoderSpec, shard: Shard) -> None:
        super().__init__()
        heads, kv_heads = (spec.heads, spec.head_dim), (spec.kv_heads, spec.head_dim)
        self.sites = {"q": heads, "k": kv_heads, "v": kv_heads, "pattern": (spec.heads,), "head_out": heads}
        self.state = PagedState(shard.kv_heads.size, spec.head_dim)
        self.head_dim = spec.head_dim
        self.head_counts = (2 * shard.heads.size, shard.kv_heads.size, shard.kv_heads.size)
        q, kv = shard.heads * spec.head_dim, shard.kv_heads * spec.head_dim
        self.qkv_proj = Linear(spec.width, {"q_proj": q * 2, "k_proj": kv, "v_proj": kv}, bias=False)
        self.o_proj = Linear(q, spec.width, bias=False)
        self.q_norm = RMSNorm(spec.head_dim, spec.eps, zero_centred=True)
        self.k_norm = RMSNorm(spec.head_dim, spec.eps, zero_centred=True)

    def forward(self, x: Tensor, layer: int, step: Step) -> Tensor:
        ops, projected = step.ops, self.qkv_proj(x, step.ops).view(x.shape[0], -1, self.head_dim)
        pairs, k, v = projected.split_with_sizes(self.head_counts, 1)
        q, gate = pairs[:, ::2], pairs[:, 1::2]  # each head's query is followed by its gate
        q, k = ops.rotary(self.q_norm(q, ops), self.k_norm(k, ops), step.angles.cos, step.angles.sin)
        out = attend(step.tap("q", layer, q), step.tap("k", layer, k), step.tap("v", layer, v), layer, step)
        return step.project_out(
            self.o_proj, "head_out", ops.sigmoid_mul(step.tap("head_out", layer, out), gate)
        )


class GatedDeltaNet(Mixer, Loadable):
    """`q`, `k` and `v` come after the convolution. `head_out` comes before the norm and its gate."""

    name = "linear_attn"
    extra_ops = ("causal_conv", "delta_rule", "delta_rows", "gated_rms_norm")

    def __init__(self, spec: DecoderSpec, shard: Shard) -> None:
        super().__init__()
        assert spec.delta is not None
        self.delta = delta = spec.delta
        self.heads = heads = shard.delta_value_heads
        keyed, valued = (delta.key_heads, delta.key_dim), (delta.value_heads, delta.value_dim)
        self.sites = {"q": keyed, "k": keyed, "v": valued, "pattern": valued[:1], "head_out": valued}
        keys, values = shard.delta_key_heads * delta.key_dim, heads * delta.value_dim
        self.blocks = (keys, keys, values)  # of the convolution's channels
        self.channels = 2 * keys.size + values.size
        self.state = RecurrentState(
            (delta.taps - 1, self.channels), (heads.size, delta.key_dim, delta.value_dim)
        )
        parts = {"in_proj_q": keys, "in_proj_k": keys, "in_proj_v": values, "in_proj_z": values}
        self.in_proj = Linear(spec.width, parts, bias=False)
        # Apart from the rest, since quantised releases leave these two in float.
        self.in_proj_ab = Linear(spec.width, {"in_proj_a": heads, "in_proj_b": heads}, bias=False)
        self.conv1d = unloaded(delta.taps * self.channels)  # flat, so that it gets the compute dtype
        self.A_log = unloaded_as(torch.float32, heads.size)
        self.dt_bias = unloaded_as(torch.float32, heads.size)
        self.norm = RMSNorm(delta.value_dim, spec.eps)  # the one norm that is not zero-centred
        self.out_proj = Linear(values, spec.width, bias=False)

    def forward(self, x: Tensor, layer: int, step: Step) -> Tensor:
        ops, count, delta = step.ops, x.shape[0], self.delta
        (windows, matrices), sizes = step.cache[layer], [block.size for block in self.blocks]
        mixed, z = self.in_proj(x, ops).split_with_sizes((self.channels, sizes[2]), 1)
        a, b = self.in_proj_ab(x, ops).split_with_sizes((self.heads.size,) * 2, 1)
        weight = self.conv1d.view(delta.taps, -1)

        convolved = advance(step.rounds, ops.causal_conv, (mixed,), (weight,), windows)
        q, k, v = convolved.split_with_sizes(sizes, 1)
        q = step.tap("q", layer, q.view(count, -1, delta.key_dim))
        k = step.tap("k", layer, k.view(count, -1, delta.key_dim))
        v = step.tap("v", layer, v.view(count, -1, delta.value_dim))
        out = advance(step.rounds, ops.delta_rule, (q, k, v, a, b), (self.A_log, self.dt_bias), matrices)

        for entry in step.tapped:
            tapper, rows, indices = entry.tapper, entry.rows, entry.indices
            if any(indices[0] < tap.end for tap in tapper.at("pattern", layer)):
                if indices[0] == 0:
                    tapper.traces[layer] = DeltaTrace(tapper.knockouts(layer), self.heads.size)
                tokens = DeltaTokens(q, k, v, a, b, self.A_log, self.dt_bias)[rows]
                chunk = Convolved(mixed[rows], convolved[rows], weight)
                at_once = rows_at_once(self.heads.size, int(indices[-1]) + 1)
                tapper.traces[layer].follow(tapper, layer, indices, tokens, chunk, out[rows], ops, at_once)
            out = tapper.mixed("pattern", layer, out, v, indices, [count])

        out = step.tap("head_out", layer, out)
        gated = ops.gated_rms_norm(out, z.view(out.shape), self.norm.weight, self.norm.eps)
        return step.project_out(self.out_proj, "delta_out", gated)

    def weight_loaders(self, path: str) -> dict[str, WeightLoader]:
        stored = (sum(block.total for block in self.blocks), 1, self.delta.taps)
        return {f"{path}.conv1d.weight": WeightLoader(stored, self._fill_convolution)} | {
            f"{path}.{name}": WeightLoader((self.heads.total,), partial(_copy_part, own, self.heads))
            for name, own in (("A_log", self.A_log), ("dt_bias", self.dt_bias))
        }

    def _fill_convolution(self, stored: Tensor) -> None:
        whole = stored[:, 0].split([block.total for block in self.blocks])
        own = torch.cat([rows[block.held] for rows, block in zip(whole, self.blocks)])
        self.conv1d.copy_(own.T.flatten())


def _copy_part(target: Tensor, part: ShardRange, stored: Tensor) -> None:
    target.copy_(stored[part.held])
