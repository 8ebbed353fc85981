"""Rotary embedding of queries and keys in one launch. A row is one head of one token."""

import triton
import triton.language as tl
from torch import Tensor

from workbench_kernels.triton import launch


@triton.jit
def _turn(
    x: tl.tensor, out: tl.tensor, cos: tl.tensor, sin: tl.tensor, tile: int, tokens: int, heads: int,
    token_stride: int, head_stride: int, cos_stride: int, sin_stride: int,
    HALF: tl.constexpr, REST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tile * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token, head = (row // heads).to(tl.int64), (row % heads).to(tl.int64)
    live = (token < tokens) & (column < HALF)

    source = x + token * token_stride + head * head_stride + column
    low = tl.load(source, live, 0.0).to(tl.float32)
    high = tl.load(source + HALF, live, 0.0).to(tl.float32)
    c = tl.load(cos + token * cos_stride + column, live, 0.0)
    s = tl.load(sin + token * sin_stride + column, live, 0.0)
    target = out + row.to(tl.int64) * (2 * HALF + REST) + column
    tl.store(target, low * c - high * s, live)
    tl.store(target + HALF, high * c + low * s, live)
    for first in tl.static_range(0, REST, COLUMNS):
        kept = (token < tokens) & (first + column < REST)
        tl.store(target + 2 * HALF + first, tl.load(source + 2 * HALF + first, kept, 0.0), kept)


@triton.jit(do_not_specialize=["tokens", "heads", "kv_heads"])
def rotary_kernel(
    q: tl.tensor, k: tl.tensor, cos: tl.tensor, sin: tl.tensor, q_out: tl.tensor, k_out: tl.tensor,
    tokens: int, heads: int, kv_heads: int, q_token_stride: int, q_head_stride: int,
    k_token_stride: int, k_head_stride: int, cos_stride: int, sin_stride: int,
    HALF: tl.constexpr, REST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    tile, q_tiles = tl.program_id(0), tl.cdiv(tokens * heads, ROWS)
    if tile < q_tiles:
        _turn(
            q, q_out, cos, sin, tile, tokens, heads,
            q_token_stride, q_head_stride, cos_stride, sin_stride, HALF, REST, ROWS, COLUMNS,
        )  # fmt: skip
    else:
        _turn(
            k, k_out, cos, sin, tile - q_tiles, tokens, kv_heads,
            k_token_stride, k_head_stride, cos_stride, sin_stride, HALF, REST, ROWS, COLUMNS,
        )  # fmt: skip


def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    tokens, heads, head_dim = q.shape
    kv_heads, half = k.shape[1], cos.shape[1]
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    columns = launch.padded(half)
    rows = launch.rows_per_tile(columns)
    launch.run(
        rotary_kernel, (launch.tiles(tokens * heads, rows) + launch.tiles(tokens * kv_heads, rows),),
        q, k, cos, sin, q_out, k_out, tokens, heads, kv_heads,
        *q.stride()[:2], *k.stride()[:2], cos.stride(0), sin.stride(0),
        HALF=half, REST=head_dim - 2 * half, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return q_out, k_out
