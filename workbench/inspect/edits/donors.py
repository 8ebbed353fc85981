"""Read the activations that patches put in, without replaying the donor for each cell of a scan."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from torch import Tensor

from workbench.inspect.sites import layers_at, row_shape
from workbench.inspect.tensors.activations import read
from workbench.runtime.run import Run

_AHEAD_BYTES = 2**28
_READS_KEPT = 4


class DonorReader:
    """With `all_layers`, one replay reads every layer of a site if that is small, for the patches to come."""

    def __init__(self, all_layers: bool = False) -> None:
        self._all_layers = all_layers
        self._read = lru_cache(_READS_KEPT)(_by_layer)

    def read(
        self, donor: Run, site: str, layers: Sequence[int], rows: np.ndarray, media: int
    ) -> dict[int, Tensor]:
        """By layer, float32 [rows, ...]. Several edits may share them, so none may change them."""
        family, wanted = donor.runtime.family, layers
        if self._all_layers:
            every = layers_at(family, site, None)
            if 4 * len(every) * len(rows) * math.prod(row_shape(family, site, 0)) <= _AHEAD_BYTES:
                wanted = every
        values = self._read(donor, site, tuple(wanted), tuple(rows.tolist()), media)
        return {layer: values[layer] for layer in layers}


def _by_layer(
    donor: Run, site: str, layers: tuple[int, ...], rows: tuple[int, ...], media: int
) -> dict[int, Tensor]:
    return dict(zip(layers, read(donor, site, layers, np.array(rows), media)))
