"""A LoRA's update, kept beside a projection whose own weights are too coarse to hold it."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.layers.linear import Projection


class LowRankUpdate(nn.Module):
    """Adds B @ A @ x to a module's output, in float32 as PEFT does."""

    def __init__(self, a: Tensor, b: Tensor, inputs: slice = slice(None)) -> None:
        """a: [rank, inputs]. b: [outputs, rank]. `inputs` picks the columns of x that `a` is for."""
        super().__init__()
        self.a = nn.Parameter(a.contiguous(), requires_grad=False)
        self.b = nn.Parameter(b.contiguous(), requires_grad=False)
        self.inputs = inputs

    @classmethod
    def of(
        cls, projection: Projection, path: str, factors: Mapping[str, tuple[Tensor, Tensor]]
    ) -> "LowRankUpdate":
        """The rows and columns that this rank holds, from the whole A and B of each stored part."""
        inputs, columns, blocks = projection.inputs, [], []
        for stem, part, _ in projection.stems(path):
            a, b = factors.get(stem, (torch.zeros(0, inputs.total), torch.zeros(part.total, 0)))
            a, b = a[:, inputs.held], b[part.held]
            columns.append(F.pad(a, (0, inputs.size - a.shape[1])))
            blocks.append(torch.cat([b, b.new_zeros(part.size - len(b), b.shape[1])]))
        held = inputs.held if projection.reads_whole else slice(None)
        return cls(torch.cat(columns), torch.block_diag(*blocks), held)

    def attach(self, module: nn.Module) -> None:
        module.low_rank = self.to(next(module.parameters()).device)
        module.register_forward_hook(self._add)

    def _add(self, module: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor:
        x, *others = arguments  # our own projections are given the ops, and transformers' are not
        x = x[..., self.inputs].float()
        if others and (ops := others[0]).batch_invariant:
            return (output + ops.linear(ops.linear(x, self.a, None), self.b, None)).to(output.dtype)
        return (output + F.linear(F.linear(x, self.a), self.b)).to(output.dtype)
