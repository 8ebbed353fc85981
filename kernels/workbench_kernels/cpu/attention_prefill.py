"""Flash attention for many queries: causal over pages, or unmasked over plain tensors.

A task holds QUERIES queries transposed, one to a vector lane. Keys and values are then read in place, an
item at a time, and the softmax needs no sums across lanes. Query heads that share keys share a task.
"""

import math
from typing import Any

from workbench_kernels.contract import PAGE_SIZE
from workbench_kernels.cpu.attention_decode import LOWEST
from workbench_kernels.cpu.launch import kernel
from workbench_kernels.cpu.matmul.tiles import CACHE_LINE, OUTER_ROWS, OUTER_WIDTH, outer_tile
from workbench_kernels.cpu.target import LANES
from workbench_kernels.cpu.vectors import (
    exp,
    first_lanes,
    load,
    maximum,
    prefetch,
    read_float,
    read_int32,
    splat,
    stack_floats,
    store,
    write_float,
)

QUERIES = OUTER_WIDTH
MAX_HEAD_DIM = 256
_ROW = 4 * QUERIES

_per_channel, _per_key = stack_floats(MAX_HEAD_DIM * QUERIES), stack_floats(PAGE_SIZE * QUERIES)
_per_query = stack_floats(QUERIES)
_score, _add_values = outer_tile(start="zero"), outer_tile(start="scaled")


@kernel("q" * 17 + "d")
def attend(arguments: Any, task: int) -> int:
    """With a `table` there is one sequence. Without, there are segments of `tokens` each, end to end."""
    out, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head = arguments[0][:10]
    table, pages, tokens, length, kv_heads, group, dim, scale = arguments[0][10:]
    blocks = -(-tokens * group // QUERIES)
    origin, kv_head = task // blocks // kv_heads * tokens, task // blocks % kv_heads
    first = (blocks - 1 - task % blocks) * QUERIES  # the longest tasks go first
    count = min(QUERIES, tokens * group - first)
    queries, sums, scores = _per_channel(), _per_channel(), _per_key()
    peaks, totals, decays = _per_query(), _per_query(), _per_query()

    for i in range(0, dim * QUERIES, LANES):
        store(queries, i, 0.0)
        store(sums, i, 0.0)
    for lane in range(0, QUERIES, LANES):
        store(peaks, lane, LOWEST)
        store(totals, lane, 0.0)
    for lane in range(count):
        token, head = origin + (first + lane) // group, kv_head * group + (first + lane) % group
        for i in range(dim):
            write_float(queries, i * QUERIES + lane, read_float(q + token * q_token + head * q_head, i))

    past = length - tokens
    end = past + (first + count - 1) // group + 1 if table else length
    for key in range(0, end, PAGE_SIZE):
        rows, row, following = min(PAGE_SIZE, end - key), origin + key, origin + key + PAGE_SIZE
        if table:
            page = read_int32(table, key // PAGE_SIZE)
            if not 0 <= page < pages:
                return 1
            row = page * kv_heads * PAGE_SIZE
            following = read_int32(table, min(key + PAGE_SIZE, end - 1) // PAGE_SIZE) * kv_heads * PAGE_SIZE
        keys, values = k + row * k_token + kv_head * k_head, v + row * v_token + kv_head * v_head
        for j in range(0, rows, OUTER_ROWS):
            for ahead in range(following + j, following + j + OUTER_ROWS):
                for i in range(0, 4 * dim, CACHE_LINE):
                    prefetch(k + ahead * k_token + kv_head * k_head + i)
                    prefetch(v + ahead * v_token + kv_head * v_head + i)
            _score(
                scores + j * _ROW, _ROW, keys + j * k_token, k_token, 4, min(OUTER_ROWS, rows - j),
                queries, _ROW, dim, 0,
            )  # fmt: skip

        for lane in range(0, QUERIES, LANES):
            peak = before = load(peaks, lane)
            for j in range(rows):
                too_early = max((key + j - past) * group - first - lane, 0) if table else 0
                score = first_lanes(too_early, -math.inf, load(scores, j * QUERIES + lane) * scale)
                store(scores, j * QUERIES + lane, score)
                peak = maximum(score, peak)
            decay = exp(before - peak)
            total = splat(0.0)
            for j in range(rows):
                weight = exp(load(scores, j * QUERIES + lane) - peak)
                store(scores, j * QUERIES + lane, weight)
                total = total + weight
            store(peaks, lane, peak)
            store(totals, lane, load(totals, lane) * decay + total)
            store(decays, lane, decay)

        for i in range(0, dim, OUTER_ROWS):
            _add_values(
                sums + i * _ROW, _ROW, values + 4 * i, 4, v_token, min(OUTER_ROWS, dim - i),
                scores, _ROW, rows, decays,
            )  # fmt: skip

    for i in range(0, dim * QUERIES, LANES):
        store(sums, i, load(sums, i) / load(totals, i % QUERIES))
    for lane in range(count):
        token, head = origin + (first + lane) // group, kv_head * group + (first + lane) % group
        for i in range(dim):
            write_float(
                out, (token * kv_heads * group + head) * dim + i, read_float(sums, i * QUERIES + lane)
            )
    return 0
