"""The one decoder that every family shares. Tokens are flat: a step's sequences follow one another."""

from __future__ import annotations

from torch import Tensor, nn

from workbench.layers.attention import attend
from workbench.layers.embedding import Embedding
from workbench.layers.linear import Linear
from workbench.layers.norm import RMSNorm
from workbench.layers.step import Step
from workbench.models.shards import Shard
from workbench.models.spec import DecoderSpec


class SelfAttention(nn.Module):
    def __init__(self, spec: DecoderSpec, shard: Shard) -> None:
        super().__init__()
        self.head_dim = spec.head_dim
        self.head_counts = (shard.heads.size, shard.kv_heads.size, shard.kv_heads.size)
        q, kv = shard.heads * spec.head_dim, shard.kv_heads * spec.head_dim
        self.qkv_proj = Linear(spec.width, {"q_proj": q, "k_proj": kv, "v_proj": kv}, spec.qkv_bias)
        self.o_proj = Linear(q, spec.width, bias=False)
        self.q_norm = RMSNorm(spec.head_dim, spec.eps) if spec.qk_norm else None
        self.k_norm = RMSNorm(spec.head_dim, spec.eps) if spec.qk_norm else None

    def forward(self, x: Tensor, layer: int, step: Step) -> Tensor:
        ops, tokens = step.ops, x.shape[0]
        q, k, v = self.qkv_proj(x, ops).view(tokens, -1, self.head_dim).split_with_sizes(self.head_counts, 1)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q, ops), self.k_norm(k, ops)
        q, k = ops.rotary(q, k, step.cos, step.sin)
        if step.query_scale is not None:
            q = (q * step.query_scale).to(q.dtype)
        out = attend(step.tap("q", layer, q), step.tap("k", layer, k), step.tap("v", layer, v), layer, step)
        return step.project_out(self.o_proj, "head_out", step.tap("head_out", layer, out))


class GatedMLP(nn.Module):
    def __init__(self, spec: DecoderSpec, shard: Shard) -> None:
        super().__init__()
        parts = {"gate_proj": shard.neurons, "up_proj": shard.neurons}
        self.gate_up_proj = Linear(spec.width, parts, bias=False)
        self.down_proj = Linear(shard.neurons, spec.width, bias=False)

    def forward(self, x: Tensor, layer: int, step: Step) -> Tensor:
        hidden = step.ops.silu_and_mul(self.gate_up_proj(x, step.ops))
        return step.project_out(self.down_proj, "mlp_act", step.tap("mlp_act", layer, hidden))


class DecoderLayer(nn.Module):
    def __init__(self, spec: DecoderSpec, shard: Shard) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(spec.width, spec.eps)
        self.self_attn = SelfAttention(spec, shard)
        self.post_attention_layernorm = RMSNorm(spec.width, spec.eps)
        self.mlp = GatedMLP(spec, shard)


class Decoder(nn.Module):
    def __init__(self, spec: DecoderSpec, shard: Shard) -> None:
        super().__init__()
        layers = [DecoderLayer(spec, shard) for _ in range(spec.layers)]
        self.embed_tokens = Embedding(spec.vocab_size, spec.width)
        self.layers = nn.ModuleList(layers)
        self.norm = RMSNorm(spec.width, spec.eps)
        # A layer's last addition is fused with the norm that comes after the layer.
        self._stack = list(zip(layers, [*(layer.input_layernorm for layer in layers[1:]), self.norm]))

    def forward(self, embeddings: Tensor, step: Step) -> Tensor:
        """[tokens, width] in, and the same out, after the final norm."""
        residual = step.tap("embed", 0, embeddings)
        x = self._stack[0][0].input_layernorm(residual, step.ops)
        for index, (layer, next_norm) in enumerate(self._stack):
            x = step.tap("attn_out", index, layer.self_attn(x, index, step))
            x, residual = _add_and_norm(x, residual, layer.post_attention_layernorm, "resid_mid", index, step)
            x = step.tap("mlp_out", index, layer.mlp(x, index, step))
            x, residual = _add_and_norm(x, residual, next_norm, "resid_post", index, step)
            if step.deepstack is not None and index < len(step.deepstack):
                x, residual = next_norm.of_sum(step.deepstack[index], residual, step.ops)
        return x


def _add_and_norm(
    x: Tensor, residual: Tensor, norm: RMSNorm, site: str, layer: int, step: Step
) -> tuple[Tensor, Tensor]:
    normed, residual = norm.of_sum(x, residual, step.ops)
    tapped = step.tap(site, layer, residual)
    return (normed if tapped is residual else norm(tapped, step.ops)), tapped
