"""Flash attention for many queries: causal over pages, or unmasked over plain tensors.

A task holds QUERIES queries transposed, one to a vector lane. Keys and values are then read in place, an
item at a time, and the softmax needs no sums across lanes. Query heads that share keys share a task.

Every sum has the order that it has in `attention_decode`. A key that a query may not see adds an exact zero.
"""

import math
from typing import Any

from numba.extending import register_jitable

from workbench_kernels.contract import PAGE_SIZE
from workbench_kernels.cpu.attention_decode import (
    BLOCK,
    LOWEST,
    MAX_HEAD_DIM,
    add_values,
    fold_factors,
    score,
)
from workbench_kernels.cpu.launch import kernel
from workbench_kernels.cpu.matmul.tiles import CACHE_LINE, OUTER_ROWS, OUTER_WIDTH
from workbench_kernels.cpu.target import LANES
from workbench_kernels.cpu.vectors import (
    exp,
    first_lanes,
    fma,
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
_ROW = 4 * QUERIES

_per_channel, _per_key = stack_floats(MAX_HEAD_DIM * QUERIES), stack_floats(BLOCK * QUERIES)
_per_query, _per_lane = stack_floats(QUERIES), stack_floats(LANES * LANES)


@register_jitable
def _row(table: int, kv_heads: int, origin: int, key: int) -> int:
    """Where the page that starts with this key lies, in token strides."""
    return read_int32(table, key // PAGE_SIZE) * kv_heads * PAGE_SIZE if table else origin + key


@register_jitable
def _weigh(scores: int, count: int, peak: Any, chains: int) -> Any:
    """Turn one vector of queries' scores into weights. Their sum is taken as a decode's lanes take it."""
    for chain in range(LANES):
        total = splat(0.0)
        for key in range(chain, count, LANES):
            weight = exp(load(scores, key * QUERIES) - peak)
            store(scores, key * QUERIES, weight)
            total = total + weight
        store(chains, chain * LANES, total)
    half = LANES * LANES // 2
    while half >= LANES:
        for i in range(0, half, LANES):
            store(chains, i, load(chains, i) + load(chains, i + half))
        half //= 2
    return load(chains, 0)


@kernel("q" * 17 + "d")
def attend(arguments: Any, task: int) -> int:
    """With a `table` there is one sequence. Without, there are segments of `tokens` each, end to end."""
    out, q, q_token, q_head, k, k_token, k_head, v, v_token, v_head = arguments[0][:10]
    table, pages, tokens, length, kv_heads, group, dim, scale = arguments[0][10:]
    blocks = -(-tokens * group // QUERIES)
    origin, kv_head = task // blocks // kv_heads * tokens, task // blocks % kv_heads
    first = (blocks - 1 - task % blocks) * QUERIES  # the longest tasks go first
    count = min(QUERIES, tokens * group - first)
    queries, sums, partial, scores = _per_channel(), _per_channel(), _per_channel(), _per_key()
    peaks, totals, olds, news, chains = _per_query(), _per_query(), _per_query(), _per_query(), _per_lane()

    for i in range(0, dim * QUERIES, LANES):
        store(queries, i, 0.0)
        store(sums, i, 0.0)
        store(partial, i, 0.0)
    for lane in range(0, QUERIES, LANES):
        store(peaks, lane, LOWEST)
        store(totals, lane, 0.0)
    for lane in range(count):
        token, head = origin + (first + lane) // group, kv_head * group + (first + lane) % group
        for i in range(dim):
            write_float(queries, i * QUERIES + lane, read_float(q + token * q_token + head * q_head, i))

    past = length - tokens
    end = past + (first + count - 1) // group + 1 if table else length
    for index in range(-(-end // PAGE_SIZE) if table else 0):
        if not 0 <= read_int32(table, index) < pages:
            return 1
    k, v, last_page = k + kv_head * k_head, v + kv_head * v_head, (end - 1) // PAGE_SIZE * PAGE_SIZE
    for block in range(0, end, BLOCK):
        stop = min(block + BLOCK, end)
        for key in range(block, stop, PAGE_SIZE):
            rows, keys = min(PAGE_SIZE, stop - key), k + _row(table, kv_heads, origin, key) * k_token
            # The next page of keys is fetched meanwhile, and after the last, the first of values.
            if key + PAGE_SIZE < stop:
                ahead, step = k + _row(table, kv_heads, origin, key + PAGE_SIZE) * k_token, k_token
            else:
                ahead, step = v + _row(table, kv_heads, origin, block) * v_token, v_token
            for j in range(0, rows, OUTER_ROWS):
                for row in range(j, j + OUTER_ROWS):
                    for i in range(0, 4 * dim, CACHE_LINE):
                        prefetch(ahead + row * step + i)
                score(
                    scores + (key - block + j) * _ROW, _ROW, keys + j * k_token, k_token, 4,
                    min(OUTER_ROWS, rows - j), queries, _ROW, dim, 0,
                )  # fmt: skip

        for lane in range(0, QUERIES, LANES):
            block_peak = splat(LOWEST)
            for j in range(stop - block):
                scaled = load(scores, j * QUERIES + lane) * scale
                too_early = (block + j - past) * group - first - lane
                if table and too_early > 0:
                    scaled = first_lanes(too_early, -math.inf, scaled)
                store(scores, j * QUERIES + lane, scaled)
                block_peak = maximum(scaled, block_peak)
            total = _weigh(scores + 4 * lane, stop - block, block_peak, chains)
            peak, old, new = fold_factors(load(peaks, lane), block_peak)
            store(peaks, lane, peak)
            store(totals, lane, fma(total, new, load(totals, lane) * old))
            store(olds, lane, old)
            store(news, lane, new)

        for key in range(block, stop, PAGE_SIZE):
            values = v + _row(table, kv_heads, origin, key) * v_token
            following = _row(table, kv_heads, origin, min(key + PAGE_SIZE, last_page))
            ahead, step = (v, v_token) if key + PAGE_SIZE < stop else (k, k_token)
            for i in range(0, dim, OUTER_ROWS):
                # As many rows as channels, of the cache line that these channels are in.
                for row in range(following + i % PAGE_SIZE, following + i % PAGE_SIZE + OUTER_ROWS):
                    prefetch(ahead + row * step + 4 * i)
                add_values(
                    partial + i * _ROW, _ROW, values + 4 * i, 4, v_token, min(OUTER_ROWS, dim - i),
                    scores + (key - block) * _ROW, _ROW, min(PAGE_SIZE, stop - key), 0,
                )  # fmt: skip

        for lane in range(0, QUERIES, LANES):
            old, new = load(olds, lane), load(news, lane)
            for i in range(lane, dim * QUERIES, QUERIES):
                store(sums, i, fma(load(partial, i), new, load(sums, i) * old))
                store(partial, i, 0.0)

    for i in range(0, dim * QUERIES, LANES):
        store(sums, i, load(sums, i) / load(totals, i % QUERIES))
    for lane in range(count):
        token, head = origin + (first + lane) // group, kv_head * group + (first + lane) % group
        for i in range(dim):
            write_float(
                out, (token * kv_heads * group + head) * dim + i, read_float(sums, i * QUERIES + lane)
            )
    return 0
