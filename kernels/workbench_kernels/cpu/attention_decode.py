"""Attention for one query per sequence, straight from the pages.

Keys come in blocks that start at multiples of BLOCK. Each block has a softmax of its own, and the blocks are
then folded together, first to last. `attention_prefill` takes the same steps in the same order, so a token
has the same bits whether it is decoded or is part of a prompt.

A task takes some blocks of one KV head for all the query heads that share it, and `merge` does the folding.
"""

import math
from typing import Any

from numba.core import cgutils
from numba.extending import register_jitable

from workbench_kernels.contract import PAGE_SIZE
from workbench_kernels.cpu.emit import I64, Emitter, Value
from workbench_kernels.cpu.launch import kernel
from workbench_kernels.cpu.matmul.tiles import CACHE_LINE, OUTER_ROWS, OUTER_WIDTH, outer_tile
from workbench_kernels.cpu.target import LANES
from workbench_kernels.cpu.vectors import (
    INT,
    NOTHING,
    exp,
    first_lanes,
    fma,
    lane_max,
    lane_sum,
    load,
    load_within,
    maximum,
    prefetch,
    primitive,
    read_float,
    read_int32,
    splat,
    stack_floats,
    store,
    store_within,
    write_float,
)

BLOCK = 128  # keys
MAX_HEAD_DIM = 256
STATE = 2  # after a block's head_dim values come its greatest score and its sum of weights
LOWEST = -3e38  # a finite starting maximum, since -inf minus -inf is NaN
_HEADS = 8  # query heads per pass over the keys

_scores, _columns = stack_floats(_HEADS * BLOCK), stack_floats(MAX_HEAD_DIM * OUTER_WIDTH)
_sums = stack_floats(MAX_HEAD_DIM)
score, add_values = outer_tile(from_zero=True), outer_tile()
_add_last_values = outer_tile(masked=True)


@register_jitable
def fold_factors(peak: Any, block_peak: Any) -> tuple[Any, Any, Any]:
    """The new peak, and the factors of what has been summed so far and of the next block."""
    new = maximum(block_peak, peak)
    return new, exp(peak - new), exp(block_peak - new)


@primitive(NOTHING, INT, INT, INT, INT)
def _transpose(emit: Emitter, columns: Value, keys: Value, dim: Value, ahead: Value) -> None:
    """columns[i, r] = keys[r, i], for LANES keys. As many bytes are prefetched from `ahead` on."""
    b, row_bytes = emit.builder, emit.builder.mul(dim, I64(4))

    def square(i: Value, mask: Value = None) -> None:
        for byte in range(0, 4 * LANES * LANES, CACHE_LINE):
            emit.prefetch(emit.offset(emit.offset(ahead, i, 4 * LANES), byte))
        rows = [emit.load(emit.offset(emit.offset(keys, r, row_bytes), i, 4), mask) for r in range(LANES)]
        for lane, vector in enumerate(emit.transposed(rows)):
            emit.store(emit.offset(columns, emit.offset(i, lane), 4 * OUTER_WIDTH), vector)

    whole = b.and_(dim, I64(-LANES))
    with cgutils.for_range_slice(b, I64(0), whole, I64(LANES)) as (i, _):
        square(i)
    with b.if_then(b.icmp_signed("<", whole, dim)):
        square(whole, emit.mask(b.sub(dim, whole)))


@kernel("q" * 15 + "d")
def attend(arguments: Any, task: int) -> int:
    """`partials` is [sequences, heads, blocks, head_dim + STATE]. A KV head has `shares` tasks."""
    partials, q, q_token, q_head, k_cache, v_cache, table, table_width = arguments[0][:8]
    lengths, pages, kv_heads, group, dim, blocks, shares, scale = arguments[0][8:]
    sequence, kv_head, share = task // shares // kv_heads, task // shares % kv_heads, task % shares
    length, table = read_int32(lengths, sequence), table + 4 * sequence * table_width
    if not 0 < length <= min(table_width * PAGE_SIZE, blocks * BLOCK):
        return 1
    span = -(-length // (shares * BLOCK)) * BLOCK
    begin, end = share * span, min(share * span + span, length)
    for index in range(begin // PAGE_SIZE, -(-end // PAGE_SIZE)):
        if not 0 <= read_int32(table, index) < pages:
            return 1
    scores, columns, row_bytes, page_bytes = _scores(), _columns(), 4 * dim, 4 * dim * PAGE_SIZE * kv_heads
    keys, values = k_cache + kv_head * PAGE_SIZE * row_bytes, v_cache + kv_head * PAGE_SIZE * row_bytes
    stride = 4 * (dim + STATE) * blocks
    for block in range(begin, end, BLOCK):
        count = min(BLOCK, end - block)
        for first in range(kv_head * group, kv_head * group + group, _HEADS):
            heads = min(_HEADS, kv_head * group + group - first)
            queries = q + sequence * q_token + first * q_head
            out = (
                partials
                + (sequence * kv_heads * group + first) * stride
                + 4 * (dim + STATE) * (block // BLOCK)
            )

            for key in range(0, count, OUTER_WIDTH):
                for lane in range(0, min(OUTER_WIDTH, count - key), LANES):
                    at = block + key + lane
                    row = at % PAGE_SIZE * row_bytes
                    # The next page of keys is fetched meanwhile, and after the last, the first of values.
                    if key + lane + PAGE_SIZE < count:
                        ahead = keys + read_int32(table, at // PAGE_SIZE + 1) * page_bytes
                    else:
                        ahead = values + read_int32(table, block // PAGE_SIZE) * page_bytes
                    page = keys + read_int32(table, at // PAGE_SIZE) * page_bytes
                    _transpose(columns + 4 * lane, page + row, dim, ahead + row)
                for head in range(0, heads, OUTER_ROWS):
                    score(
                        scores + 4 * (head * BLOCK + key), 4 * BLOCK, queries + head * q_head, q_head, 4,
                        min(OUTER_ROWS, heads - head), columns, 4 * OUTER_WIDTH, dim, 0,
                    )  # fmt: skip

            for head in range(heads):
                weights, partial = scores + 4 * head * BLOCK, out + head * stride
                peaks, sums = splat(LOWEST), splat(0.0)
                for i in range(0, count, LANES):
                    scaled = first_lanes(count - i, load(weights, i) * scale, -math.inf)
                    store(weights, i, scaled)
                    peaks = maximum(scaled, peaks)
                peak = lane_max(peaks)
                for i in range(0, count, LANES):
                    weight = exp(load(weights, i) - peak)
                    store(weights, i, weight)
                    sums = sums + weight
                for i in range(0, dim, LANES):
                    store_within(partial, i, dim, 0.0)
                write_float(partial, dim, peak)
                write_float(partial, dim + 1, lane_sum(sums))

            for key in range(0, count, PAGE_SIZE):
                page = values + read_int32(table, (block + key) // PAGE_SIZE) * page_bytes
                ahead = read_int32(table, min(block + key + PAGE_SIZE, end - 1) // PAGE_SIZE) * page_bytes
                ahead += values if key + PAGE_SIZE < count else keys
                rows = min(PAGE_SIZE, count - key)
                for i in range(0, dim, OUTER_WIDTH):
                    for byte in range(0, 4 * PAGE_SIZE * min(OUTER_WIDTH, dim - i), CACHE_LINE):
                        prefetch(ahead + 4 * PAGE_SIZE * i + byte)
                    for head in range(0, heads, OUTER_ROWS):
                        target, weights = out + head * stride + 4 * i, scores + 4 * (head * BLOCK + key)
                        some, source = min(OUTER_ROWS, heads - head), page + 4 * i
                        if i + OUTER_WIDTH <= dim:
                            add_values(
                                target, stride, weights, 4 * BLOCK, 4, some, source, row_bytes, rows, 0
                            )
                        else:
                            _add_last_values(
                                target, stride, weights, 4 * BLOCK, 4, some, source, row_bytes, rows, dim - i
                            )
    return 0


@kernel("q" * 7)
def merge(arguments: Any, task: int) -> int:
    """Fold the blocks of `share` heads of one sequence into the output."""
    out, partials, lengths, heads, dim, blocks, share = arguments[0]
    size, sums = 4 * (dim + STATE), _sums()
    used = min(-(-read_int32(lengths, task * share // heads) // BLOCK), blocks)
    for head in range(task * share, task * share + share):
        peak, total = splat(LOWEST), splat(0.0)
        for i in range(0, dim, LANES):
            store(sums, i, 0.0)
        for block in range(used):
            partial = partials + (head * blocks + block) * size
            peak, old, new = fold_factors(peak, splat(read_float(partial, dim)))
            total = fma(read_float(partial, dim + 1), new, total * old)
            for i in range(0, dim, LANES):
                store(sums, i, fma(load_within(partial, i, dim), new, load(sums, i) * old))
        for i in range(0, dim, LANES):
            store_within(out + 4 * head * dim, i, dim, load(sums, i) / total)
    return 0
