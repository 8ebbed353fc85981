"""What a layer keeps of a sequence from one step to the next."""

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
