"""The tensors behind the block pool."""

from __future__ import annotations

import torch
from torch import Tensor

from workbench.models.spec import DecoderSpec
from workbench_kernels import PAGE_SIZE


def bytes_per_token(spec: DecoderSpec, dtype: torch.dtype) -> int:
    return 2 * spec.layers * spec.kv_heads * spec.head_dim * dtype.itemsize


class KVCache:
    def __init__(self, spec: DecoderSpec, dtype: torch.dtype, device: torch.device) -> None:
        empty = torch.empty(0, spec.kv_heads, PAGE_SIZE, spec.head_dim, dtype=dtype, device=device)
        self.layers: list[tuple[Tensor, Tensor]] = [(empty, empty)] * spec.layers

    @property
    def pages(self) -> int:
        return len(self.layers[-1][0])

    def reserve(self, pages: int) -> None:
        """Grow a layer at a time, so that the old and the new cache never exist whole side by side."""
        if pages > self.pages:
            for index, (keys, values) in enumerate(self.layers):
                self.layers[index] = _resized(keys, pages), _resized(values, pages)

    def clear(self) -> None:
        empty = _resized(self.layers[0][0], 0)
        self.layers = [(empty, empty)] * len(self.layers)


def _resized(old: Tensor, pages: int) -> Tensor:
    new = old.new_empty(pages, *old.shape[1:])
    new[: len(old)] = old[:pages]
    return new
