"""The tensors behind the block pool and the state pool."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.engine.scheduling.states import SPARE_ROWS
from workbench.layers.state import LayerState, recurrent_layers


class KVCache:
    """Each layer has two tensors. Their first axis is pages, or in a recurrent layer rows."""

    pages: int
    rows: int

    def __init__(self, states: Sequence[LayerState], dtype: torch.dtype, device: torch.device) -> None:
        self.recurrent_layers = recurrent_layers(states)
        self._empty = [state.empty(dtype, device) for state in states]
        self.clear()

    @property
    def recurrent(self) -> list[Tensor]:
        return [tensor for layer in self.recurrent_layers for tensor in self.layers[layer]]

    def holds(self, pages: int, rows: int) -> bool:
        return pages <= self.pages and rows <= self.rows

    def reserve(self, pages: int, rows: int = 0) -> None:
        """Grow a layer at a time, so that the old and the new cache never exist whole side by side."""
        if self.holds(pages, rows):
            return
        for index, (first, second) in enumerate(self.layers):
            if (size := rows if index in self.recurrent_layers else pages) > len(first):
                self.layers[index] = _resized(first, size), _resized(second, size)
        for tensor in self.recurrent:
            tensor[:SPARE_ROWS] = 0  # a graph's trial run reads it
        self.pages, self.rows = max(pages, self.pages), max(rows, self.rows)

    def clear(self) -> None:
        self.layers: list[tuple[Tensor, Tensor]] = list(self._empty)
        self.pages = self.rows = 0


def _resized(old: Tensor, size: int) -> Tensor:
    new = old.new_empty(size, *old.shape[1:])
    new[: len(old)] = old
    return new
