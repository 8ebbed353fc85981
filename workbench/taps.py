"""Taps: captures and edits that travel on a request as data.

Sites lie between fused ops, so a capture changes neither the kernels nor the answer.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from workbench.errors import InputError, unknown_name

if TYPE_CHECKING:
    from torch import Tensor

# Each site, with the axes of its tensor.
SITES = {
    "vision.block": ("patch", "width"),  # a block's output, in the tower's own patch order
    "vision.pattern": ("patch", "head", "key"),  # attention probabilities; capture only
    "vision.out": ("token", "width"),  # what the decoder receives
    "embed": ("token", "width"),
    "q": ("token", "head", "channel"),  # q and k are rotated
    "k": ("token", "kv_head", "channel"),
    "v": ("token", "kv_head", "channel"),
    "pattern": ("token", "head", "key"),  # attention probabilities; capture only
    "head_out": ("token", "head", "channel"),
    "attn_out": ("token", "width"),
    "resid_mid": ("token", "width"),
    "router": ("token", "expert"),  # probabilities over all experts, before the likeliest are chosen
    "mlp_act": ("token", "neuron"),
    "mlp_out": ("token", "width"),
    "resid_post": ("token", "width"),
    "logits": ("token", "vocabulary"),
}
# These occur once in a forward pass, and count as layer 0.
LAYERLESS_SITES = frozenset({"vision.out", "embed", "logits"})


@dataclass(frozen=True, eq=False, kw_only=True)
class Tap:
    site: str
    layers: frozenset[int] | None = None  # counted from 0; None is every layer
    # Ascending indices into prompt + answer; at a vision site, into one visual's rows. None is all.
    tokens: np.ndarray | None = None
    media: int = 0  # which visual, at a vision site

    def __post_init__(self) -> None:
        if self.site not in SITES:
            raise unknown_name("site", self.site, SITES)
        if self.tokens is not None and (np.diff(self.tokens) <= 0).any():
            object.__setattr__(self, "tokens", np.unique(self.tokens))

    @property
    def in_vision(self) -> bool:
        return self.site.startswith("vision.")

    @property
    def end(self) -> int:
        """One past its last token."""
        return sys.maxsize if self.tokens is None else int(self.tokens.max(initial=-1)) + 1

    def covers(self, layer: int) -> bool:
        return self.layers is None or layer in self.layers

    def rows_among(self, indices: np.ndarray) -> np.ndarray:
        """Which entries of `indices` this tap addresses."""
        if self.tokens is None:
            return np.arange(len(indices))
        # A search, because this runs at every layer of every step, and `tokens` may span the context.
        before, through = (
            np.searchsorted(self.tokens, indices),
            np.searchsorted(self.tokens, indices, "right"),
        )
        return np.flatnonzero(before < through)


@dataclass(frozen=True, eq=False, kw_only=True)
class Capture(Tap):
    """Copy rows to the host as float32, after the edits at that site. `pool` reduces over tokens."""

    pool: Literal["mean", "max"] | None = None
    # At "pattern": for each of the first keys, the column that its magnitude is summed into, or -1.
    bins: np.ndarray | None = None
    # With pool="mean": float32 zeros [every layer, ...] to add the rows into. One request may use them.
    into: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Edit(Tap):
    """Replace rows by `function(rows, layer, token indices)`.

    The function gets a copy, and may change it in place and return None. It runs on the engine's thread,
    once per prefill chunk and decode step, and again for tokens recomputed after preemption.
    """

    function: Callable[[Tensor, int, np.ndarray], Tensor | None]

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.site.endswith("pattern"):
            raise InputError(f"{self.site!r} is never stored, so it cannot be edited: use a knockout.")


@dataclass(frozen=True, eq=False, kw_only=True)
class Knockout(Tap):
    """Hide `keys` from the queries in `tokens`. A token always sees itself."""

    site: str = "pattern"
    keys: np.ndarray
    heads: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Recording:
    """What one capture saw."""

    tokens: np.ndarray  # ascending
    values: dict[int, Tensor]  # by layer: float32 [tokens, ...], or [...] when pooled
