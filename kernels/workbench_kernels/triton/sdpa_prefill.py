"""Prefill by torch's SDPA in half precision, for a card whose tensor cores Triton does not use."""

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench_kernels.contract import PagedBatch
from workbench_kernels.reference import gather_pages

# Queries per call, which bounds the mask.
_QUERY_BLOCK = 1024


def prefill(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, batch: PagedBatch, scale: float, out: Tensor
) -> None:
    """Fill the rows of `out` after the decodes. Lengths come from the host: no graph may capture this."""
    kv_heads = k_cache.shape[1]
    # SDPA's memory-efficient kernel needs as many query heads as KV heads. So the members of a group go on
    # the batch axis, along which keys and values repeat with a stride of zero.
    queries, results = (x.unflatten(1, (kv_heads, -1)).permute(2, 1, 0, 3) for x in (q, out))
    for index in range(batch.num_decodes, len(batch.host_context_lens)):
        first, last = batch.host_query_starts[index : index + 2]
        length, pages = batch.host_context_lens[index], batch.block_table[index]
        keys, values = (
            gather_pages(cache, pages, length).expand(len(queries), -1, -1, -1)
            for cache in (k_cache, v_cache)
        )
        for start in range(first, last, _QUERY_BLOCK):
            stop = min(start + _QUERY_BLOCK, last)
            seen = length - (last - stop)
            columns = torch.arange(seen, device=q.device)
            results[:, :, start:stop] = F.scaled_dot_product_attention(
                queries[:, :, start:stop],
                keys[:, :, :seen],
                values[:, :, :seen],
                attn_mask=columns <= columns[start - stop :, None],
                scale=scale,
            )
