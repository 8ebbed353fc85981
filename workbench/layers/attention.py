"""Causal attention over the paged cache, with the taps that need attention probabilities."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.layers.attention_rule import CAUSAL, AttentionRule
from workbench.layers.step import Step, Tapped
from workbench.taps import Knockout
from workbench_kernels import PAGE_SIZE, Ops
from workbench_kernels.reference import gather_pages

# Probabilities are computed a few rows at a time, never as the full matrix.
_ELEMENTS_AT_ONCE = 2**22
_KEY_BLOCK = 256


def rows_at_once(heads: int, keys: int) -> int:
    return max(1, _ELEMENTS_AT_ONCE // (heads * keys))


def head_products(a: Tensor, b: Tensor, ops: Ops) -> Tensor:
    """a @ b.mT, for float32 [heads, rows, size] and [heads, columns, size]."""
    if not ops.batch_invariant:
        return a @ b.mT
    return torch.stack([ops.linear(x, y, None) for x, y in zip(a.contiguous(), b.contiguous())])


def attend(q: Tensor, k: Tensor, v: Tensor, layer: int, step: Step, rule: AttentionRule = CAUSAL) -> Tensor:
    """Cache k and v, then attend. q and the result: [tokens, heads, head_dim]."""
    k_cache, v_cache = step.cache[layer]
    step.ops.write_kv(k, v, k_cache, v_cache, step.slots)
    out = step.ops.paged_attention(q, k_cache, v_cache, step.batch, rule.scale_for(q.shape[-1]))
    if step.stretches or rule.window is not None or rule.softcap is not None:
        out = _redo_unusual_rows(q, out, layer, step, rule)
    for entry in step.tapped:
        if "pattern" in entry.tapper.sites:
            _tap_pattern(q[entry.rows], out[entry.rows], layer, step, entry, rule)
            out = entry.tapper.mixed("pattern", layer, out, v, entry.indices, [len(v)])
    return out


def _redo_unusual_rows(q: Tensor, out: Tensor, layer: int, step: Step, rule: AttentionRule) -> Tensor:
    """`out` with the rows replaced that do not attend in the plain causal way."""
    batch, places, redone = step.batch, [], []
    for sequence, length in enumerate(batch.host_context_lens):
        first, last = batch.host_query_starts[sequence : sequence + 2]
        indices = np.arange(length - (last - first), length)
        stretches = step.stretches[sequence] if step.stretches else ()
        if not len(changed := np.flatnonzero(rule.unusual(indices, stretches))):
            continue
        page = rule.first_key(int(indices[changed[0]]), stretches) // PAGE_SIZE
        seen, pages = np.arange(page * PAGE_SIZE, length), batch.block_table[sequence, page:]
        keys, values = (gather_pages(cache, pages, len(seen)).float() for cache in step.cache[layer])
        at_once = rows_at_once(q.shape[1], len(seen))
        for rows in np.split(changed, range(at_once, len(changed), at_once)):
            hidden = ~rule.visible(indices[rows], seen, stretches)[:, None]
            places.append(torch.from_numpy(rows + first).to(q.device))
            redone.append(_mix(rule.probabilities(q[places[-1]], keys, hidden), values))
    return out.index_copy(0, torch.cat(places), torch.cat(redone).to(out.dtype)) if places else out


def _mix(probabilities: Tensor, values: Tensor) -> Tensor:
    """[rows, heads, length] and [kv_heads, length, head_dim] to [rows, heads, head_dim]."""
    return torch.einsum("rkgn,knd->rkgd", probabilities.unflatten(1, (len(values), -1)), values).flatten(1, 2)


def _tap_pattern(q: Tensor, out: Tensor, layer: int, step: Step, entry: Tapped, rule: AttentionRule) -> None:
    """Redo the rows of `out` that a knockout changes, in place, and record the rows that captures want."""
    k_cache, v_cache = step.cache[layer]
    pages = step.batch.block_table[entry.sequence]
    length, scale = int(entry.indices[-1]) + 1, rule.scale_for(q.shape[-1])
    stretches = step.stretches[entry.sequence] if step.stretches else ()
    at_once = rows_at_once(q.shape[1], length)
    knockouts = entry.tapper.knockouts(layer)

    def probabilities(rows: np.ndarray) -> Tensor:
        queries, indices = q[torch.from_numpy(rows)], entry.indices[rows]
        if knockouts or rule.unusual(indices, stretches).any():
            hidden = ~rule.visible(indices, np.arange(length), stretches)[:, None]
            hidden = knocked_out(hidden.repeat(q.shape[1], 1), indices, knockouts) if knockouts else hidden
            return rule.probabilities(queries, gather_pages(k_cache, pages, length), hidden)
        on_device = torch.from_numpy(indices).to(q.device, torch.int32)
        return step.ops.attention_rows(queries, k_cache, pages, on_device, length, scale)

    if knockouts:
        changed = np.unique(np.concatenate([tap.rows_among(entry.indices) for tap in knockouts]))
        values = gather_pages(v_cache, pages, length).float()
        if step.ops.batch_invariant:
            keys = gather_pages(k_cache, pages, length).float()
            _knock_out_in_one_order(q, keys, values, out, changed, entry.indices, knockouts, scale, step.ops)
        else:
            for start in range(0, len(changed), at_once):
                rows = changed[start : start + at_once]
                out[torch.from_numpy(rows)] = _mix(probabilities(rows), values).to(out.dtype)
    for capture, rows in entry.tapper.wanted_rows("pattern", layer, entry.indices, at_once):
        entry.tapper.record(capture, layer, probabilities(rows), entry.indices[rows])


def _knock_out_in_one_order(
    q: Tensor, keys: Tensor, values: Tensor, out: Tensor, changed: np.ndarray, indices: np.ndarray,
    knockouts: Sequence[Knockout], scale: float, ops: Ops,
) -> None:  # fmt: skip
    """Redo the `changed` rows of `out`. A row's sums run to the end of its block of keys, in any chunk."""
    heads, kv_heads, ends = q.shape[1], len(keys), (indices[changed] // _KEY_BLOCK + 1) * _KEY_BLOCK
    for end in np.unique(ends).tolist():
        k, v = (F.pad(x, (0, 0, 0, end - x.shape[1])) for x in (keys, values))  # which may also cut them
        in_block, at_once, v = changed[ends == end], rows_at_once(heads, end), v.mT.contiguous()
        for rows in np.split(in_block, range(at_once, len(in_block), at_once)):
            later = (np.arange(end) > indices[rows, None, None]).repeat(heads, 1)
            hidden = torch.from_numpy(knocked_out(later, indices[rows], knockouts)).to(q.device)
            queries = q[torch.from_numpy(rows)].float().transpose(0, 1).reshape(kv_heads, -1, q.shape[2])
            scores = head_products(queries, k, ops).view(heads, len(rows), end) * scale
            scores.masked_fill_(hidden.transpose(0, 1), -torch.inf)
            weights = ops.log_softmax(scores.view(-1, end)).exp_().view(kv_heads, -1, end)
            mixed = head_products(weights, v, ops).view(heads, len(rows), -1)
            out[torch.from_numpy(rows)] = mixed.transpose(0, 1).to(out.dtype)


def knocked_out(hidden: np.ndarray, indices: np.ndarray, knockouts: Sequence[Knockout]) -> np.ndarray:
    """`hidden`, bool [rows, heads, length], with the knockouts' keys hidden too."""
    _, heads, length = hidden.shape
    for tap in knockouts:
        chosen_heads = np.arange(heads) if tap.heads is None else np.array(tap.heads)
        hidden[np.ix_(tap.rows_among(indices), chosen_heads, tap.keys[tap.keys < length])] = True
    hidden[np.arange(len(indices)), :, indices] = False
    return hidden
