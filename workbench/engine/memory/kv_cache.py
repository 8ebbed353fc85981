"""The tensors behind the block pool."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.layers.state import PagedState


class KVCache:
    def __init__(self, states: Sequence[PagedState], dtype: torch.dtype, device: torch.device) -> None:
        self._empty = [state.empty(dtype, device) for state in states]
        self.clear()

    @property
    def pages(self) -> int:
        return len(self.layers[-1][0])

    def reserve(self, pages: int) -> None:
        """Grow a layer at a time, so that the old and the new cache never exist whole side by side."""
        if pages > self.pages:
            for index, (keys, values) in enumerate(self.layers):
                self.layers[index] = _resized(keys, pages), _resized(values, pages)

    def clear(self) -> None:
        self.layers: list[tuple[Tensor, Tensor]] = list(self._empty)


def _resized(old: Tensor, pages: int) -> Tensor:
    new = old.new_empty(pages, *old.shape[1:])
    new[: len(old)] = old[:pages]
    return new
