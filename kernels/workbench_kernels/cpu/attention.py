"""The attention ops: check the tensors, and hand each sequence to the kernel for its kind."""

from itertools import groupby

import torch
from torch import Tensor

from workbench_kernels.contract import PAGE_SIZE, PagedBatch, Segments
from workbench_kernels.cpu import attention_decode as decode
from workbench_kernels.cpu import attention_prefill as prefill
from workbench_kernels.cpu.checks import address, head_view, packed, refusal

_MOST_SHARES = 16  # tasks for one KV head of a decode


def paged_attention(q: Tensor, k_cache: Tensor, v_cache: Tensor, batch: PagedBatch, scale: float) -> Tensor:
    (tokens, heads, dim), (pages, kv_heads, _, _) = q.shape, k_cache.shape
    if heads % kv_heads or dim > decode.MAX_HEAD_DIM:
        raise refusal("q", q, f"a multiple of {kv_heads} heads, of at most {decode.MAX_HEAD_DIM} channels")
    queries, q_token, q_head = head_view("q", q, (tokens, heads, dim))
    keys = address("k_cache", k_cache, (pages, kv_heads, PAGE_SIZE, dim))
    values = address("v_cache", v_cache, (pages, kv_heads, PAGE_SIZE, dim))
    starts, lengths, decodes = batch.host_query_starts, batch.host_context_lens, batch.num_decodes
    table, group = packed("block_table", batch.block_table, torch.int32), heads // kv_heads
    sequences, width = table.shape
    if not (
        0 <= decodes <= sequences == len(lengths) == len(starts) - 1
        and starts[decodes] == decodes
        and decodes <= starts[-1] == tokens
    ):
        raise ValueError(
            f"The batch does not fit {tokens} queries: it has starts {starts}, {len(lengths)} lengths, "
            f"{decodes} decodes and {sequences} rows of pages."
        )
    out, faults = q.new_empty(tokens, heads, dim), 0

    if decodes:
        blocks = max(1, -(-max(lengths[:decodes]) // decode.BLOCK))
        shares, partials = min(blocks, _MOST_SHARES), q.new_empty(decodes, heads, blocks, dim + decode.STATE)
        context_lens = address("context_lens", batch.context_lens, (sequences,), torch.int32)
        faults = decode.attend(
            decodes * kv_heads * shares, partials.data_ptr(), queries, q_token, q_head, keys, values,
            table.data_ptr(), width, context_lens, pages, kv_heads, group, dim, blocks, shares, scale,
        )  # fmt: skip
        together = heads if blocks <= _MOST_SHARES else 1
        decode.merge(
            decodes * heads // together, out.data_ptr(), partials.data_ptr(), context_lens,
            heads, dim, blocks, together,
        )  # fmt: skip

    for index in range(decodes, sequences):
        start, count, length = starts[index], starts[index + 1] - starts[index], lengths[index]
        if not (0 < count <= length <= width * PAGE_SIZE and start + count <= tokens):
            raise IndexError(f"Sequence {index} has {count} queries and {length} keys, in {width} pages.")
        faults += prefill.attend(
            kv_heads * -(-count * group // prefill.QUERIES), out.data_ptr() + 4 * start * heads * dim,
            queries + start * q_token, q_token, q_head,
            keys, 4 * dim, 4 * dim * PAGE_SIZE, values, 4 * dim, 4 * dim * PAGE_SIZE,
            table.data_ptr() + 4 * index * width, pages, count, length, kv_heads, group, dim, scale,
        )  # fmt: skip
    if faults:
        raise IndexError(
            f"The batch reaches outside its block table of width {width}, or the cache of {pages} pages. "
            f"Its context lengths are {batch.context_lens.tolist()}."
        )
    return out


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    tokens, heads, dim = q.shape
    if dim > decode.MAX_HEAD_DIM:
        raise refusal("q", q, f"heads of at most {decode.MAX_HEAD_DIM} channels")
    if sum(segments.lengths) != tokens or min(segments.lengths, default=0) < 0:
        raise ValueError(f"Segments of lengths {segments.lengths} do not make up {tokens} tokens.")
    views = [head_view(name, x, (tokens, heads, dim)) for name, x in (("q", q), ("k", k), ("v", v))]
    out, start = q.new_empty(tokens, heads, dim), 0
    for length, run in groupby(segments.lengths):
        count = len(list(run))
        prefill.attend(
            count * heads * -(-length // prefill.QUERIES), out.data_ptr() + 4 * start * heads * dim,
            *(field for x, token, head in views for field in (x + start * token, token, head)),
            0, 0, length, length, heads, 1, dim, scale,
        )  # fmt: skip
        start += count * length
    return out
