"""Attention that is not plainly causal: sliding windows, stretches that see both ways, and capped scores.

The kernels know none of these, so the rows that they change are computed here, over gathered pages.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.prompt import Stretches


@dataclass(frozen=True)
class AttentionRule:
    """How one layer attends."""

    scale: float | None = None  # of the scores; None is 1 / sqrt(head_dim)
    window: int | None = None  # a query sees this many of the latest keys, its own included
    window_cuts_stretches: bool = False  # whether it also hides the earlier keys of a query's own stretch
    softcap: float | None = None  # scores become softcap * tanh(score / softcap)

    def scale_for(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale

    def unusual(self, indices: np.ndarray, stretches: Stretches) -> np.ndarray:
        """bool [queries]: those for which causal attention would be wrong."""
        found = np.full(len(indices), self.softcap is not None)
        if self.window is not None:
            found |= indices >= self.window
        for start, stop in stretches:
            found |= (start <= indices) & (indices < stop - 1)
        return found

    def visible(self, indices: np.ndarray, keys: np.ndarray, stretches: Stretches) -> np.ndarray:
        """bool [queries, keys], from the places of both in their sequence."""
        queries = indices[:, None]
        together = np.zeros((len(indices), len(keys)), bool)
        for start, stop in stretches:
            together |= (start <= queries) & (queries < stop) & (start <= keys) & (keys < stop)
        near = True if self.window is None else keys > queries - self.window
        if self.window_cuts_stretches:
            return ((keys <= queries) | together) & near
        return ((keys <= queries) & near) | together

    def first_key(self, index: int, stretches: Stretches) -> int:
        """No query from `index` on sees a key before this one."""
        if self.window is None:
            return 0
        return max(0, min([index - self.window + 1, *(start for start, stop in stretches if stop > index)]))

    def probabilities(self, q: Tensor, keys: Tensor, hidden: np.ndarray) -> Tensor:
        """float32 [rows, heads, length].

        keys: [kv_heads, length, head_dim]. hidden: bool [rows, 1 or heads, length].
        """
        grouped = q.float().unflatten(1, (len(keys), -1))
        scores = torch.einsum("rkgd,knd->rkgn", grouped, keys.float()).flatten(1, 2) * self.scale_for(
            q.shape[-1]
        )
        if self.softcap is not None:
            scores = (scores / self.softcap).tanh() * self.softcap
        return scores.masked_fill(torch.from_numpy(hidden).to(q.device), -torch.inf).softmax(-1)


CAUSAL = AttentionRule()
