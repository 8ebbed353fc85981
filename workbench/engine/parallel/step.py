"""One decoder pass as a rank sees it. Taps run on rank 0 and see whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from workbench.engine.parallel.group import Group
from workbench.layers.attention import rows_at_once
from workbench.layers.linear import Projection
from workbench.layers.state import recurrent_layers
from workbench.layers.step import Step, Tapped
from workbench.layers.tapping import Tapper
from workbench.layers.weights.shard_range import ShardRange
from workbench.models.model import Model
from workbench.models.shards import Shard
from workbench.taps import Capture, Edit, Knockout, Tap

# The sites whose second axis is divided among ranks, with the field of `Shard` that says how.
_SHARDED = {
    **dict.fromkeys(("q", "head_out"), "heads"),
    **dict.fromkeys(("k", "v"), "kv_heads"),
    "mlp_act": "neurons",
    "delta_out": "delta_value_heads",
}
_SHARDED_IN_DELTA_NETS = _SHARDED | {
    **dict.fromkeys(("q", "k"), "delta_key_heads"),
    **dict.fromkeys(("v", "head_out"), "delta_value_heads"),
}


@dataclass(frozen=True)
class TapPlan:
    """What every rank must know of a step's taps to make the same collectives. It holds none of the user's
    code, and does not change when an edit fails midway.
    """

    watched: frozenset[tuple[str, int]]  # sites and layers
    edited: frozenset[tuple[str, int]]
    patterns: tuple[Tapped, ...]  # with plain copies of the taps on attention probabilities

    @classmethod
    def of(cls, tapped: Sequence[Tapped], layers: int) -> TapPlan:
        live = [tap for entry in tapped for tap in entry.tapper.taps if len(tap.rows_among(entry.indices))]

        def places(kind: type[Tap]) -> frozenset[tuple[str, int]]:
            taps = [tap for tap in live if isinstance(tap, kind)]
            return frozenset(
                (tap.site, layer) for tap in taps for layer in range(layers) if tap.covers(layer)
            )

        patterns = tuple(
            replace(entry, tapper=Tapper(map(_plain, taps)))
            for entry in tapped
            if (taps := _pattern_taps(entry.tapper))
        )
        return cls(places(Tap), places(Edit), patterns)


@dataclass(frozen=True, kw_only=True)
class RankStep(Step):
    group: Group
    shard: Shard
    recurrent: frozenset[int]  # layers
    plan: TapPlan
    whole: Step  # carries the requests' own tappers on rank 0, and none elsewhere

    @classmethod
    def of(cls, step: Step, group: Group, model: Model, plan: TapPlan) -> RankStep:
        shard, recurrent = model.shard, recurrent_layers(model.states)

        def heads_of(layer: int) -> ShardRange:
            return shard.delta_value_heads if layer in recurrent else shard.heads

        owners = {entry.sequence: entry.tapper for entry in step.tapped}
        tapped = [
            replace(entry, tapper=_HeadTapper(entry.tapper, owners.get(entry.sequence), group, heads_of))
            for entry in plan.patterns
        ]
        fields = vars(replace(step, tapped=tapped))
        return cls(**fields, group=group, shard=shard, recurrent=recurrent, plan=plan, whole=step)

    def project_out(self, projection: Projection, site: str, x: Tensor) -> Tensor:
        x = self._gather(_SHARDED[site], x) if projection.reads_whole else x
        return self.group.sum(super().project_out(projection, site, x))

    def sum_over_ranks(self, x: Tensor) -> Tensor:
        return self.group.sum(x)

    def watches(self, site: str, layer: int) -> bool:
        return (site, layer) in self.plan.watched

    def tap(self, site: str, layer: int, x: Tensor) -> Tensor:
        if not self.watches(site, layer):
            return x
        axis = (_SHARDED_IN_DELTA_NETS if layer in self.recurrent else _SHARDED).get(site)
        whole = self.whole.tap(site, layer, self._gather(axis, x) if axis else x)
        if (site, layer) not in self.plan.edited:
            return x
        whole = self.group.broadcast(whole.clone(memory_format=torch.contiguous_format))
        return whole[:, getattr(self.shard, axis).held].contiguous() if axis else whole

    def _gather(self, axis: str, x: Tensor) -> Tensor:
        return self.group.gather(x, getattr(self.shard, axis), axis != "kv_heads" or self.shard.first_with_kv)


class _HeadTapper(Tapper):
    """Knocks out this rank's heads, and hands all ranks' attention rows to the request's own tapper."""

    def __init__(
        self, copies: Tapper, owner: Tapper | None, group: Group, heads_of: Callable[[int], ShardRange]
    ) -> None:
        super().__init__(copies.taps)
        self.traces = (owner or copies).traces
        self._owner, self._group, self._heads_of = owner, group, heads_of
        self._originals = dict(zip(copies.taps, _pattern_taps(owner))) if owner else {}

    def knockouts(self, layer: int) -> list[Knockout]:
        local = (_for_heads(tap, self._heads_of(layer)) for tap in super().knockouts(layer))
        return [tap for tap in local if tap is not None]

    def wanted_rows(
        self, site: str, layer: int, indices: np.ndarray, at_once: int, media: int = 0
    ) -> Iterator[tuple[Capture, np.ndarray]]:
        # Ranks with unequal shares of the heads must still take the same rows at a time.
        at_once = rows_at_once(self._heads_of(layer).total, int(indices[-1]) + 1)
        return super().wanted_rows(site, layer, indices, at_once, media)

    def record(self, capture: Capture, layer: int, values: Tensor, indices: np.ndarray) -> None:
        whole = self._group.gather(values, self._heads_of(layer))
        if self._owner is not None and isinstance(original := self._originals[capture], Capture):
            self._owner.record(original, layer, whole, indices)


def _pattern_taps(tapper: Tapper) -> list[Tap]:
    return [tap for tap in tapper.taps if tap.site == "pattern"]


def _plain(tap: Tap) -> Tap:
    """A subclass may carry what cannot be sent to another process."""
    if isinstance(tap, Knockout):
        return Knockout(layers=tap.layers, tokens=tap.tokens, keys=tap.keys, heads=tap.heads)
    return Capture(site=tap.site, layers=tap.layers, tokens=tap.tokens)


def _for_heads(tap: Knockout, heads: ShardRange) -> Knockout | None:
    """The tap with its heads counted from this rank's first, or None if it names none of them."""
    if tap.heads is None:
        return tap
    own = tuple(head - heads.start for head in tap.heads if heads.start <= head < heads.stop)
    return replace(tap, heads=own) if own else None
