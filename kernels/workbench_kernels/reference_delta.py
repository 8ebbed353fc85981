"""The gated delta net's ops in plain torch. contract.py says how a sequence finds its state."""

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench_kernels.contract import L2_EPS, PagedBatch

_CHUNK = 64


def _sequences(state: Tensor, slots: Tensor, batch: PagedBatch) -> list[tuple[slice, Tensor, Tensor]]:
    """Each sequence's tokens, its slot as an index, and a copy of the state that it starts from."""
    found = []
    for index, length in enumerate(batch.host_context_lens):
        first, last = batch.host_query_starts[index : index + 2]
        slot = slots[index : index + 1].long()
        start = state.new_zeros(state.shape[1:]) if length == last - first else state[slot][0]
        found.append((slice(first, last), slot, start))
    return found


def causal_conv(x: Tensor, weight: Tensor, state: Tensor, slots: Tensor, batch: PagedBatch) -> Tensor:
    """SiLU of a depthwise convolution over each sequence's tokens. Updates `state`.

    x and the result: [tokens, channels]. weight: contiguous [taps, channels], whose last tap meets the
    current token. state: contiguous [slots, taps - 1, channels], the latest rows of x, oldest first.
    """
    parts = []
    for tokens, slot, earlier in _sequences(state, slots, batch):
        rows, count = torch.cat([earlier, x[tokens]]), tokens.stop - tokens.start
        sums = sum(rows[tap : tap + count].float() * weight[tap].float() for tap in range(len(weight)))
        parts.append(F.silu(torch.as_tensor(sums)).to(x.dtype))
        state[slot] = rows[count:]
    return torch.cat(parts)


def _unit(x: Tensor, heads: int) -> Tensor:
    """Queries or keys at length one, as float32 [value heads, tokens, key_dim]."""
    wide = x.float()
    unit = wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + L2_EPS)
    return unit.repeat_interleave(heads // x.shape[1], 1).transpose(0, 1)


def _gates(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """The log of the decay, and beta, each as float32 [value heads, tokens, 1]."""
    log_decay = -a_log.exp() * F.softplus(a.float() + dt_bias)
    return log_decay.T[..., None], b.float().sigmoid().T[..., None]


def _decays(log_decay: Tensor) -> Tensor:
    """[heads, i, j]: what is left at token i of a write at token j, and zero where j is later.

    Each entry sums its own tokens. A difference of running sums would lose digits after a strong decay.
    """
    return log_decay.expand(-1, -1, log_decay.shape[1]).tril(-1).cumsum(1).exp().tril()


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor,
    state: Tensor, slots: Tensor, batch: PagedBatch,
) -> Tensor:  # fmt: skip
    """The gated delta rule over each sequence's tokens. Updates `state`.

    q, k: [tokens, key_heads, key_dim], as the convolution gives them. v and the result: [tokens, heads,
    value_dim]. a, b: [tokens, heads], as projected. a_log, dt_bias: float32 [heads]. state: contiguous
    float32 [slots, heads, key_dim, value_dim]. Head h reads key head h // (heads / key_heads).

    q and k are scaled to length one, and q then by key_dim ** -0.5. With a head's state S, a token does

        S = S * exp(-exp(a_log) * softplus(a + dt_bias))
        S = S + outer(k, sigmoid(b) * (v - k @ S))
        result = q @ S

    So a token whose b is -inf writes nothing. The code below solves for a chunk of tokens at a time.
    """
    heads, parts = v.shape[1], []
    for tokens, slot, memory in _sequences(state, slots, batch):
        for start in range(tokens.start, tokens.stop, _CHUNK):
            chunk = slice(start, min(start + _CHUNK, tokens.stop))
            queries, keys = _unit(q[chunk], heads) * q.shape[2] ** -0.5, _unit(k[chunk], heads)
            log_decay, beta = _gates(a[chunk], b[chunk], a_log, dt_bias)
            between, since_start = _decays(log_decay), log_decay.cumsum(1).exp()
            errors = beta * (v[chunk].float().transpose(0, 1) - since_start * (keys @ memory))
            overlaps = (beta * (keys @ keys.mT) * between).tril(-1)
            writes = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
            out = since_start * (queries @ memory) + (queries @ keys.mT * between) @ writes
            memory = since_start[:, -1:] * memory + (between[:, -1:].mT * keys).mT @ writes
            parts.append(out.transpose(0, 1).to(v.dtype))
        state[slot] = memory
    return torch.cat(parts).contiguous()


def delta_rows(
    q: Tensor, k: Tensor, a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor, indices: Tensor
) -> Tensor:
    """The signed weights that some queries give to their sequence's values: float32 [rows, heads, length].

    q: [rows, key_heads, key_dim]. k, a, b: as `delta_rule` takes them, for the sequence's first `length`
    tokens. indices: int32 [rows], each below `length`: row r is the query of token indices[r], and is zero
    after it. A row times the values is that token's result in `delta_rule`.

    From the query's token back to the first, with r starting as the scaled query, token j does

        weight[j] = beta[j] * (k[j] @ r)
        r = decay[j] * (r - weight[j] * k[j])
    """
    length, heads = a.shape
    queries = (_unit(q, heads) * q.shape[2] ** -0.5).mT
    carried, parts = torch.zeros_like(queries), []
    for start in reversed(range(0, length, _CHUNK)):
        chunk = slice(start, min(start + _CHUNK, length))
        keys = _unit(k[chunk], heads)
        log_decay, beta = _gates(a[chunk], b[chunk], a_log, dt_bias)
        between, since_start = _decays(log_decay), log_decay.cumsum(1).exp()
        # This is the transpose of a chunk of `delta_rule`. A query enters at its own token.
        enters = (torch.arange(chunk.start, chunk.stop, device=q.device)[:, None] == indices).float()
        reads = (keys @ queries) * (between.mT @ enters) + (between[:, -1:].mT * keys) @ carried
        overlaps = (beta * (keys @ keys.mT) * between).tril(-1)
        weights = beta * torch.linalg.solve_triangular(overlaps.mT, reads, upper=True, unitriangular=True)
        carried = since_start[:, -1:] * carried + queries * (since_start.mT @ enters)
        carried = carried - (since_start * keys).mT @ weights
        parts.append(weights.permute(2, 0, 1))
    return torch.cat(parts[::-1], dim=2).contiguous()
