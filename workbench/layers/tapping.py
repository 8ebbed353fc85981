"""Carry out one request's taps on the rows that pass a site."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.errors import InputError
from workbench.layers.recurrent.delta_trace import DeltaTrace
from workbench.taps import Capture, Edit, Knockout, Recording, Tap


class Tapper:
    """A request's taps, and what they have recorded so far.

    An edit that raises sets `error` and lets the step go on, since other requests share it.
    """

    def __init__(self, taps: Iterable[Tap]) -> None:
        self.taps = tuple(taps)
        self.sites = frozenset(tap.site for tap in self.taps)
        self.error: BaseException | None = None
        self.traces: dict[int, DeltaTrace] = {}  # what its taps on "pattern" keep of each recurrent layer
        self._stores: dict[Capture, dict[int, _Store]] = {
            tap: {} for tap in self.taps if isinstance(tap, Capture)
        }

    def clear(self) -> None:
        """Forget what has been recorded, pooled sums included."""
        self.error = None
        for capture, stores in self._stores.items():
            stores.clear()
            if capture.into is not None:
                capture.into.zero_()

    def at(self, site: str, layer: int, media: int = 0) -> list[Tap]:
        if site not in self.sites or self.error is not None:
            return []
        return [
            tap
            for tap in self.taps
            if tap.site == site and tap.covers(layer) and (tap.media == media or not tap.in_vision)
        ]

    def apply(self, site: str, layer: int, x: Tensor, indices: np.ndarray, media: int = 0) -> Tensor:
        """Edit, then capture. Row r of x is token indices[r]. Returns x itself if nothing was edited."""
        taps = self.at(site, layer, media)
        for tap in taps:
            if isinstance(tap, Edit) and len(rows := tap.rows_among(indices)):
                x = self._edit(tap, layer, x, rows, indices[rows])
        for tap in taps:
            if isinstance(tap, Capture) and len(rows := tap.rows_among(indices)):
                self.record(tap, layer, x[torch.from_numpy(rows)], indices[rows])
        return x

    def mixed(
        self,
        site: str,
        layer: int,
        out: Tensor,
        values: Tensor,
        indices: np.ndarray,
        lengths: Sequence[int],
        media: int = 0,
    ) -> Tensor:
        """Attention has mixed `values` into `out`, within runs of these lengths. Returns the `out` to use.

        The probabilities are never stored, so a pass for gradients takes theirs from this place.
        """
        return out

    def knockouts(self, layer: int) -> list[Knockout]:
        return [tap for tap in self.at("pattern", layer) if isinstance(tap, Knockout)]

    def wanted_rows(
        self, site: str, layer: int, indices: np.ndarray, at_once: int, media: int = 0
    ) -> Iterator[tuple[Capture, np.ndarray]]:
        """For a site that is computed only on demand: each capture with its rows, a few at a time."""
        for tap in self.at(site, layer, media):
            if isinstance(tap, Capture):
                rows = tap.rows_among(indices)
                for start in range(0, len(rows), at_once):
                    yield tap, rows[start : start + at_once]

    def record(self, capture: Capture, layer: int, values: Tensor, indices: np.ndarray) -> None:
        """Keep `values`, which the caller must not change afterwards."""
        if capture.bins is not None:
            values = _binned(magnitudes(values), capture.bins)
        into = None if capture.into is None else capture.into[layer, : values.shape[1]]
        self._stores[capture].setdefault(layer, _Store(capture.pool, into)).add(values, indices)

    def recordings(self) -> dict[Capture, Recording]:
        self.traces.clear()
        found = {}
        for capture, stores in self._stores.items():
            tokens = next((np.flatnonzero(store.seen) for store in stores.values()), np.arange(0))
            found[capture] = Recording(tokens, {layer: store.take() for layer, store in stores.items()})
        return found

    def _edit(self, edit: Edit, layer: int, x: Tensor, rows: np.ndarray, indices: np.ndarray) -> Tensor:
        chosen = torch.from_numpy(rows).to(x.device)
        old = x[chosen]
        try:
            new = edit.function(old, layer, indices)
            new = old if new is None else new
            if not isinstance(new, Tensor) or new.shape != old.shape:
                got = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
                raise InputError(
                    f"An edit at {edit.site!r} returned {got}: return a tensor of shape "
                    f"{tuple(old.shape)}, or None after changing its argument in place."
                )
            return x.index_copy(0, chosen, new.to(x))
        except BaseException as error:
            self.error = error
            return x


def magnitudes(rows: Tensor) -> Tensor:
    """Each key's share of a row's absolute weights. A softmax's row, or one of zeros, stays as it is."""
    sizes = rows.abs()
    return sizes.div_(sizes.sum(-1, keepdim=True).clamp_min_(torch.finfo(sizes.dtype).tiny))


def _binned(rows: Tensor, bins: np.ndarray) -> Tensor:
    columns = torch.from_numpy(bins[: rows.shape[-1]] + 1).to(rows.device)
    sums = rows.new_zeros(*rows.shape[:-1], int(bins.max()) + 2)
    return sums.index_add_(-1, columns, rows[..., : len(columns)])[..., 1:]


class _Store:
    """One capture's rows at one layer. A token counts once, so recomputation does not show."""

    def __init__(self, pool: str | None, into: Tensor | None) -> None:
        self.pool = pool
        self.seen = np.zeros(0, dtype=bool)
        self.pieces: list[tuple[np.ndarray, Tensor]] = []
        self.pooled = into

    def add(self, values: Tensor, indices: np.ndarray) -> None:
        self.seen = np.pad(self.seen, (0, max(0, indices.max() + 1 - len(self.seen))))
        fresh = np.flatnonzero(~self.seen[indices])
        if not len(fresh):
            return
        if len(fresh) < len(indices):
            values, indices = values[torch.from_numpy(fresh)], indices[fresh]
        self.seen[indices] = True
        values = values.float()
        if self.pool is None:
            self.pieces.append((indices, values.cpu()))
            return
        new = (values.sum(0) if self.pool == "mean" else values.amax(0)).cpu()
        if self.pool == "mean" and self.pooled is not None and new.shape[-1] <= self.pooled.shape[-1]:
            self.pooled[..., : new.shape[-1]] += new
            return
        if self.pooled is not None:
            # Attention rows grow longer as the sequence does.
            width = max(new.shape[-1], self.pooled.shape[-1])
            old, new = (F.pad(part, (0, width - part.shape[-1])) for part in (self.pooled, new))
            new = old + new if self.pool == "mean" else torch.maximum(old, new)
        self.pooled = new

    def take(self) -> Tensor:
        """The rows in token order. The pieces are let go, so that they are never held twice."""
        count = int(self.seen.sum())
        if self.pooled is not None:
            pooled, self.pooled = self.pooled, None
            return pooled.div_(count) if self.pool == "mean" else pooled
        rank = np.cumsum(self.seen) - 1
        widest = max((values.shape[1:] for _, values in self.pieces), key=lambda shape: shape[-1])
        whole = torch.zeros(count, *widest, dtype=torch.float32)
        while self.pieces:
            indices, values = self.pieces.pop()
            whole[torch.from_numpy(rank[indices]), ..., : values.shape[-1]] = values
        return whole
