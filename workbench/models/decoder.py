"""The decoder that every family shares. A layer is a token mixer and then a feed-forward block."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor, nn

from workbench.layers.attention import attend
from workbench.layers.embedding import Embedding
from workbench.layers.linear import Linear
from workbench.layers.norm import RMSNorm
from workbench.layers.state import LayerState, PagedState
from workbench.layers.step import Step
from workbench.models.shards import Shard
from workbench.models.spec import DecoderSpec


class Block(nn.Module):
    """Half of a layer. It is built from the spec and a shard, and maps [tokens, width] to the same."""

    name: ClassVar[str]  # of the module in checkpoints
    extra_ops: tuple[str, ...] = ()  # those of the kernels' `EXTRA_OPS` that it uses
    # Its tap sites, each with the sizes of the axes between the tokens and any keys, over all ranks.
    sites: dict[str, tuple[int, ...]]


class Mixer(Block):
    """A block through which tokens see earlier tokens."""

    state: LayerState


class SelfAttention(Mixer):
    name = "self_attn"

    def __init__(self, spec: DecoderSpec, shard: Shard) -> None:
        super().__init__()
        heads, kv_heads = (spec.heads, spec.head_dim), (spec.kv_heads, spec.head_dim)
        self.sites = {"q": heads, "k": kv_heads, "v": kv_heads, "pattern": (spec.heads,), "head_out": heads}
        self.state = PagedState(shard.kv_heads.size, spec.head_dim)
        self.head_dim = spec.head_dim
        self.head_counts = (shard.heads.size, shard.kv_heads.size, shard.kv_heads.size)
        q, kv = shard.heads * spec.head_dim, shard.kv_heads * spec.head_dim
        self.qkv_proj = Linear(spec.width, {"q_proj": q, "k_proj": kv, "v_proj": kv}, spec.qkv_bias)
        self.o_proj = Linear(q, spec.width, bias=False)
        self.q_norm = RMSNorm(spec.head_dim, spec.eps) if spec.qk_norm else None
        self.k_norm = RMSNorm(spec.head_dim, spec.eps) if spec.qk_norm else None

    def forward(self, x: Tensor, layer: int, step: Step) -> Tensor:
        ops, tokens, angles = step.ops, x.shape[0], step.angles
        q, k, v = self.qkv_proj(x, ops).view(tokens, -1, self.head_dim).split_with_sizes(self.head_counts, 1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q, ops), self.k_norm(k, ops)
        q, k = ops.rotary(q, k, angles.cos, angles.sin)
        if angles.query_scale is not None:
            q = (q * angles.query_scale).to(q.dtype)
        out = attend(step.tap("q", layer, q), step.tap("k", layer, k), step.tap("v", layer, v), layer, step)
        return step.project_out(self.o_proj, "head_out", step.tap("head_out", layer, out))


class GatedMLP(Block):
    name = "mlp"

    def __init__(self, spec: DecoderSpec, shard: Shard) -> None:
        super().__init__()
        self.sites = {"mlp_act": (spec.mlp_width,)}
        parts = {"gate_proj": shard.neurons, "up_proj": shard.neurons}
        self.gate_up_proj = Linear(spec.width, parts, bias=False)
        self.down_proj = Linear(shard.neurons, spec.width, bias=False)

    def forward(self, x: Tensor, layer: int, step: Step) -> Tensor:
        hidden = step.ops.silu_and_mul(self.gate_up_proj(x, step.ops))
        return step.project_out(self.down_proj, "mlp_act", step.tap("mlp_act", layer, hidden))


@dataclass(frozen=True)
class LayerKind:
    mixer: type[Mixer] = SelfAttention
    feed_forward: type[Block] = GatedMLP


class DecoderLayer(nn.Module):
    def __init__(self, kind: LayerKind, spec: DecoderSpec, shard: Shard) -> None:
        super().__init__()
        mixer, feed_forward = self._blocks = kind.mixer(spec, shard), kind.feed_forward(spec, shard)
        self.input_layernorm = RMSNorm(spec.width, spec.eps, spec.zero_centred)
        self.add_module(mixer.name, mixer)
        self.post_attention_layernorm = RMSNorm(spec.width, spec.eps, spec.zero_centred)
        self.add_module(feed_forward.name, feed_forward)
        self.state = mixer.state
        own_sites = dict.fromkeys(("attn_out", "resid_mid", "mlp_out", "resid_post"), (spec.width,))
        self.sites = own_sites | mixer.sites | feed_forward.sites

    def forward(
        self, x: Tensor, residual: Tensor, next_norm: RMSNorm, index: int, step: Step
    ) -> tuple[Tensor, Tensor]:
        """`x` is the normed `residual`. Each addition is fused with the norm after it, so the layer applies
        the next layer's norm, and returns that layer's pair.
        """
        mixer, feed_forward = self._blocks
        x = step.tap("attn_out", index, mixer(x, index, step))
        x, residual = _add_and_norm(x, residual, self.post_attention_layernorm, "resid_mid", index, step)
        x = step.tap("mlp_out", index, feed_forward(x, index, step))
        return _add_and_norm(x, residual, next_norm, "resid_post", index, step)


class Decoder(nn.Module):
    def __init__(self, kinds: Sequence[LayerKind], spec: DecoderSpec, shard: Shard) -> None:
        super().__init__()
        layers = [DecoderLayer(kind, spec, shard) for kind in kinds]
        self.embed_tokens = Embedding(spec.vocab_size, spec.width)
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(spec.width, spec.eps, spec.zero_centred)
        self.states = [layer.state for layer in layers]
        self._norms = [*(layer.input_layernorm for layer in layers), self.norm]

    def forward(self, embeddings: Tensor, step: Step) -> Tensor:
        residual = step.tap("embed", 0, embeddings)
        x = self._norms[0](residual, step.ops)
        for index, (layer, next_norm) in enumerate(zip(self.layers, self._norms[1:])):
            x, residual = layer(x, residual, next_norm, index, step)
            if step.deepstack is not None and index < len(step.deepstack):
                x, residual = next_norm.of_sum(step.deepstack[index], residual, step.ops)
        return x


def _add_and_norm(
    x: Tensor, residual: Tensor, norm: RMSNorm, site: str, layer: int, step: Step
) -> tuple[Tensor, Tensor]:
    normed, residual = norm.of_sum(x, residual, step.ops)
    tapped = step.tap(site, layer, residual)
    return (normed if tapped is residual else norm(tapped, step.ops)), tapped
