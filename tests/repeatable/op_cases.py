"""Each op gives a token the same bits in any call. A CPU, Triton's interpreter and a card run these."""

import random
from itertools import pairwise

import torch

from workbench_kernels import PagedBatch, Segments
from workbench_kernels.samples import Samples


def assert_rows_ignore_their_batch(function, x, sizes):
    """Slices of these sizes, from seeded places, against the whole."""
    whole, rng = function(x), random.Random(0)
    for size in sizes:
        start = rng.randint(0, len(x) - size)
        assert torch.equal(function(x[start : start + size]), whole[start : start + size]), size


def assert_attention_ignores_chunks(ops, s, cuts):
    """A prompt at once, against its chunks as the sequences of one step. Those of one token come first."""
    q, k_cache, v_cache, batch, scale = s.paged_attention([(cuts[-1], cuts[-1])])
    whole = ops.paged_attention(q, k_cache, v_cache, batch, scale)
    chunks = sorted(pairwise(cuts), key=lambda chunk: chunk[1] - chunk[0])
    rows = torch.cat([torch.arange(*chunk, device=s.device) for chunk in chunks])
    table = batch.block_table.repeat(len(chunks), 1)
    pieces = s._batch(table, [(stop - start, stop) for start, stop in chunks])
    assert pieces.num_decodes
    assert torch.equal(ops.paged_attention(q[rows], k_cache, v_cache, pieces, scale), whole[rows])


def assert_segments_ignore_each_other(ops, s, lengths):
    *qkv, segments, scale = s.varlen_attention(lengths)
    whole = ops.varlen_attention(*qkv, segments, scale)
    for *own, expected in zip(*(x.split(lengths) for x in (*qkv, whole))):
        assert torch.equal(
            ops.varlen_attention(*own, Segments.of([len(expected)], s.device), scale), expected
        )


def assert_delta_rule_ignores_chunks(ops, s, cuts):
    s = Samples(s.device, s.dtype, 2, 1, 16)
    *tokens, a_log, dt_bias, state, slots, batch = s.delta_rule([(cuts[-1], cuts[-1])])
    whole = ops.delta_rule(*tokens, a_log, dt_bias, state.clone(), slots, batch)
    for start, stop in pairwise(cuts):
        count, ints = stop - start, torch.tensor([0, stop - start, stop], dtype=torch.int32, device=s.device)
        piece = PagedBatch(batch.block_table, ints[:2], ints[2:], (0, count), (stop,), int(count == 1))
        out = ops.delta_rule(*(x[start:stop] for x in tokens), a_log, dt_bias, state, slots, piece)
        assert torch.equal(out, whole[start:stop])
