"""Everything that one decoder pass needs, passed down as an argument."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from workbench.layers.linear import Projection
from workbench.layers.recurrent.recurrence import Round
from workbench.layers.rotary import Angles
from workbench.layers.tapping import Tapper
from workbench.prompt import Stretches
from workbench_kernels import Ops, PagedBatch


@dataclass(frozen=True)
class Tapped:
    """A sequence of this step that carries taps."""

    tapper: Tapper
    sequence: int  # its row of the block table
    rows: slice  # of the step's flat tokens
    indices: np.ndarray  # of those tokens in the sequence


@dataclass(frozen=True)
class Step:
    ops: Ops
    angles: Angles
    slots: Tensor  # int64 [tokens]: where each token's key and value go
    batch: PagedBatch
    cache: Sequence[tuple[Tensor, Tensor]]  # by layer: keys and values, or both parts of a recurrent state
    # [levels, tokens, width]: picture features to add after each of the first layers, zero for text.
    deepstack: Tensor | None = None
    tapped: Sequence[Tapped] = ()
    rounds: Sequence[Round] = ()  # if the model has recurrent layers
    stretches: Sequence[Stretches] = ()  # by sequence, or empty if none has any

    def project_out(self, projection: Projection, site: str, x: Tensor) -> Tensor:
        """From the heads or neurons at `site` back to [tokens, width]. Several ranks add up their shares."""
        return projection(x.flatten(1), self.ops)

    def sum_over_ranks(self, x: Tensor) -> Tensor:
        """x is this rank's share of a block's output."""
        return x

    def watches(self, site: str, layer: int) -> bool:
        """For a site whose tensor is computed only if a tap wants it."""
        return any(entry.tapper.at(site, layer) for entry in self.tapped)

    def tap(self, site: str, layer: int, x: Tensor) -> Tensor:
        """Let the requests capture or edit x. Returns x itself unless one edited it."""
        given = x
        for entry in self.tapped:
            if site in entry.tapper.sites:
                rows = x[entry.rows]
                edited = entry.tapper.apply(site, layer, rows, entry.indices)
                if edited is not rows:
                    x = x.clone() if x is given else x
                    x[entry.rows] = edited
        return x
