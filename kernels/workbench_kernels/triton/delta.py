"""The gated delta net: its convolution, its rule, and its rows of attention.

A program owns a part of one sequence's state, which it reads first and writes last. Slots and lengths are
read on the device, so a CUDA graph replays with any of them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench_kernels.contract import L2_EPS, PagedBatch
from workbench_kernels.triton import launch
from workbench_kernels.triton.launch import steps
from workbench_kernels.triton.tiles import Tiles

_EPS = tl.constexpr(L2_EPS)
_LEVELS = tl.constexpr(4)
_CHUNK = tl.constexpr(2**_LEVELS.value)  # tokens
_CONV_TOKENS, _CONV_CHANNELS = 16, 64
_STRIP = 16  # columns of a head's state in one program

# These change from step to step, or between models that can share a binary.
_VARYING = ["slots", "query_starts", "context_lens", "indices", "scanned", "length", "group"]
_VARYING += ["a", "b", "a_stride", "b_stride"]


@triton.jit
def _locate(
    slots: tl.tensor, query_starts: tl.tensor, context_lens: tl.tensor, sequence: int
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's slot, its first token, its number of tokens, and whether it has a past."""
    first = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first
    slot = tl.load(slots + sequence).to(tl.int64)
    return slot, first.to(tl.int64), count, tl.load(context_lens + sequence) != count


@triton.jit
def _conv_inputs(
    x: tl.tensor, kept_end: tl.tensor, at: tl.tensor, live: tl.tensor, continues: tl.tensor,
    stride: int, channels: int,
) -> tl.tensor:  # fmt: skip
    """Rows `at` of a sequence. The negative ones lie in its state, before `kept_end`."""
    new = tl.load(x + at.to(tl.int64) * stride, live & (at >= 0), 0.0)
    return tl.where(at >= 0, new, tl.load(kept_end + at * channels, live & (at < 0) & continues, 0.0))


@triton.jit(do_not_specialize=_VARYING)
def conv_kernel(
    x: tl.tensor, weight: tl.tensor, state: tl.tensor, out: tl.tensor,
    slots: tl.tensor, query_starts: tl.tensor, context_lens: tl.tensor, channels: int, stride: int,
    TAPS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    slot, first, count, continues = _locate(slots, query_starts, context_lens, tl.program_id(0))
    row, column = tl.arange(0, ROWS)[:, None], tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x += first * stride + column
    kept_end = state + (slot + 1) * (TAPS - 1) * channels + column
    for start in steps(0, count, ROWS):
        live = (start + row < count) & (column < channels)
        total = tl.zeros([ROWS, COLUMNS], tl.float32)
        for tap in tl.static_range(TAPS):
            inputs = _conv_inputs(
                x, kept_end, start + row + tap - (TAPS - 1), live, continues, stride, channels
            )
            factor = tl.load(weight + tap * channels + column, column < channels, 0.0)
            total += inputs.to(tl.float32) * factor.to(tl.float32)
        tl.store(out + (first + start + row) * channels + column, total * tl.sigmoid(total), live)
    kept = (row < TAPS - 1) & (column < channels)
    latest = _conv_inputs(x, kept_end, count + row - (TAPS - 1), kept, continues, stride, channels)
    tl.debug_barrier()  # A row of the state moves up, so another thread may still be reading its new place.
    tl.store(kept_end + (row - (TAPS - 1)) * channels, latest, kept)


def causal_conv(x: Tensor, weight: Tensor, state: Tensor, slots: Tensor, batch: PagedBatch) -> Tensor:
    (taps, channels), out = weight.shape, x.new_empty(x.shape)
    launch.run(
        conv_kernel, (len(batch.context_lens), launch.tiles(channels, _CONV_CHANNELS)),
        x, weight, state, out, slots, batch.query_starts, batch.context_lens, channels, x.stride(0),
        TAPS=taps, ROWS=max(_CONV_TOKENS, launch.padded(taps)), COLUMNS=_CONV_CHANNELS,
    )  # fmt: skip
    return out


@triton.jit
def _log_decay(a: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, head: tl.tensor) -> tl.tensor:
    step = a.to(tl.float32) + tl.load(dt_bias + head)
    small = tl.exp(-tl.abs(step))
    # log(1 + small) loses the digits of a small term, which a slowly fading head depends on.
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    softplus = tl.maximum(step, 0.0) + tl.where(small < 0.05, series, tl.log(1 + small))
    return -tl.exp(tl.load(a_log + head)) * softplus


@triton.jit
def _unit(x: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Vectors along the last axis, at length one."""
    wide = tl.load(x, live, 0.0).to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide, -1, keep_dims=True) + _EPS)


@triton.jit
def _inverse(below: tl.tensor) -> tl.tensor:
    """(I + below)^-1, from the inverses of diagonal blocks that double in size.

    A power series would be shorter, but it cancels badly when keys repeat, as a plain background's do.
    """
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -below, 0.0))
    for level in tl.static_range(1, _LEVELS):
        corners = tl.where((i ^ j) >> level == 1, below, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision="ieee"), inverse, input_precision="ieee")
    return inverse


@triton.jit(do_not_specialize=_VARYING)
def delta_scan_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, a: tl.tensor, b: tl.tensor, a_log: tl.tensor,
    dt_bias: tl.tensor, state: tl.tensor, out: tl.tensor,
    slots: tl.tensor, query_starts: tl.tensor, context_lens: tl.tensor,
    group: int, q_stride: int, q_head_stride: int, k_stride: int, k_head_stride: int,
    v_stride: int, v_head_stride: int, a_stride: int, b_stride: int,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Token after token, with the state in registers."""
    slot, first, count, continues = _locate(slots, query_starts, context_lens, tl.program_id(0))
    head, heads = tl.program_id(1), tl.num_programs(1)
    row, column = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    place = state + ((slot * heads + head) * KEY_DIM + row[:, None]) * VALUE_DIM + column[None, :]
    live = (row < KEY_DIM)[:, None] & (column < VALUE_DIM)[None, :]
    memory = tl.load(place, live & continues, 0.0)
    for index in steps(0, count, 1):
        token = first + index
        query = _unit(q + token * q_stride + head // group * q_head_stride + row, row < KEY_DIM)[:, None]
        key = _unit(k + token * k_stride + head // group * k_head_stride + row, row < KEY_DIM)[:, None]
        value = tl.load(v + token * v_stride + head * v_head_stride + column, column < VALUE_DIM, 0.0)
        beta = tl.sigmoid(tl.load(b + token * b_stride + head).to(tl.float32))
        memory *= tl.exp(_log_decay(tl.load(a + token * a_stride + head), a_log, dt_bias, head))
        memory += key * (beta * (value.to(tl.float32) - tl.sum(key * memory, 0)))[None, :]
        result = tl.sum(query * memory, 0) * KEY_DIM**-0.5
        tl.store(out + (token * heads + head) * VALUE_DIM + column, result, column < VALUE_DIM)
    tl.store(place, memory, live)


@triton.jit
def _inverse_length(x: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + _EPS)


@triton.jit
def _mixed_dot(half: tl.tensor, wide: tl.tensor) -> tl.tensor:
    """half @ wide on tensor cores. TF32 holds `half` exactly, and 21 bits of `wide` in two parts."""
    high = (wide.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)
    small = tl.dot(half.to(tl.float32), wide - high, input_precision="tf32")
    return tl.dot(half.to(tl.float32), high, small, input_precision="tf32")


@triton.jit(do_not_specialize=_VARYING)
def delta_chunk_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, a: tl.tensor, b: tl.tensor, a_log: tl.tensor,
    dt_bias: tl.tensor, state: tl.tensor, out: tl.tensor,
    slots: tl.tensor, query_starts: tl.tensor, context_lens: tl.tensor,
    group: int, q_stride: int, q_head_stride: int, k_stride: int, k_head_stride: int,
    v_stride: int, v_head_stride: int, a_stride: int, b_stride: int, scanned: int,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Chunk after chunk, as in the reference. The last is padded with tokens that neither decay nor write."""
    slot, first, count, continues = _locate(slots, query_starts, context_lens, scanned + tl.program_id(0))
    head, heads = tl.program_id(1), tl.num_programs(1)
    row, column = tl.arange(0, ROWS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    place = state + ((slot * heads + head) * KEY_DIM + row[:, None]) * VALUE_DIM + column
    live = (row < KEY_DIM)[:, None] & (column < VALUE_DIM)
    memory = tl.load(place, live & continues, 0.0)
    i, j = tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    for start in steps(0, count, _CHUNK):
        token, real = first + i + start, i + start < count
        in_key, in_value = real & (row < KEY_DIM)[None, :], real & (column < VALUE_DIM)
        log_decay = _log_decay(tl.load(a + token * a_stride + head, real, 0.0), a_log, dt_bias, head)
        log_decay = tl.where(real, log_decay, 0.0)
        beta = tl.where(real, tl.sigmoid(tl.load(b + token * b_stride + head, real, 0.0).to(tl.float32)), 0.0)
        later = tl.where(i > j, log_decay, 0.0)
        between = tl.where(i >= j, tl.exp(tl.cumsum(later, 0)), 0.0)
        since_start, until_end = tl.exp(tl.cumsum(log_decay, 0)), tl.exp(tl.sum(later, 0))[:, None]

        # Queries and keys are multiplied as they are stored, and scaled afterwards.
        keys = tl.load(k + token * k_stride + head // group * k_head_stride + row[None, :], in_key, 0.0)
        values = tl.load(v + token * v_stride + head * v_head_stride + column, in_value, 0.0).to(tl.float32)
        k_scale = _inverse_length(keys)[:, None]
        errors = beta * (values - since_start * k_scale * _mixed_dot(keys, memory))
        overlaps = beta * k_scale * tl.dot(keys, tl.trans(keys)) * tl.trans(k_scale) * between
        writes = k_scale * tl.dot(_inverse(tl.where(i > j, overlaps, 0.0)), errors, input_precision="ieee")

        queries = tl.load(q + token * q_stride + head // group * q_head_stride + row[None, :], in_key, 0.0)
        result = tl.dot(tl.dot(queries, tl.trans(keys)) * between, writes, input_precision="ieee")
        result += since_start * _mixed_dot(queries, memory)
        result *= _inverse_length(queries)[:, None] * KEY_DIM**-0.5
        tl.store(out + (token * heads + head) * VALUE_DIM + column, result, in_value)
        memory = memory * tl.exp(tl.sum(log_decay)) + _mixed_dot(tl.trans(keys), until_end * writes)
    tl.store(place, memory, live)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor,
    state: Tensor, slots: Tensor, batch: PagedBatch, *, tiles: Tiles,
) -> Tensor:  # fmt: skip
    (_, heads, value_dim), (_, key_heads, key_dim) = v.shape, k.shape
    out, strips = v.new_empty(v.shape), launch.tiles(value_dim, _STRIP)
    scanned = batch.num_decodes if tiles.delta_chunks else len(batch.context_lens)
    shared: tuple[Any, ...] = (
        q, k, v, a, b, a_log, dt_bias, state, out, slots, batch.query_starts, batch.context_lens,
        heads // key_heads, *q.stride()[:2], *k.stride()[:2], *v.stride()[:2], a.stride(0), b.stride(0),
    )  # fmt: skip
    sizes: dict[str, Any] = {
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "ROWS": max(16, launch.padded(key_dim)),
        "COLUMNS": _STRIP,
    }
    if scanned:
        launch.run(delta_scan_kernel, (scanned, heads, strips), *shared, **sizes)
    if others := len(batch.context_lens) - scanned:
        launch.run(
            delta_chunk_kernel, (others, heads, strips), *shared, scanned,
            num_warps=8, num_stages=1, maxnreg=255, **sizes,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=_VARYING)
def delta_rows_kernel(
    q: tl.tensor, k: tl.tensor, a: tl.tensor, b: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor,
    indices: tl.tensor, out: tl.tensor, length: int, group: int,
    q_stride: int, q_head_stride: int, k_stride: int, k_head_stride: int, a_stride: int, b_stride: int,
    KEY_DIM: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One head of one query, from its own token back to the first."""
    row, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, COLUMNS)
    query = (
        _unit(q + row * q_stride + head // group * q_head_stride + column, column < KEY_DIM) * KEY_DIM**-0.5
    )
    last = tl.load(indices + row)
    for back in steps(0, last + 1, 1):
        token = (last - back).to(tl.int64)
        key = _unit(k + token * k_stride + head // group * k_head_stride + column, column < KEY_DIM)
        weight = tl.sigmoid(tl.load(b + token * b_stride + head).to(tl.float32)) * tl.sum(key * query)
        tl.store(out + (row * tl.num_programs(1) + head) * length + token, weight)
        decay = tl.exp(_log_decay(tl.load(a + token * a_stride + head), a_log, dt_bias, head))
        query = decay * (query - weight * key)


def delta_rows(
    q: Tensor, k: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, indices: Tensor
) -> Tensor:
    (rows, key_heads, key_dim), (length, heads) = q.shape, a.shape
    out = q.new_zeros((rows, heads, length), dtype=torch.float32)
    launch.run(
        delta_rows_kernel, (rows, heads), q, k, a, b, a_log, dt_bias, indices, out, length,
        heads // key_heads, *q.stride()[:2], *k.stride()[:2], a.stride(0), b.stride(0),
        KEY_DIM=key_dim, COLUMNS=launch.padded(key_dim), num_warps=1,
    )  # fmt: skip
    return out
