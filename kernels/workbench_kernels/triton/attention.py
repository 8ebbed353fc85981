"""Causal attention over the paged cache, and for `batch_invariant` the vision towers' attention.

A tile's rows are (token, query head) pairs that share one KV head, so keys are read once per group and
even a single decode fills several rows of a tensor-core tile. Grids follow from tensor shapes and
`num_decodes`; every length is read on the device, so a CUDA graph replays at any length. Each output
element has one writer and there are no atomics.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench_kernels.contract import PAGE_SIZE, PagedBatch, Segments
from workbench_kernels.triton import launch, sdpa_prefill
from workbench_kernels.triton.cache import cache_strides, locate
from workbench_kernels.triton.launch import steps
from workbench_kernels.triton.tiles import Tiles

# A decode's keys are split into spans that run side by side. The cuts depend on its own length alone,
# so its rounding does not change with its neighbours, graph padding or the width of the block table.
# Short spans let a short sequence occupy more of a card, but each writes a result to be merged. So once
# there are _FEW_SPANS they grow to _USUAL_SPAN keys, and only then become more, up to _MAX_SPANS.
_MIN_SPAN, _USUAL_SPAN = tl.constexpr(64), tl.constexpr(256)
_FEW_SPANS, _MAX_SPANS = tl.constexpr(8), tl.constexpr(32)

# These change from step to step, or between models that can share a binary. The index tensors are
# listed because a slice of a packed buffer changes its alignment.
_VARYING = ["table", "query_starts", "context_lens", "table_stride", "decodes", "sequences", "group", "spans"]


@triton.jit
def _attend(
    queries: tl.tensor, last_seen: tl.tensor, acc: tl.tensor, peak: tl.tensor, mass: tl.tensor,
    k_head: tl.tensor, v_head: tl.tensor, pages: tl.tensor, start: int, stop: int,
    page_stride: int, row_stride: int, log2_scale: float,
    MASKED: tl.constexpr, HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold keys `start` to `stop` into a running base-2 softmax. Unless MASKED, all rows see whole tiles.

    Every row must see a key of the first tile that it is ever given, or its peak would stay at -inf.
    If `pages` is None, the keys lie one after another.
    """
    column = tl.arange(0, COLUMNS)[None, :]
    for first in steps(start, stop, KEYS):
        index = first + tl.arange(0, KEYS)
        written = index < stop if MASKED else tl.full([KEYS], 1, tl.int1)
        if pages is None:
            offset = index.to(tl.int64)[:, None] * row_stride + column
        else:
            offset = locate(pages, index, written, page_stride, row_stride)[:, None] + column
        # Unwritten slots must not be loaded: a weight of zero does not cancel a NaN.
        live = written[:, None] & (column < HEAD_DIM)
        keys = tl.load(k_head + offset, live, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * log2_scale
        if MASKED:
            scores = tl.where(index[None, :] <= last_seen[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        values = tl.load(v_head + offset, live, 0.0)
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
        mass = mass * decay + tl.sum(weights, 1)
        peak = new_peak
    return acc, peak, mass


@triton.jit
def _first_tile(
    query_starts: tl.tensor, sequence: int, decodes: int, group: int, ROWS: tl.constexpr
) -> tl.tensor:
    """Tiles never straddle sequences. One spare tile for each makes their places a closed form."""
    return (tl.load(query_starts + sequence) - decodes) * group // ROWS + sequence - decodes


@triton.jit(do_not_specialize=_VARYING)
def prefill_kernel(
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, out: tl.tensor,
    table: tl.tensor, query_starts: tl.tensor, context_lens: tl.tensor, decodes: int, sequences: int,
    group: int, table_stride: int, q_token_stride: int, q_head_stride: int,
    page_stride: int, head_stride: int, row_stride: int, log2_scale: float,
    HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    ONE_LOOP: tl.constexpr,
) -> None:  # fmt: skip
    """With ONE_LOOP, every tile of keys meets the same instructions, wherever a chunk begins."""
    # Late tiles see the most keys, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = tl.program_id(1).to(tl.int64)
    sequence, beyond = decodes, sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = _first_tile(query_starts, middle, decodes, group, ROWS) <= tile
        sequence = tl.where(reached, middle, sequence)
        beyond = tl.where(reached, beyond, middle)

    first_row = (tile - _first_tile(query_starts, sequence, decodes, group, ROWS)) * ROWS
    first_token = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first_token
    if first_row >= count * group:
        return
    length = tl.load(context_lens + sequence)
    earlier = length - count

    row = first_row + tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    token = (first_token + row // group).to(tl.int64)[:, None]
    head = (kv_head * group + row % group)[:, None]
    live = (row < count * group)[:, None] & (column < HEAD_DIM)
    queries = tl.load(q + token * q_token_stride + head * q_head_stride + column, live, 0.0)

    last_seen = earlier + row // group
    common = 0 if ONE_LOOP else (earlier + first_row // group + 1) // KEYS * KEYS
    stop = tl.minimum(earlier + (first_row + ROWS - 1) // group + 1, length)
    k_head, v_head = k_cache + kv_head * head_stride, v_cache + kv_head * head_stride
    pages = table + tl.cast(sequence, tl.int64) * table_stride
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    peak, mass = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    if not ONE_LOOP:
        acc, peak, mass = _attend(
            queries, last_seen, acc, peak, mass, k_head, v_head, pages, 0, common,
            page_stride, row_stride, log2_scale, False, HEAD_DIM, COLUMNS, KEYS,
        )  # fmt: skip
    acc, peak, mass = _attend(
        queries, last_seen, acc, peak, mass, k_head, v_head, pages, common, stop,
        page_stride, row_stride, log2_scale, True, HEAD_DIM, COLUMNS, KEYS,
    )  # fmt: skip
    heads = tl.num_programs(1) * group
    tl.store(out + (token * heads + head) * HEAD_DIM + column, acc / mass[:, None], live)


@triton.jit
def _span_size(length: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    least = tl.minimum(tl.maximum(tl.cdiv(length, _FEW_SPANS), _MIN_SPAN), _USUAL_SPAN)
    return tl.cdiv(tl.maximum(tl.cdiv(length, _MAX_SPANS), least), KEYS) * KEYS


def _most_spans(longest: int) -> int:
    """How many spans `_span_size` can make of a sequence with at most `longest` keys."""
    few = min(launch.tiles(longest, _MIN_SPAN.value), _FEW_SPANS.value)
    return min(max(few, launch.tiles(longest, _USUAL_SPAN.value)), _MAX_SPANS.value)


@triton.jit(do_not_specialize=_VARYING)
def decode_kernel(
    q: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, means: tl.tensor, log_masses: tl.tensor,
    table: tl.tensor, context_lens: tl.tensor,
    group: int, table_stride: int, q_token_stride: int, q_head_stride: int,
    page_stride: int, head_stride: int, row_stride: int, log2_scale: float,
    HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One span's attention. means: [decodes, heads, spans, head_dim]. log_masses: [decodes, heads, spans]."""
    sequence, kv_head, span = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2)
    length = tl.load(context_lens + sequence)
    size = _span_size(length, KEYS)
    start = span * size
    if start >= length:
        return
    stop = tl.minimum(start + size, length)

    row = tl.arange(0, ROWS)
    column = tl.arange(0, COLUMNS)[None, :]
    head = kv_head * group + row
    live = (row < group)[:, None] & (column < HEAD_DIM)
    queries = tl.load(q + sequence * q_token_stride + head[:, None] * q_head_stride + column, live, 0.0)

    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    peak, mass = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    acc, peak, mass = _attend(
        queries, tl.zeros([ROWS], tl.int32) + stop - 1, acc, peak, mass,
        k_cache + kv_head * head_stride, v_cache + kv_head * head_stride, table + sequence * table_stride,
        start, stop, page_stride, row_stride, log2_scale, True, HEAD_DIM, COLUMNS, KEYS,
    )  # fmt: skip
    part = (sequence * tl.num_programs(1) * group + head) * tl.num_programs(2) + span
    tl.store(means + part[:, None] * HEAD_DIM + column, acc / mass[:, None], live)
    tl.store(log_masses + part, peak + tl.log2(mass), row < group)


@triton.jit(do_not_specialize=_VARYING)
def merge_kernel(
    means: tl.tensor, log_masses: tl.tensor, out: tl.tensor, context_lens: tl.tensor, spans: int,
    HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Weigh one head's spans by their softmax mass. Spans past the end were never written."""
    row = tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    length = tl.load(context_lens + tl.program_id(0))
    span, column = tl.arange(0, _MAX_SPANS), tl.arange(0, COLUMNS)
    used = span * _span_size(length, KEYS) < length
    part = row * spans + span

    log_mass = tl.load(log_masses + part, used, float("-inf"))
    weight = tl.exp2(log_mass - tl.max(log_mass, 0))
    live = used[:, None] & (column < HEAD_DIM)[None, :]
    mean = tl.load(means + part[:, None] * HEAD_DIM + column[None, :], live, 0.0)
    merged = tl.sum(mean * weight[:, None], 0) / tl.sum(weight, 0)
    tl.store(out + row * HEAD_DIM + column, merged, column < HEAD_DIM)


def paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, batch: PagedBatch, scale: float, *, tiles: Tiles
) -> Tensor:
    tokens, heads, head_dim = q.shape
    kv_heads, tiles = k_cache.shape[1], tiles.for_head(head_dim)
    group = heads // kv_heads
    # In one order, a decode is a chunk of one token: after a preemption it would be part of a longer one.
    table, decodes = batch.block_table, 0 if tiles.one_order else batch.num_decodes
    sequences, pages = table.shape
    out = q.new_empty(q.shape)

    strides = (table.stride(0), *q.stride()[:2], *cache_strides(k_cache, v_cache))
    shared = (group, *strides, scale * math.log2(math.e))
    sizes = {"HEAD_DIM": head_dim, "COLUMNS": max(16, launch.padded(head_dim)), "KEYS": tiles.keys}
    # Unless told that it may use every register, ptxas sometimes spills a few to fit in another block.
    tuning = {"num_stages": tiles.stages, "maxnreg": 255}

    if decodes:
        warps = 8 if head_dim > 128 and q.dtype == torch.float32 else 4  # four would spill registers
        spans = _most_spans(pages * PAGE_SIZE)
        means = q.new_empty((decodes, heads, spans, head_dim), dtype=torch.float32)
        log_masses = q.new_empty((decodes, heads, spans), dtype=torch.float32)
        launch.run(
            decode_kernel, (decodes, kv_heads, spans),
            q, k_cache, v_cache, means, log_masses, table, batch.context_lens, *shared,
            ROWS=max(tiles.few_rows, launch.padded(group)), num_warps=warps, **tuning, **sizes,
        )  # fmt: skip
        launch.run(merge_kernel, (decodes, heads), means, log_masses, out, batch.context_lens, spans, **sizes)
    if (rows := tiles.prefill_rows) is None:
        sdpa_prefill.prefill(q, k_cache, v_cache, batch, scale, out)
    elif sequences > decodes:
        launch.run(
            prefill_kernel, ((tokens - decodes) * group // rows + sequences - decodes, kv_heads),
            q, k_cache, v_cache, out, table, batch.query_starts, batch.context_lens, decodes, sequences,
            *shared, ROWS=rows, ONE_LOOP=tiles.one_order, enable_fp_fusion=not tiles.one_order,
            num_warps=8, **tuning, **sizes,
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["starts"])
def segment_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, starts: tl.tensor, stride: int,
    log2_scale: float, HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Some queries of one head of one segment. All four tensors are contiguous."""
    first, first_row = tl.load(starts + tl.program_id(0)), tl.program_id(1) * ROWS
    length = tl.load(starts + tl.program_id(0) + 1) - first
    if first_row >= length:
        return
    origin = first.to(tl.int64) * stride + tl.program_id(2) * HEAD_DIM
    row, column = first_row + tl.arange(0, ROWS), tl.arange(0, COLUMNS)[None, :]
    place = origin + row.to(tl.int64)[:, None] * stride + column
    live = (row < length)[:, None] & (column < HEAD_DIM)
    acc = tl.zeros([ROWS, COLUMNS], tl.float32)
    peak, mass = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    acc, peak, mass = _attend(
        tl.load(q + place, live, 0.0), tl.zeros([ROWS], tl.int32) + length - 1, acc, peak, mass,
        k + origin, v + origin, None, 0, length, 0, stride, log2_scale, True, HEAD_DIM, COLUMNS, KEYS,
    )  # fmt: skip
    tl.store(out + place, acc / mass[:, None], live)


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, *, tiles: Tiles
) -> Tensor:
    (_, heads, head_dim), out = q.shape, q.new_empty(q.shape)
    tiles = tiles.for_head(head_dim)
    assert tiles.prefill_rows is not None
    row_tiles = launch.tiles(max(segments.lengths, default=0), tiles.prefill_rows)
    launch.run(
        segment_kernel, (len(segments.lengths), row_tiles, heads),
        q.contiguous(), k.contiguous(), v.contiguous(), out, segments.starts, heads * head_dim,
        scale * math.log2(math.e), HEAD_DIM=head_dim, COLUMNS=max(16, launch.padded(head_dim)),
        ROWS=tiles.prefill_rows, KEYS=tiles.keys, num_warps=8, num_stages=min(3, tiles.stages), maxnreg=255,
    )  # fmt: skip
    return out
