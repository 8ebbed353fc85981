"""Addressing the paged KV cache, and writing to it."""

import triton
import triton.language as tl
from torch import Tensor

from workbench_kernels.contract import PAGE_SIZE
from workbench_kernels.triton import launch

_PAGE = tl.constexpr(PAGE_SIZE)


def cache_strides(k_cache: Tensor, v_cache: Tensor) -> tuple[int, ...]:
    """The page, head and row strides. Kernels work out one offset for both caches."""
    if k_cache.stride() != v_cache.stride():
        raise ValueError(
            f"the key cache has strides {k_cache.stride()} and the value cache {v_cache.stride()}: "
            "allocate them alike"
        )
    return k_cache.stride()[:3]


@triton.jit
def locate(
    pages: tl.tensor, index: tl.tensor, live: tl.tensor, page_stride: int, row_stride: int
) -> tl.tensor:
    """Offsets of a sequence's tokens within one head of a cache, which may hold over 2**31 elements."""
    page = tl.load(pages + index // _PAGE, live, 0)
    return page.to(tl.int64) * page_stride + (index % _PAGE) * row_stride


@triton.jit(do_not_specialize=["slots", "tokens", "kv_heads"])
def write_kv_kernel(
    k: tl.tensor, v: tl.tensor, k_cache: tl.tensor, v_cache: tl.tensor, slots: tl.tensor,
    tokens: int, kv_heads: int, k_token_stride: int, k_head_stride: int, v_token_stride: int,
    v_head_stride: int, page_stride: int, head_stride: int, row_stride: int,
    HEAD_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token, head = (row // kv_heads).to(tl.int64), (row % kv_heads).to(tl.int64)
    live = (token < tokens) & (column < HEAD_DIM)

    slot = tl.load(slots + token, token < tokens, 0)
    target = slot // _PAGE * page_stride + head * head_stride + slot % _PAGE * row_stride + column
    tl.store(
        k_cache + target, tl.load(k + token * k_token_stride + head * k_head_stride + column, live), live
    )
    tl.store(
        v_cache + target, tl.load(v + token * v_token_stride + head * v_head_stride + column, live), live
    )


def write_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    tokens, kv_heads, head_dim = k.shape
    columns = launch.padded(head_dim)
    rows = launch.rows_per_tile(columns)
    launch.run(
        write_kv_kernel, (launch.tiles(tokens * kv_heads, rows),),
        k, v, k_cache, v_cache, slots, tokens, kv_heads,
        *k.stride()[:2], *v.stride()[:2], *cache_strides(k_cache, v_cache),
        HEAD_DIM=head_dim, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
