"""What a layer keeps of a sequence from one step to the next."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench_kernels import PAGE_SIZE


@dataclass(frozen=True)
class PagedState:
    """A key and a value for each token, in the pages of the KV cache."""

    kv_heads: int
    head_dim: int

    def bytes_per_token(self, dtype: torch.dtype) -> int:
        return 2 * self.kv_heads * self.head_dim * dtype.itemsize

    def empty(self, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
        """Keys and values with no pages yet."""
        none = torch.empty(0, self.kv_heads, PAGE_SIZE, self.head_dim, dtype=dtype, device=device)
        return none, none


@dataclass(frozen=True)
class RecurrentState:
    """A delta net's convolution window and its matrix for each head. Their size is fixed for a sequence."""

    window: tuple[int, int]  # earlier tokens, channels
    matrices: tuple[int, int, int]  # heads, key_dim, value_dim; always float32

    def bytes_per_sequence(self, dtype: torch.dtype) -> int:
        return math.prod(self.window) * dtype.itemsize + math.prod(self.matrices) * 4

    def empty(self, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
        """Both, with no rows yet."""
        return (
            torch.empty(0, *self.window, dtype=dtype, device=device),
            torch.empty(0, *self.matrices, dtype=torch.float32, device=device),
        )


LayerState = PagedState | RecurrentState


def recurrent_layers(states: Iterable[LayerState]) -> frozenset[int]:
    return frozenset(layer for layer, state in enumerate(states) if isinstance(state, RecurrentState))
