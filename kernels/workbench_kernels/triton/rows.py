"""Attention probabilities of a few queries, scored in place against the paged keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench_kernels.triton import launch
from workbench_kernels.triton.cache import locate
from workbench_kernels.triton.tiles import Tiles

_KEYS = 32


@triton.jit(do_not_specialize=["pages", "indices", "tokens", "length", "group"])
def scores_kernel(
    q: tl.tensor, k_cache: tl.tensor, pages: tl.tensor, indices: tl.tensor, out: tl.tensor,
    tokens: int, length: int, group: int, q_token_stride: int, q_head_stride: int,
    page_stride: int, head_stride: int, row_stride: int, scale: float,
    HEAD_DIM: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    index = tl.program_id(1) * KEYS + tl.arange(0, KEYS)
    kv_head = tl.program_id(2).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    token, head = (row // group).to(tl.int64), kv_head * group + row % group
    asked, written = token < tokens, index < length

    source = q + token * q_token_stride + head * q_head_stride + column
    queries = tl.load(source, asked & (column < HEAD_DIM), 0.0)
    offset = kv_head * head_stride + locate(pages, index, written, page_stride, row_stride)
    keys = tl.load(k_cache + offset[:, None] + column, written[:, None] & (column < HEAD_DIM), 0.0)
    # Products of half-precision numbers are exact in float32, so tensor cores lose nothing here.
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
    scores = tl.where(index[None, :] <= tl.load(indices + token, asked, 0), scores, float("-inf"))
    heads = tl.num_programs(2) * group
    tl.store(out + (token * heads + head) * length + index[None, :], scores, asked & written[None, :])


def attention_rows(
    q: Tensor, k_cache: Tensor, pages: Tensor, indices: Tensor, length: int, scale: float, *, tiles: Tiles
) -> Tensor:
    tokens, heads, head_dim = q.shape
    kv_heads = k_cache.shape[1]
    group, rows = heads // kv_heads, tiles.few_rows
    keys = _KEYS if head_dim <= 128 else _KEYS // 2
    scores = q.new_empty((tokens, heads, length), dtype=torch.float32)
    launch.run(
        scores_kernel, (launch.tiles(tokens * group, rows), launch.tiles(length, keys), kv_heads),
        q, k_cache, pages, indices, scores, tokens, length, group,
        *q.stride()[:2], *k_cache.stride()[:3], scale,
        HEAD_DIM=head_dim, COLUMNS=max(16, launch.padded(head_dim)), ROWS=rows, KEYS=keys,
        num_warps=8 if head_dim > 128 else 4,
    )  # fmt: skip
    return scores.softmax(-1)
