"""Attention for one query per sequence, straight from the pages.

A task takes one stretch of one KV head's keys for all the query heads that share it, and `merge` joins
the stretches. Where they are cut depends on the sequence's length alone, not on its batch or the threads.
"""

import math
from typing import Any

from workbench_kernels.contract import PAGE_SIZE
from workbench_kernels.cpu.launch import kernel
from workbench_kernels.cpu.matmul.tiles import (
    CACHE_LINE,
    DOT_COLUMNS,
    DOT_ROWS,
    OUTER_ROWS,
    OUTER_WIDTH,
    dot_tile,
    outer_tile,
)
from workbench_kernels.cpu.target import LANES
from workbench_kernels.cpu.vectors import (
    exp,
    first_lanes,
    lane_max,
    lane_sum,
    load,
    load_within,
    maximum,
    prefetch,
    read_float,
    read_int32,
    splat,
    stack_floats,
    store,
    store_within,
    write_float,
)

BLOCK = 128  # keys per softmax update, and the shortest stretch
MAX_STRETCHES = 16
STATE = 2  # after a partial result's head_dim values come its greatest score and its sum of weights
LOWEST = -3e38  # a finite starting maximum, since -inf minus -inf is NaN
_HEADS = 8  # query heads per pass over the keys

_scores = stack_floats(_HEADS * BLOCK)
_dot, _add_values = dot_tile("float32"), outer_tile(masked=True)


@kernel("q" * 14 + "d")
def attend(arguments: Any, task: int) -> int:
    partials, q, q_token, q_head, k_cache, v_cache, table, table_width = arguments[0][:8]
    lengths, pages, kv_heads, group, dim, stretches, scale = arguments[0][8:]
    sequence, kv_head, stretch = task // stretches // kv_heads, task // stretches % kv_heads, task % stretches
    length, table = read_int32(lengths, sequence), table + 4 * sequence * table_width
    span = -(-length // (MAX_STRETCHES * BLOCK)) * BLOCK
    if not 0 < length <= min(table_width * PAGE_SIZE, stretches * span):
        return 1
    begin, end = stretch * span, min(stretch * span + span, length)
    for index in range(begin // PAGE_SIZE, -(-end // PAGE_SIZE)):
        if not 0 <= read_int32(table, index) < pages:
            return 1
    scores, row_bytes, page_bytes = _scores(), 4 * dim, 4 * dim * PAGE_SIZE * kv_heads
    keys, values = k_cache + kv_head * PAGE_SIZE * row_bytes, v_cache + kv_head * PAGE_SIZE * row_bytes
    stride = 4 * (dim + STATE) * stretches
    for first in range(kv_head * group, kv_head * group + group, _HEADS):
        heads = min(_HEADS, kv_head * group + group - first)
        queries = q + sequence * q_token + first * q_head
        out = partials + (sequence * kv_heads * group + first) * stride + 4 * (dim + STATE) * stretch
        for head in range(heads):
            for i in range(0, dim + STATE, LANES):
                store_within(out + head * stride, i, dim + STATE, 0.0)
            write_float(out + head * stride, dim, LOWEST)

        for block in range(begin, end, BLOCK):
            count = min(BLOCK, end - block)
            for i in range(0, heads * BLOCK, LANES):
                store(scores, i, 0.0)
            for key in range(0, count, PAGE_SIZE):
                page = keys + read_int32(table, (block + key) // PAGE_SIZE) * page_bytes
                following = (
                    keys + read_int32(table, min(block + key + PAGE_SIZE, end - 1) // PAGE_SIZE) * page_bytes
                )
                rows = min(PAGE_SIZE, count - key)
                for row in range(0, rows, DOT_COLUMNS):
                    for head in range(0, heads, DOT_ROWS):
                        _dot(
                            scores + 4 * (head * BLOCK + key + row), 4 * BLOCK, 4,
                            queries + head * q_head, q_head, min(DOT_ROWS, heads - head),
                            page + row * row_bytes, row_bytes, min(DOT_COLUMNS, rows - row),
                            dim, following - page, CACHE_LINE,
                        )  # fmt: skip
                    for i in range(row * row_bytes, (row + DOT_COLUMNS) * row_bytes, CACHE_LINE):
                        prefetch(page - keys + values + i)

            for head in range(heads):
                weights, partial = scores + 4 * head * BLOCK, out + head * stride
                before = read_float(partial, dim)
                peaks, sums = splat(before), splat(0.0)
                for i in range(0, count, LANES):
                    score = first_lanes(count - i, load(weights, i) * scale, -math.inf)
                    store(weights, i, score)
                    peaks = maximum(score, peaks)
                peak = lane_max(peaks)
                for i in range(0, count, LANES):
                    weight = exp(load(weights, i) - peak)
                    store(weights, i, weight)
                    sums = sums + weight
                decay = exp(before - peak)
                for i in range(0, dim + STATE, LANES):
                    store_within(partial, i, dim + STATE, load_within(partial, i, dim + STATE) * decay)
                write_float(partial, dim, peak)
                write_float(partial, dim + 1, read_float(partial, dim + 1) + lane_sum(sums))

            for key in range(0, count, PAGE_SIZE):
                page = values + read_int32(table, (block + key) // PAGE_SIZE) * page_bytes
                for head in range(0, heads, OUTER_ROWS):
                    for i in range(0, dim, OUTER_WIDTH):
                        _add_values(
                            out + head * stride + 4 * i, stride,
                            scores + 4 * (head * BLOCK + key), 4 * BLOCK, 4, min(OUTER_ROWS, heads - head),
                            page + 4 * i, row_bytes, min(PAGE_SIZE, count - key), dim - i,
                        )  # fmt: skip
    return 0


@kernel("qqqqq")
def merge(arguments: Any, task: int) -> int:
    """One sequence's partial results, [heads, stretches, head_dim + STATE], into its row of the output."""
    out, partials, heads, dim, stretches = arguments[0]
    size = 4 * (dim + STATE)
    for head in range(task * heads, task * heads + heads):
        first, last = partials + head * stretches * size, partials + (head + 1) * stretches * size
        peak, total = splat(LOWEST), splat(0.0)
        for partial in range(first, last, size):
            peak = maximum(read_float(partial, dim), peak)
        for partial in range(first, last, size):
            weight = exp(read_float(partial, dim) - peak)
            write_float(partial, dim, lane_max(weight))
            total = total + weight * read_float(partial, dim + 1)
        for i in range(0, dim, LANES):
            value = splat(0.0)
            for partial in range(first, last, size):
                value = value + load_within(partial, i, dim) * read_float(partial, dim)
            store_within(out + 4 * head * dim, i, dim, value / total)
    return 0
