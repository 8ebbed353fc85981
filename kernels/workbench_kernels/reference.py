"""Every op in plain torch: the specification that the fused kernels are tested against.

Each op computes in float32 and rounds to the compute dtype where its code says so.
"""

from collections.abc import Callable
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench_kernels.contract import PAGE_SIZE, PagedBatch, Segments
from workbench_kernels.fp8 import Fp8Matrix
from workbench_kernels.int4 import Int4Matrix
from workbench_kernels.integer import IntegerMatrix
from workbench_kernels.reference_delta import causal_conv as causal_conv
from workbench_kernels.reference_delta import delta_rows as delta_rows
from workbench_kernels.reference_delta import delta_rule as delta_rule
from workbench_kernels.reference_sampling import draw as draw
from workbench_kernels.reference_sampling import penalise as penalise

# Queries per attention call, which bounds the causal mask at this many rows.
_QUERY_BLOCK = 512
# Keys copied at a time for attention rows. Copying all of them, layer after layer, fragments the heap.
_KEY_BLOCK = 32 * PAGE_SIZE
# Weights are widened this many at a time.
_PANEL_WEIGHTS = 1 << 22


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centred: bool = False) -> Tensor:
    """Normalise the last axis. As in transformers, round before multiplying by the weight.

    If `zero_centred`, multiply by 1 + weight in float32 instead, and round last.
    """
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normed * (1 + weight.float())).to(x.dtype) if zero_centred else weight * normed.to(x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, zero_centred: bool = False
) -> tuple[Tensor, Tensor]:
    """The norm of the rounded sum, and that sum. x, residual: [tokens, width]."""
    total = x + residual
    return rms_norm(total, weight, eps, zero_centred), total


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """The norm of each head, times silu(gate). x, gate and the result: [tokens, heads, head_dim]."""
    return (rms_norm(x.float(), weight.float(), eps) * F.silu(gate.float())).to(x.dtype).contiguous()


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """x: [tokens, width]."""
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def silu_and_mul(x: Tensor) -> Tensor:
    """SwiGLU. x: [tokens, 2 * width], the gate first. The gate is rounded before the product."""
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


def sigmoid_mul(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate). Both, and the result: [tokens, heads, head_dim]."""
    return (x.float() * gate.float().sigmoid()).to(x.dtype).contiguous()


def quick_gelu(x: Tensor) -> Tensor:
    """x: [tokens, width]."""
    wide = x.float()
    return (wide * torch.sigmoid(1.702 * wide)).to(x.dtype)


def gelu(x: Tensor, tanh: bool) -> Tensor:
    """x: [tokens, width]. With `tanh`, the usual approximation."""
    return F.gelu(x, approximate="tanh" if tanh else "none")


def log_softmax(logits: Tensor) -> Tensor:
    """float32 [rows, vocabulary], whatever the compute dtype."""
    return logits.log_softmax(-1)


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Turn channel i with channel i + half, for i below half. Channels from 2 * half on are copied.

    q: [tokens, heads, head_dim]. k: [tokens, kv_heads, head_dim]. cos, sin: float32 [tokens, half].
    """
    half, cos, sin = cos.shape[1], cos[:, None], sin[:, None]

    def turn(x: Tensor) -> Tensor:
        low, high, rest = x.float().split([half, half, x.shape[2] - 2 * half], dim=-1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(x.dtype)

    return turn(q), turn(k)


def write_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    """k, v: [tokens, kv_heads, head_dim]. slots: int64 [tokens]."""
    pages, rows = slots // PAGE_SIZE, slots % PAGE_SIZE
    k_cache[pages, :, rows] = k
    v_cache[pages, :, rows] = v


def gather_pages(cache: Tensor, pages: Tensor, length: int) -> Tensor:
    """One sequence's first `length` cached rows, as [kv_heads, length, head_dim]."""
    used = pages[: -(-length // PAGE_SIZE)].long()
    return cache.transpose(0, 1)[:, used].flatten(1, 2)[:, :length]


def paged_attention(q: Tensor, k_cache: Tensor, v_cache: Tensor, batch: PagedBatch, scale: float) -> Tensor:
    """Causal attention over the cache. q and the result: [tokens, heads, head_dim].

    Query head h reads KV head h // (heads / kv_heads).
    """
    out = torch.empty(q.shape, dtype=q.dtype, device=q.device)
    for index, length in enumerate(batch.host_context_lens):
        first, last = batch.host_query_starts[index : index + 2]
        keys = gather_pages(k_cache, batch.block_table[index], length).float()
        values = gather_pages(v_cache, batch.block_table[index], length).float()
        for start in range(first, last, _QUERY_BLOCK):
            stop = min(start + _QUERY_BLOCK, last)
            seen = length - (last - stop)
            columns = torch.arange(seen, device=q.device)
            out[start:stop] = F.scaled_dot_product_attention(
                q[start:stop].float().transpose(0, 1)[None],
                keys[None, :, :seen],
                values[None, :, :seen],
                attn_mask=columns <= columns[start - stop :, None],
                scale=scale,
                enable_gqa=True,
            )[0].transpose(0, 1)
    return out


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    """Unmasked attention within each segment. q, k, v and the result: [tokens, heads, head_dim]."""
    parts, start = [], 0
    for length, run in groupby(segments.lengths):
        stop = start + length * len(list(run))
        qs, ks, vs = (x[start:stop].unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
        parts.append(F.scaled_dot_product_attention(qs, ks, vs, scale=scale).transpose(1, 2).flatten(0, 1))
        start = stop
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts)


def attention_rows(
    q: Tensor, k_cache: Tensor, pages: Tensor, indices: Tensor, length: int, scale: float
) -> Tensor:
    """Attention probabilities of a few queries of one sequence, as float32 [rows, heads, length].

    q: [rows, heads, head_dim]. pages: int32, the sequence's row of the block table. indices: int32 [rows],
    each below `length`: row r sees keys 0 to indices[r], and its other entries are zero.
    """
    grouped = q.float().unflatten(1, (k_cache.shape[1], -1))
    scores = grouped.new_empty(*q.shape[:2], length)
    for start in range(0, length, _KEY_BLOCK):
        stop = min(start + _KEY_BLOCK, length)
        keys = gather_pages(k_cache, pages[start // PAGE_SIZE :], stop - start).float()
        scores[..., start:stop] = torch.einsum("rkgd,knd->rkgn", grouped, keys).flatten(1, 2) * scale
    hidden = torch.arange(length, device=q.device) > indices[:, None, None]
    return scores.masked_fill_(hidden, -torch.inf).softmax(-1)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None = None) -> Tensor:
    """x: [tokens, inputs]. weight: contiguous [outputs, inputs], in x's dtype or a narrower one.

    The result has x's dtype. With `out_dtype=torch.float32` it is the float32 sums, never rounded.
    """
    if out_dtype in (None, x.dtype):
        return F.linear(x, weight.to(x.dtype), bias)
    if x.is_cuda:
        out = torch.mm(x, weight.to(x.dtype).T, out_dtype=out_dtype)
    else:
        wide, out = x.float(), x.new_empty(len(x), len(weight), dtype=out_dtype)
        for panel in _panels(*weight.shape):
            out[:, panel] = F.linear(wide, weight[panel].float())
    return out if bias is None else out.add_(bias)


def linear_int4(
    x: Tensor, weight: Int4Matrix, bias: Tensor | None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """As `linear`. Each weight is rounded to x's dtype, which in float32 leaves it exact."""
    out = x.new_empty(len(x), weight.shape[0], dtype=out_dtype)
    for panel in _panels(*weight.shape):
        rounded = weight[panel].dequantize().to(x.dtype)
        out[:, panel] = linear(x, rounded, None if bias is None else bias[panel], out_dtype)
    return out


def linear_fp8(
    x: Tensor, weight: Fp8Matrix, bias: Tensor | None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """As `linear`. Each weight is scaled in float32 and rounded to x's dtype. x is never quantised."""
    return _by_panel(x, weight, bias, out_dtype)


def linear_integer(
    x: Tensor, weight: IntegerMatrix, bias: Tensor | None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """As `linear_fp8`, but a back end may first round x, as `integer.round_inputs` does."""
    return _by_panel(x, weight, bias, out_dtype)


def _by_panel(
    x: Tensor, weight: Fp8Matrix | IntegerMatrix, bias: Tensor | None, out_dtype: torch.dtype | None
) -> Tensor:
    out = x.new_empty(len(x), weight.shape[0], dtype=out_dtype)
    for panel in _panels(*weight.shape):
        rounded = weight.dequantize(panel).to(x.dtype)
        out[:, panel] = linear(x, rounded, None if bias is None else bias[panel], out_dtype)
    return out


def route(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each token's `count` likeliest experts, with their probabilities rescaled to sum to one.

    logits: [tokens, experts]. The results are the weights, float32 [tokens, count], and the experts, int32
    [tokens, count]. The likeliest comes first, and of equals the lower number.
    """
    best, experts = logits.float().sort(dim=-1, descending=True, stable=True)
    return best[:, :count].softmax(-1), experts[:, :count].int().contiguous()


def grouped_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    """Row t * count + c of the result is the product with expert experts[t, c]. No other expert is read.

    experts: contiguous int32 [tokens, count]. weight: contiguous [experts, outputs, inputs], in a dtype that
    `linear` takes. x: [tokens, inputs], or [tokens * count, inputs] to give each choice its own row.
    The result: [tokens * count, outputs].
    """
    return _by_expert(linear, x, weight, experts)


def grouped_linear_fp8(x: Tensor, weight: Fp8Matrix, experts: Tensor) -> Tensor:
    """As `grouped_linear`. It is an op of its own so that a model compiles only the format that it has."""
    return _by_expert(linear_fp8, x, weight, experts)


def grouped_linear_integer(x: Tensor, weight: IntegerMatrix, experts: Tensor) -> Tensor:
    """As `grouped_linear`, with the rounding that `linear_integer` allows."""
    return _by_expert(linear_integer, x, weight, experts)


def _by_expert(
    product: Callable[..., Tensor], x: Tensor, weight: Tensor | Fp8Matrix | IntegerMatrix, experts: Tensor
) -> Tensor:
    chosen = experts.flatten()
    out = x.new_empty(len(chosen), weight.shape[1])
    for expert in chosen.unique().tolist():
        rows = (chosen == expert).nonzero()[:, 0]
        out[rows] = product(x[rows // (len(chosen) // len(x))], weight[expert], None)
    return out


def sum_experts(x: Tensor, weights: Tensor, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    """Each token's weighted sum of its experts' results, plus sigmoid(shared_gate) * shared if given.

    x: [tokens * count, width]. weights: contiguous float32 [tokens, count]. shared and the result:
    [tokens, width]. shared_gate: [tokens, 1].
    """
    total = (x.float().unflatten(0, weights.shape) * weights[..., None]).sum(1)
    if shared is not None and shared_gate is not None:
        total = total + shared_gate.float().sigmoid() * shared.float()
    return total.to(x.dtype)


def _panels(outputs: int, inputs: int) -> list[slice]:
    height = max(1, _PANEL_WEIGHTS // inputs)
    return [slice(start, start + height) for start in range(0, outputs, height)]
