"""Causal attention over the paged cache, with the taps that need attention probabilities."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.layers.step import Step, Tapped
from workbench.taps import Knockout
from workbench_kernels.reference import gather_pages

# Probabilities are computed a few rows at a time, never as the full matrix.
_ELEMENTS_AT_ONCE = 2**22


def rows_at_once(heads: int, keys: int) -> int:
    return max(1, _ELEMENTS_AT_ONCE // (heads * keys))


def attend(q: Tensor, k: Tensor, v: Tensor, layer: int, step: Step) -> Tensor:
    """Cache k and v, then attend. q and the result: [tokens, heads, head_dim]."""
    k_cache, v_cache = step.cache[layer]
    step.ops.write_kv(k, v, k_cache, v_cache, step.slots)
    out = step.ops.paged_attention(q, k_cache, v_cache, step.batch, q.shape[-1] ** -0.5)
    for entry in step.tapped:
        if "pattern" in entry.tapper.sites:
            _tap_pattern(q[entry.rows], out[entry.rows], layer, step, entry)
            out = entry.tapper.mixed("pattern", layer, out, v, entry.indices, [len(v)])
    return out


def _tap_pattern(q: Tensor, out: Tensor, layer: int, step: Step, entry: Tapped) -> None:
    """Redo the rows of `out` that a knockout changes, in place, and record the rows that captures want."""
    k_cache, v_cache = step.cache[layer]
    pages = step.batch.block_table[entry.sequence]
    length, scale = int(entry.indices[-1]) + 1, q.shape[-1] ** -0.5
    at_once = rows_at_once(q.shape[1], length)
    knockouts = entry.tapper.knockouts(layer)

    def probabilities(rows: np.ndarray) -> Tensor:
        queries, indices = q[torch.from_numpy(rows)], entry.indices[rows]
        if knockouts:
            return _knocked_out(queries, gather_pages(k_cache, pages, length), indices, knockouts)
        on_device = torch.from_numpy(indices).to(q.device, torch.int32)
        return step.ops.attention_rows(queries, k_cache, pages, on_device, length, scale)

    if knockouts:
        changed = np.unique(np.concatenate([tap.rows_among(entry.indices) for tap in knockouts]))
        values = gather_pages(v_cache, pages, length).float()
        for start in range(0, len(changed), at_once):
            rows = changed[start : start + at_once]
            grouped = probabilities(rows).unflatten(1, (len(values), -1))
            mixed = torch.einsum("rkgn,knd->rkgd", grouped, values)
            out[torch.from_numpy(rows)] = mixed.flatten(1, 2).to(out.dtype)
    for capture, rows in entry.tapper.wanted_rows("pattern", layer, entry.indices, at_once):
        entry.tapper.record(capture, layer, probabilities(rows), entry.indices[rows])


def _knocked_out(q: Tensor, keys: Tensor, indices: np.ndarray, knockouts: Sequence[Knockout]) -> Tensor:
    """Probabilities [rows, heads, length] with some keys hidden. keys: [kv_heads, length, head_dim]."""
    heads, length = q.shape[1], keys.shape[1]
    hidden = np.repeat((np.arange(length) > indices[:, None])[:, None], heads, axis=1)
    for tap in knockouts:
        chosen_heads = np.arange(heads) if tap.heads is None else np.array(tap.heads)
        hidden[np.ix_(tap.rows_among(indices), chosen_heads, tap.keys[tap.keys < length])] = True
    hidden[np.arange(len(indices)), :, indices] = False
    grouped = q.float().unflatten(1, (len(keys), -1))
    scores = torch.einsum("rkgd,knd->rkgn", grouped, keys.float()).flatten(1, 2) * q.shape[-1] ** -0.5
    return scores.masked_fill_(torch.from_numpy(hidden).to(q.device), -torch.inf).softmax(-1)
