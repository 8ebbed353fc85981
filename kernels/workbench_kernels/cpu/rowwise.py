"""The ops that treat each token by itself: norms, activations, rotary and the KV write."""

import math
from typing import Any

import torch
from torch import Tensor

from workbench_kernels.contract import PAGE_SIZE
from workbench_kernels.cpu.checks import address, head_view, packed, refusal
from workbench_kernels.cpu.launch import kernel
from workbench_kernels.cpu.target import LANES
from workbench_kernels.cpu.vectors import (
    exp,
    first_lanes,
    fma,
    lane_sum,
    load_within,
    maximum,
    read_int64,
    splat,
    store_within,
)

_TASK_ITEMS = 1 << 15


def split_tokens(tokens: int, width: int) -> tuple[int, int, int]:
    """The number of tasks, the tokens of each, and `tokens`: how every launch here begins."""
    share = _TASK_ITEMS // (width + 1) + 1
    return -(-tokens // share), share, tokens


@kernel("q" * 15 + "d")
def _rms_norm(arguments: Any, task: int) -> int:
    """Each head of x counts as a token here. `offset` is added to the weight."""
    share, tokens, width, out, total, residual, heads, x, x_token, x_head = arguments[0][:10]
    gate, gate_token, gate_head, weight, offset, eps = arguments[0][10:]
    for token in range(task * share, min(task * share + share, tokens)):
        row, squares = 4 * token * width, splat(0.0)
        source = x + token // heads * x_token + token % heads * x_head
        for i in range(0, width, LANES):
            value = load_within(source, i, width)
            if residual:
                value = value + load_within(residual + row, i, width)
                store_within(total + row, i, width, value)
            squares = squares + value * value
        scale = 1.0 / math.sqrt(lane_sum(squares) / width + eps)
        for i in range(0, width, LANES):
            value = load_within(total + row if residual else source, i, width) * scale
            value = value * (load_within(weight, i, width) + offset)
            if gate:
                z = load_within(gate + token // heads * gate_token + token % heads * gate_head, i, width)
                value = value * z / (1.0 + exp(0.0 - z))
            store_within(out + row, i, width, value)
    return 0


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centred: bool = False) -> Tensor:
    width = x.shape[-1]
    if x.ndim == 3:  # heads are read in place from a fused projection
        source = x.shape[1], *head_view("x", x, (x.shape[0], x.shape[1], width))
    else:
        x = packed("x", x)
        source = 1, x.data_ptr(), 4 * width, 0
    out, weights = x.new_empty(x.shape), address("weight", weight, (width,))
    _rms_norm(
        *split_tokens(x.numel() // width, width), width, out.data_ptr(), 0, 0, *source,
        0, 0, 0, weights, zero_centred, eps,
    )  # fmt: skip
    return out


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    tokens, heads, width = x.shape
    shape, out = (tokens, heads, width), x.new_empty(x.shape)
    _rms_norm(
        *split_tokens(tokens * heads, width), width, out.data_ptr(), 0, 0, heads, *head_view("x", x, shape),
        *head_view("gate", gate, shape), address("weight", weight, (width,)), 0, eps,
    )  # fmt: skip
    return out


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, zero_centred: bool = False
) -> tuple[Tensor, Tensor]:
    x, residual = packed("x", x), packed("residual", residual)
    tokens, width = shape = x.shape
    if residual.shape != shape:
        raise refusal("residual", residual, f"shape {tuple(shape)}")
    out, total = torch.empty_like(x), torch.empty_like(x)
    _rms_norm(
        *split_tokens(tokens, width), width, out.data_ptr(), total.data_ptr(), residual.data_ptr(),
        1, x.data_ptr(), 4 * width, 0, 0, 0, 0, address("weight", weight, (width,)), zero_centred, eps,
    )  # fmt: skip
    return out, total


@kernel("qqqqqqqd")
def _layer_norm(arguments: Any, task: int) -> int:
    share, tokens, width, out, x, weight, bias, eps = arguments[0]
    for token in range(task * share, min(task * share + share, tokens)):
        row, sums, squares = 4 * token * width, splat(0.0), splat(0.0)
        for i in range(0, width, LANES):
            sums = sums + load_within(x + row, i, width)
        mean = splat(lane_sum(sums) / width)
        for i in range(0, width, LANES):
            value = first_lanes(width - i, load_within(x + row, i, width) - mean, 0.0)
            squares = squares + value * value
        scale = 1.0 / math.sqrt(lane_sum(squares) / width + eps)
        for i in range(0, width, LANES):
            value = (load_within(x + row, i, width) - mean) * scale
            store_within(
                out + row, i, width, value * load_within(weight, i, width) + load_within(bias, i, width)
            )
    return 0


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    x = packed("x", x)
    width, out = x.shape[-1], torch.empty_like(x)
    weights, biases = address("weight", weight, (width,)), address("bias", bias, (width,))
    _layer_norm(
        *split_tokens(x.numel() // width, width), width, out.data_ptr(), x.data_ptr(), weights, biases, eps
    )
    return out


@kernel("qqqqqqd")
def _sigmoid_gate(arguments: Any, task: int) -> int:
    """x * sigmoid(slope * x), and if `gated`, times the second half of the row."""
    share, tokens, width, out, x, gated, slope = arguments[0]
    for token in range(task * share, min(task * share + share, tokens)):
        row = x + 4 * token * width * (1 + gated)
        for i in range(0, width, LANES):
            value = load_within(row, i, width)
            value = value / (1.0 + exp(value * -slope))
            if gated:
                value = value * load_within(row + 4 * width, i, width)
            store_within(out + 4 * token * width, i, width, value)
    return 0


def silu_and_mul(x: Tensor) -> Tensor:
    x = packed("x", x)
    tokens, both = x.shape
    if both % 2:
        raise refusal("x", x, "an even width")
    out = x.new_empty(tokens, both // 2)
    _sigmoid_gate(*split_tokens(tokens, both), both // 2, out.data_ptr(), x.data_ptr(), 1, 1.0)
    return out


def quick_gelu(x: Tensor) -> Tensor:
    x = packed("x", x)
    width, out = x.shape[-1], torch.empty_like(x)
    _sigmoid_gate(*split_tokens(x.numel() // width, width), width, out.data_ptr(), x.data_ptr(), 0, 1.702)
    return out


# Numerical Recipes' fit, with t = 1 / (1 + z / 2): erfc(z) = t exp(series(t) - z^2), to a relative 1.2e-7.
_ERFC_SERIES = (
    0.17087277, -0.82215223, 1.48851587, -1.13520398, 0.27886807,
    -0.18628806, 0.09678418, 0.37409196, 1.00002368, -1.26551223,
)  # fmt: skip
_TANH_SLOPE = 2 * math.sqrt(2 / math.pi)


@kernel("q" * 6)
def _gelu(arguments: Any, task: int) -> int:
    share, tokens, width, out, x, tanh = arguments[0]
    end = min(task * share + share, tokens) * width
    for i in range(task * share * width, end, LANES):
        value = load_within(x, i, end)
        if tanh:
            value = value / (1.0 + exp(fma(value * value, -0.044715 * _TANH_SLOPE, -_TANH_SLOPE) * value))
        else:
            size = maximum(0.0 - value, value)
            t, series = 1.0 / fma(size, 0.5**1.5, 1.0), splat(0.0)
            for term in _ERFC_SERIES:
                series = fma(series, t, term)
            value = maximum(0.0, value) - size * t * 0.5 * exp(fma(size * -0.5, size, series))
        store_within(out, i, end, value)
    return 0


def gelu(x: Tensor, tanh: bool) -> Tensor:
    x = packed("x", x)
    width, out = x.shape[-1], torch.empty_like(x)
    _gelu(*split_tokens(x.numel() // width, width), width, out.data_ptr(), x.data_ptr(), tanh)
    return out


@kernel("q" * 11)
def _sigmoid_mul(arguments: Any, task: int) -> int:
    share, tokens, heads, width, out, x, x_token, x_head, gate, gate_token, gate_head = arguments[0]
    for token in range(task * share, min(task * share + share, tokens)):
        for head in range(heads):
            for i in range(0, width, LANES):
                value = load_within(x + token * x_token + head * x_head, i, width)
                z = load_within(gate + token * gate_token + head * gate_head, i, width)
                store_within(out + 4 * width * (token * heads + head), i, width, value / (1.0 + exp(0.0 - z)))
    return 0


def sigmoid_mul(x: Tensor, gate: Tensor) -> Tensor:
    tokens, heads, width = x.shape
    shape, out = (tokens, heads, width), x.new_empty(x.shape)
    sources = *head_view("x", x, shape), *head_view("gate", gate, shape)
    _sigmoid_mul(*split_tokens(tokens, heads * width), heads, width, out.data_ptr(), *sources)
    return out


@kernel("q" * 16)
def _rotary(arguments: Any, task: int) -> int:
    share, tokens, heads, kv_heads, dim, half, cos, sin = arguments[0][:8]
    q_out, q, q_token, q_head, k_out, k, k_token, k_head = arguments[0][8:]
    for token in range(task * share, min(task * share + share, tokens)):
        for head in range(heads + kv_heads):
            if head < heads:
                x, out = q + token * q_token + head * q_head, q_out + 4 * dim * (token * heads + head)
            else:
                x = k + token * k_token + (head - heads) * k_head
                out = k_out + 4 * dim * (token * kv_heads + head - heads)
            for i in range(0, half, LANES):
                c, s = (
                    load_within(cos + 4 * token * half, i, half),
                    load_within(sin + 4 * token * half, i, half),
                )
                low, high = load_within(x, i, half), load_within(x + 4 * half, i, half)
                store_within(out, i, half, low * c - high * s)
                store_within(out + 4 * half, i, half, high * c + low * s)
            for i in range(2 * half, dim, LANES):
                store_within(out, i, dim, load_within(x, i, dim))
    return 0


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    (tokens, heads, dim), (_, kv_heads, _) = q.shape, k.shape
    cos, sin, half = packed("cos", cos), packed("sin", sin), cos.shape[-1]
    if 2 * half > dim:
        raise refusal("cos", cos, f"at most {dim // 2} columns")
    queries, keys = head_view("q", q, (tokens, heads, dim)), head_view("k", k, (tokens, kv_heads, dim))
    q_out, k_out = q.new_empty(tokens, heads, dim), q.new_empty(tokens, kv_heads, dim)
    _rotary(
        *split_tokens(tokens, heads * dim), heads, kv_heads, dim, half,
        address("cos", cos, (tokens, half)), address("sin", sin, (tokens, half)),
        q_out.data_ptr(), *queries, k_out.data_ptr(), *keys,
    )  # fmt: skip
    return q_out, k_out


@kernel("q" * 14)
def _write_kv(arguments: Any, task: int) -> int:
    share, tokens, pages, heads, dim, slots = arguments[0][:6]
    k_cache, k, k_token, k_head, v_cache, v, v_token, v_head = arguments[0][6:]
    for token in range(task * share, min(task * share + share, tokens)):
        slot = read_int64(slots, token)
        if not 0 <= slot < pages * PAGE_SIZE:
            return 1
        for head in range(heads):
            row = 4 * dim * ((slot // PAGE_SIZE * heads + head) * PAGE_SIZE + slot % PAGE_SIZE)
            for i in range(0, dim, LANES):
                store_within(k_cache + row, i, dim, load_within(k + token * k_token + head * k_head, i, dim))
                store_within(v_cache + row, i, dim, load_within(v + token * v_token + head * v_head, i, dim))
    return 0


def write_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    (tokens, heads, dim), pages = k.shape, k_cache.shape[0]
    shape, cache_shape = (tokens, heads, dim), (pages, heads, PAGE_SIZE, dim)
    if _write_kv(
        *split_tokens(tokens, heads * dim), pages, heads, dim,
        address("slots", slots, (tokens,), torch.int64),
        address("k_cache", k_cache, cache_shape), *head_view("k", k, shape),
        address("v_cache", v_cache, cache_shape), *head_view("v", v, shape),
    ):  # fmt: skip
        raise IndexError(
            f"Slots run from {slots.min()} to {slots.max()}, but the cache has {pages * PAGE_SIZE}."
        )
