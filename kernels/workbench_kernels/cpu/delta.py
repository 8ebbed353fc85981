"""The gated delta net: its convolution, its rule, and its rows of attention.

The rule runs token by token, for prefill too. A strip of a head's state stays in the first-level cache, so
solving for chunks would save no arithmetic, and this way the result does not depend on where a prompt is cut.
"""

import math
from typing import Any

import torch
from numba.extending import register_jitable
from torch import Tensor

from workbench_kernels.contract import L2_EPS, PagedBatch
from workbench_kernels.cpu.checks import address, head_view, refusal, row_view
from workbench_kernels.cpu.launch import even_share, kernel
from workbench_kernels.cpu.matmul.tiles import CACHE_LINE
from workbench_kernels.cpu.target import LANES
from workbench_kernels.cpu.vectors import (
    exp,
    fma,
    lane_sum,
    load,
    load_within,
    prefetch,
    read_float,
    read_int32,
    splat,
    stack_floats,
    store,
    store_within,
    write_float,
)

_MAX_KEY_DIM = 256
_STRIP = 4 * LANES  # columns of a state that are worked on together
_RUN = 64  # tokens between a strip's load and its store
_CHANNELS = 1024  # of a convolution's task
_ROWS = 16  # queries that share a pass over the keys
_OUTSIDE = "A sequence has a slot outside the state, or tokens outside the step."

_new_strip, _new_row = stack_floats(_MAX_KEY_DIM * _STRIP), stack_floats(_STRIP)
_new_factors = stack_floats(5 * _RUN)
_new_queries, _new_scales = stack_floats(_ROWS * _MAX_KEY_DIM), stack_floats(_ROWS)


@register_jitable
def _locate(where: Any, sequence: int) -> tuple[int, int, int, bool]:
    """A sequence's slot, which is -1 if any index is bad, its token range, and whether it has a past."""
    _, tokens, slot_count, slots, starts, lengths = where
    slot, first, last = (
        read_int32(slots, sequence),
        read_int32(starts, sequence),
        read_int32(starts, sequence + 1),
    )
    valid = 0 <= slot < slot_count and 0 <= first <= last <= tokens
    return slot if valid else -1, first, last, read_int32(lengths, sequence) != last - first


def _where(tokens: int, state: Tensor, slots: Tensor, batch: PagedBatch) -> tuple[int, ...]:
    count = batch.context_lens.shape[0]
    return (
        count, tokens, state.shape[0], address("slots", slots, (count,), torch.int32),
        address("query_starts", batch.query_starts, (count + 1,), torch.int32),
        address("context_lens", batch.context_lens, (count,), torch.int32),
    )  # fmt: skip


@kernel("q" * 14)
def _causal_conv(arguments: Any, task: int) -> int:
    """A task is a stripe of one sequence's channels."""
    where = arguments[0][:6]
    out, x, x_token, weight, state, taps, channels, share = arguments[0][6:]
    slot, first, last, continues = _locate(where, task % where[0])
    if slot < 0:
        return 1
    left, stride, kept = task // where[0] * share, 4 * channels, taps - 1
    right, state = min(left + share, channels), state + slot * kept * stride
    if not continues:
        for row in range(kept):
            for i in range(left, right, LANES):
                store_within(state + row * stride, i, right, splat(0.0))
    for token in range(first, last):
        for i in range(left, right, LANES):
            total = splat(0.0)
            for tap in range(taps):
                at = token - kept + tap
                source = x + at * x_token if at >= first else state + (token - first + tap) * stride
                total = total + load_within(source, i, right) * load_within(weight + tap * stride, i, right)
            store_within(out + token * stride, i, right, total / (1.0 + exp(0.0 - total)))
    for row in range(kept):
        at = last - kept + row
        source = x + at * x_token if at >= first else state + (last - first + row) * stride
        for i in range(left, right, LANES):
            store_within(state + row * stride, i, right, load_within(source, i, right))
    return 0


def causal_conv(x: Tensor, weight: Tensor, state: Tensor, slots: Tensor, batch: PagedBatch) -> Tensor:
    (tokens, channels), taps = x.shape, weight.shape[0]
    where, out = _where(tokens, state, slots, batch), x.new_empty(tokens, channels)
    share = even_share(channels, _CHANNELS, LANES)
    if _causal_conv(
        where[0] * -(-channels // share), *where, out.data_ptr(), *row_view("x", x, (tokens, channels)),
        address("weight", weight, (taps, channels)),
        address("state", state, (state.shape[0], taps - 1, channels)), taps, channels, share,
    ):  # fmt: skip
        raise IndexError(_OUTSIDE)
    return out


@register_jitable
def _dot(a: int, b: int, width: int) -> float:
    total = splat(0.0)
    for i in range(0, width, LANES):
        total = total + load_within(a, i, width) * load_within(b, i, width)
    return lane_sum(total)


@register_jitable
def _decay_and_beta(gates: Any, token: int, head: int) -> tuple[float, float]:
    a, a_token, b, b_token, a_log, dt_bias = gates
    step = 0.0 + read_float(a + token * a_token, head) + read_float(dt_bias, head)
    softplus = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
    decay = math.exp(-math.exp(0.0 + read_float(a_log, head)) * softplus)
    # A factor this small changes no sum, and would make subnormal numbers, which are slow.
    return 0.0 if decay < 1e-20 else decay, 1.0 / (
        1.0 + math.exp(0.0 - read_float(b + token * b_token, head))
    )


def _gates(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, tokens: int, heads: int) -> tuple[int, ...]:
    return (
        *row_view("a", a, (tokens, heads)), *row_view("b", b, (tokens, heads)),
        address("a_log", a_log, (heads,)), address("dt_bias", dt_bias, (heads,)),
    )  # fmt: skip


def _group(k: Tensor, heads: int) -> int:
    if k.shape[2] > _MAX_KEY_DIM or heads % k.shape[1]:
        raise refusal("k", k, f"at most {_MAX_KEY_DIM} channels, and a number of heads that divides {heads}")
    return heads // k.shape[1]


@register_jitable
def _advance(strip: int, key_dim: int, q: int, k: int, row: int, factors: int) -> None:
    """One token on one strip. `row` brings the token's values, and takes its result away."""
    k0 = k1 = k2 = k3 = q0 = q1 = q2 = q3 = splat(0.0)
    for i in range(key_dim):
        at, key, query = strip + 4 * _STRIP * i, splat(read_float(k, i)), splat(read_float(q, i))
        s0, s1, s2, s3 = load(at, 0), load(at, LANES), load(at, 2 * LANES), load(at, 3 * LANES)
        k0, k1, k2, k3 = fma(key, s0, k0), fma(key, s1, k1), fma(key, s2, k2), fma(key, s3, k3)
        q0, q1, q2, q3 = fma(query, s0, q0), fma(query, s1, q1), fma(query, s2, q2), fma(query, s3, q3)
    decay, k_scale, write, q_scale = (
        read_float(factors, 0), read_float(factors, 1), read_float(factors, 2), read_float(factors, 3),
    )  # fmt: skip
    k0 = (load(row, 0) - k0 * k_scale) * write
    k1 = (load(row, LANES) - k1 * k_scale) * write
    k2 = (load(row, 2 * LANES) - k2 * k_scale) * write
    k3 = (load(row, 3 * LANES) - k3 * k_scale) * write
    overlap = read_float(factors, 4)
    store(row, 0, q0 * q_scale + k0 * overlap)
    store(row, LANES, q1 * q_scale + k1 * overlap)
    store(row, 2 * LANES, q2 * q_scale + k2 * overlap)
    store(row, 3 * LANES, q3 * q_scale + k3 * overlap)
    for i in range(key_dim):
        at, key = strip + 4 * _STRIP * i, splat(read_float(k, i))
        store(at, 0, fma(key, k0, load(at, 0) * decay))
        store(at, LANES, fma(key, k1, load(at, LANES) * decay))
        store(at, 2 * LANES, fma(key, k2, load(at, 2 * LANES) * decay))
        store(at, 3 * LANES, fma(key, k3, load(at, 3 * LANES) * decay))


@kernel("q" * 27)
def _delta_rule(arguments: Any, task: int) -> int:
    """A task is one head of one sequence. q and k stay as they are, and their scales go into `factors`."""
    where, gates = arguments[0][:6], arguments[0][6:12]
    q, q_token, q_head, k, k_token, k_head, v, v_token, v_head = arguments[0][12:21]
    out, state, heads, group, key_dim, value_dim = arguments[0][21:]
    head = task % heads
    slot, first, last, continues = _locate(where, task // heads)
    if slot < 0:
        return 1
    q, k, v = q + head // group * q_head, k + head // group * k_head, v + head * v_head
    state += 4 * (slot * heads + head) * key_dim * value_dim
    # Memory delivers a head in order much faster than strip by strip.
    for line in range(0, 4 * key_dim * value_dim if continues else 0, CACHE_LINE):
        prefetch(state + line)
    strip, row, factors = _new_strip(), _new_row(), _new_factors()
    for start in range(first, last, _RUN):
        stop = min(start + _RUN, last)
        for token in range(start, stop):
            query, key, at = q + token * q_token, k + token * k_token, factors + 20 * (token - start)
            q_scale = 1.0 / math.sqrt((_dot(query, query, key_dim) + L2_EPS) * key_dim)
            k_scale = 1.0 / math.sqrt(_dot(key, key, key_dim) + L2_EPS)
            decay, beta = _decay_and_beta(gates, token, head)
            write_float(at, 0, decay)
            write_float(at, 1, decay * k_scale)
            write_float(at, 2, beta * k_scale)
            write_float(at, 3, decay * q_scale)
            write_float(at, 4, _dot(query, key, key_dim) * q_scale)
        for left in range(0, value_dim, _STRIP):
            width = min(_STRIP, value_dim - left)
            known = width if continues or start > first else 0
            for i in range(key_dim):
                source = state + 4 * (i * value_dim + left)
                for column in range(0, _STRIP, LANES):
                    store(strip + 4 * _STRIP * i, column, load_within(source, column, known))
            for token in range(start, stop):
                for column in range(0, _STRIP, LANES):
                    store(row, column, load_within(v + token * v_token + 4 * left, column, width))
                _advance(
                    strip,
                    key_dim,
                    q + token * q_token,
                    k + token * k_token,
                    row,
                    factors + 20 * (token - start),
                )
                target = out + 4 * ((token * heads + head) * value_dim + left)
                for column in range(0, _STRIP, LANES):
                    store_within(target, column, width, load(row, column))
            for i in range(key_dim):
                target = state + 4 * (i * value_dim + left)
                for column in range(0, _STRIP, LANES):
                    store_within(target, column, width, load(strip + 4 * _STRIP * i, column))
    return 0


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor,
    state: Tensor, slots: Tensor, batch: PagedBatch,
) -> Tensor:  # fmt: skip
    (tokens, heads, value_dim), (_, key_heads, key_dim) = v.shape, k.shape
    where, out = _where(tokens, state, slots, batch), v.new_empty(v.shape)
    keys = (tokens, key_heads, key_dim)
    if _delta_rule(
        where[0] * heads, *where, *_gates(a, b, a_log, dt_bias, tokens, heads),
        *head_view("q", q, keys), *head_view("k", k, keys), *head_view("v", v, (tokens, heads, value_dim)),
        out.data_ptr(), address("state", state, (state.shape[0], heads, key_dim, value_dim)),
        heads, _group(k, heads), key_dim, value_dim,
    ):  # fmt: skip
        raise IndexError(_OUTSIDE)
    return out


@kernel("q" * 19)
def _delta_rows(arguments: Any, task: int) -> int:
    """A task is one head of a few queries. The decays are kept apart from each query, in `scales`."""
    gates = arguments[0][:6]
    q, q_token, q_head, k, k_token, k_head = arguments[0][6:12]
    out, indices, rows, length, heads, group, key_dim = arguments[0][12:]
    head, top = task % heads, task // heads * _ROWS
    count, queries, scales = min(_ROWS, rows - top), _new_queries(), _new_scales()
    for row in range(count):
        if not 0 <= read_int32(indices, top + row) < length:
            return 1
        query = q + (top + row) * q_token + head // group * q_head
        write_float(scales, row, 1.0 / math.sqrt((_dot(query, query, key_dim) + L2_EPS) * key_dim))
        for i in range(0, key_dim, LANES):
            store(queries + 4 * _MAX_KEY_DIM * row, i, load_within(query, i, key_dim))
    for token in range(length - 1, -1, -1):
        key = k + token * k_token + head // group * k_head
        k_scale = 1.0 / math.sqrt(_dot(key, key, key_dim) + L2_EPS)
        decay, beta = _decay_and_beta(gates, token, head)
        for row in range(count):
            query, scale, weight = queries + 4 * _MAX_KEY_DIM * row, read_float(scales, row), 0.0
            if token <= read_int32(indices, top + row) and scale != 0:
                weight = beta * k_scale * _dot(query, key, key_dim)
                for i in range(0, key_dim, LANES):
                    store(query, i, load(query, i) - load_within(key, i, key_dim) * (weight * k_scale))
                write_float(scales, row, scale * decay)
            write_float(out, ((top + row) * heads + head) * length + token, weight * scale)
    return 0


def delta_rows(
    q: Tensor, k: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, indices: Tensor
) -> Tensor:
    (rows, key_heads, key_dim), (length, heads) = q.shape, a.shape
    out = q.new_empty(rows, heads, length)
    if _delta_rows(
        -(-rows // _ROWS) * heads, *_gates(a, b, a_log, dt_bias, length, heads),
        *head_view("q", q, (rows, key_heads, key_dim)), *head_view("k", k, (length, key_heads, key_dim)),
        out.data_ptr(), address("indices", indices, (rows,), torch.int32),
        rows, length, heads, _group(k, heads), key_dim,
    ):  # fmt: skip
        raise IndexError(f"Indices run from {indices.min()} to {indices.max()}, but there are {length} keys.")
    return out
