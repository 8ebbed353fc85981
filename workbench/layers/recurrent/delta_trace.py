"""Rows and knockouts in a gated delta net, whose state keeps no keys to compute them from.

A tapped sequence is watched from its first token. For rows, its keys and gates are kept on the host. For each
combination of knockouts, a second state is run, which skips the hidden tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.taps import Capture, Knockout
from workbench_kernels import Ops, PagedBatch
from workbench_kernels.contract import L2_EPS

if TYPE_CHECKING:
    from workbench.layers.tapping import Tapper

# A token whose a and b are this low neither decays the state nor writes to it, to float32's precision.
_SHUT = -60.0


@dataclass(frozen=True)
class DeltaTokens:
    """What the delta rule reads of some tokens, with the shapes that `Ops.delta_rule` takes."""

    q: Tensor
    k: Tensor
    v: Tensor
    a: Tensor
    b: Tensor
    a_log: Tensor
    dt_bias: Tensor

    def __getitem__(self, rows: slice | Tensor) -> DeltaTokens:
        return replace(self, q=self.q[rows], k=self.k[rows], v=self.v[rows], a=self.a[rows], b=self.b[rows])


@dataclass(frozen=True)
class Convolved:
    """A chunk on both sides of the convolution, before any edit. x and out: [tokens, channels]."""

    x: Tensor
    out: Tensor
    weight: Tensor  # [taps, channels]


class DeltaTrace:
    """One sequence in one layer."""

    def __init__(self, knockouts: Sequence[Knockout], heads: int) -> None:
        self._knockouts = knockouts
        self._heads = np.array([np.isin(range(heads), tap.heads or range(heads)) for tap in knockouts], bool)
        self._heads = self._heads.reshape(len(knockouts), heads)
        self._branches = {
            active: _Branch([tap for tap, on in zip(knockouts, active) if on])
            for active in self._combinations()
        }

    def follow(
        self,
        tapper: Tapper,
        layer: int,
        indices: np.ndarray,
        tokens: DeltaTokens,
        convolved: Convolved,
        out: Tensor,
        ops: Ops,
        rows_at_once: int,
    ) -> None:
        """Take in the next chunk. Apply the knockouts to `out`, in place, and record the rows wanted."""
        active = self._among(indices)[:, :, None] & self._heads[:, None]
        end = max((tap.end for tap in tapper.at("pattern", layer) if isinstance(tap, Capture)), default=0)
        readers = {}  # of each branch: bool [tokens, heads, 1]
        for combination, branch in self._branches.items():
            reads = (active == np.array(combination, bool)[:, None, None]).all(0)
            readers[branch] = torch.from_numpy(reads).to(out.device)[..., None]
            if (changed := branch.advance(tokens, convolved, indices, ops, indices[0] < end)) is not None:
                out.copy_(torch.where(readers[branch], changed, out))
        for capture, rows in tapper.wanted_rows("pattern", layer, indices, rows_at_once):
            chosen = torch.from_numpy(rows).to(out.device)
            parts = [
                reads[chosen] * branch.rows(chosen, indices[rows], ops) for branch, reads in readers.items()
            ]
            tapper.record(capture, layer, sum(parts[1:], parts[0]), indices[rows])
        for branch in self._branches.values():
            branch.end_chunk(keep_history=indices[-1] + 1 < end)

    def _among(self, indices: np.ndarray) -> np.ndarray:
        """bool [knockouts, tokens]: which apply to each as a query."""
        among = np.zeros((len(self._knockouts), len(indices)), bool)
        for row, tap in zip(among, self._knockouts):
            row[tap.rows_among(indices)] = True
        return among

    def _combinations(self) -> list[tuple[bool, ...]]:
        """Each set of knockouts that some query and head is under."""
        edges = [np.zeros(1, int)]
        for tokens in (tap.tokens for tap in self._knockouts if tap.tokens is not None and len(tap.tokens)):
            gaps = np.flatnonzero(np.diff(tokens) > 1)
            edges += [tokens[:1], tokens[gaps] + 1, tokens[gaps + 1], tokens[-1:] + 1]
        by_token = self._among(np.unique(np.concatenate(edges))).T
        return sorted({tuple((token & head).tolist()) for token in by_token for head in self._heads.T})


class _Branch:
    """The sequence as the queries under some knockouts see it. With none, it is the sequence itself."""

    def __init__(self, knockouts: Sequence[Knockout]) -> None:
        self._hidden_keys = np.concatenate([tap.keys for tap in knockouts]) if knockouts else None
        self._history: list[tuple[Tensor, ...]] = []  # k, a and b of each chunk
        self._window: Tensor | None = None
        self._state: Tensor | None = None
        self._chunk: tuple[DeltaTokens, Tensor | None] | None = None  # and which of them are hidden, if any

    def advance(
        self, tokens: DeltaTokens, convolved: Convolved, indices: np.ndarray, ops: Ops, remember: bool
    ) -> Tensor | None:
        """The delta rule's result in this branch, or None if that is the layer's own."""
        written, hidden, out = tokens, None, None
        if self._hidden_keys is not None:
            on_host = np.isin(indices, self._hidden_keys)
            mask = torch.from_numpy(on_host).to(tokens.a.device)[:, None]
            tokens = self._convolve(tokens, convolved, mask)
            written = replace(
                tokens, a=tokens.a.masked_fill(mask, _SHUT), b=tokens.b.masked_fill(mask, _SHUT)
            )
            if self._state is None:
                shape = (1, tokens.v.shape[1], tokens.k.shape[2], tokens.v.shape[2])
                self._state = tokens.v.new_zeros(shape, dtype=torch.float32)
            if on_host.any():
                hidden = mask[..., None]
                by_key = _delta_rule(replace(written, q=written.k), self._state.clone(), indices, ops)
            out = _delta_rule(written, self._state, indices, ops)
            if hidden is not None:
                out = torch.where(hidden, _seeing_itself(tokens, out, by_key, tokens.v).to(out.dtype), out)
        if remember:
            self._history.append(tuple(x.to("cpu", copy=True) for x in (written.k, written.a, written.b)))
        self._chunk = tokens, hidden
        return out

    def rows(self, chosen: Tensor, indices: np.ndarray, ops: Ops) -> Tensor:
        """float32 [chosen tokens of this chunk, heads, keys so far]."""
        assert self._chunk is not None
        tokens, hidden = self._chunk[0][chosen], self._chunk[1]
        if len(self._history) > 1:
            self._history = [tuple(torch.cat(parts) for parts in zip(*self._history))]
        k, a, b = (x.to(chosen.device) for x in self._history[0])
        at = torch.from_numpy(indices).to(chosen.device)
        rows = ops.delta_rows(tokens.q, k, a, b, tokens.a_log, tokens.dt_bias, at.int())
        if hidden is None:
            return rows
        by_key = ops.delta_rows(tokens.k, k, a, b, tokens.a_log, tokens.dt_bias, at.int())
        own = F.one_hot(at, rows.shape[2])[:, None]
        return torch.where(hidden[chosen], _seeing_itself(tokens, rows, by_key, own), rows)

    def end_chunk(self, keep_history: bool) -> None:
        self._chunk = None
        if not keep_history:
            self._history = []

    def _convolve(self, tokens: DeltaTokens, convolved: Convolved, hidden: Tensor) -> DeltaTokens:
        """Again, with zeros for the hidden tokens before each one. What an edit has changed is kept."""
        x, weight = convolved.x.float(), convolved.weight.float()
        earlier = x.new_zeros(len(weight) - 1, x.shape[1]) if self._window is None else self._window
        window = torch.cat([earlier, x.masked_fill(hidden, 0)])
        self._window = window[len(x) :].clone()
        sums = sum((window[tap : tap + len(x)] * weight[tap] for tap in range(len(earlier))), x * weight[-1])
        given = tokens.q, tokens.k, tokens.v
        tapped = torch.cat([part.flatten(1) for part in given], 1)
        mixed = torch.where(tapped == convolved.out, (sums * _sigmoid(sums)).to(tapped.dtype), tapped)
        parts = mixed.split([part[0].numel() for part in given], 1)
        q, k, v = (new.unflatten(1, old.shape[1:]) for new, old in zip(parts, given))
        return replace(tokens, q=q, k=k, v=v)


def _delta_rule(t: DeltaTokens, state: Tensor, indices: np.ndarray, ops: Ops) -> Tensor:
    count, length = len(indices), int(indices[-1]) + 1
    ints = torch.tensor([0, count, length], dtype=torch.int32, device=state.device)
    batch = PagedBatch(ints.new_empty(1, 0), ints[:2], ints[2:], (0, count), (length,), int(count == 1))
    return ops.delta_rule(t.q, t.k, t.v, t.a, t.b, t.a_log, t.dt_bias, state, ints[:1], batch)


def _seeing_itself(t: DeltaTokens, by_query: Tensor, by_key: Tensor, own: Tensor) -> Tensor:
    """One step of the delta rule that is read and then thrown away, as a hidden token still sees itself.

    `by_query` and `by_key` are what the state gives for q and for k as the query, and `own` is the token's
    value. The step is linear in these, so they may be rows of weights as well.
    """
    q, k = (x * (_sum(x.square())[..., None] + L2_EPS).rsqrt() for x in (t.q.float(), t.k.float()))
    overlap = _sum(q * k).repeat_interleave(t.b.shape[1] // k.shape[1], 1)
    write = (_sigmoid(t.b.float()) * overlap)[..., None]
    decay = (-t.a_log.exp() * _softplus(t.a.float() + t.dt_bias)).exp()[..., None]
    return decay * (by_query - write * by_key) + write * k.shape[2] ** -0.5 * own


# torch's own forms of these three round a token by its place in a chunk, or by the size of the chunk.


def _softplus(x: Tensor) -> Tensor:
    return torch.maximum(x, x.new_zeros(())) + (-x.abs()).exp().log1p()


def _sigmoid(x: Tensor) -> Tensor:
    return (-_softplus(-x)).exp()


def _sum(x: Tensor) -> Tensor:
    """Along the last axis, by halves."""
    while x.shape[-1] > 1:
        x = torch.add(*F.pad(x, (0, x.shape[-1] % 2)).chunk(2, -1))
    return x[..., 0]
