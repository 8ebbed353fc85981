"""Projections whose weights are rounded to 8 or 4 bits as they are loaded."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.layers.linear import GroupedLinear, Linear, Projection
from workbench.layers.quantized.rounding import round_rows
from workbench.layers.weights.loading import WeightLoader
from workbench.layers.weights.parameter import unloaded_as
from workbench.layers.weights.shard_range import ShardRange
from workbench_kernels import Ops
from workbench_kernels.integer import IntegerMatrix

# Weights that are rounded at a time. On a CPU they stay in its cache.
_CPU_PANEL, _CARD_PANEL = 1 << 19, 1 << 24
_SHORTLIST = 32


@dataclass(frozen=True)
class Rounding:
    bits: int

    @property
    def method(self) -> str:
        return f"int{self.bits}"


class _IntegerProjection(Projection):
    def __init__(self, dense: Linear | GroupedLinear, bits: int) -> None:
        super().__init__(dense.inputs, dense.parts, dense.bias is not None)
        self.bits, self.shape = bits, tuple(dense.weight.shape)
        layout = IntegerMatrix.layout(bits, self.shape).values()
        self.codes, self.groups, self.scales = (unloaded_as(dtype, *shape) for dtype, shape in layout)

    @property
    def matrix(self) -> IntegerMatrix:
        return IntegerMatrix(self.codes, self.groups, self.scales, self.bits, self.shape)

    def weight_loaders(self, path: str) -> dict[str, WeightLoader]:
        return super().weight_loaders(path) | {
            f"{stem}.weight": WeightLoader(
                (*self.shape[:-2], part.total, self.inputs.total), partial(self._fill, rows.start, part)
            )
            for stem, part, rows in self.stems(path)
        }

    def _fill(self, first: int, part: ShardRange, stored: Tensor) -> None:
        device, inputs, whole = self.codes.device, self.inputs, self.matrix
        height = max(1, (_CPU_PANEL if device.type == "cpu" else _CARD_PANEL) // inputs.size)
        experts = [(whole[e], own) for e, own in enumerate(stored)] if stored.ndim == 3 else [(whole, stored)]
        for matrix, weight in experts:
            for start in range(0, part.size, height):
                count = min(height, part.size - start)
                panel = weight[part.held, inputs.held][start : start + count].to(device)
                padded = F.pad(panel, (0, inputs.size - panel.shape[1], 0, count - len(panel)))
                matrix.write(first + start, *round_rows(padded, self.bits))


class IntegerLinear(_IntegerProjection):
    extra_ops = ("linear_integer",)

    def forward(self, x: Tensor, ops: Ops, out_dtype: torch.dtype | None = None) -> Tensor:
        return ops.linear_integer(x, self.matrix, self.bias, out_dtype)


class IntegerGroupedLinear(_IntegerProjection):
    extra_ops = ("grouped_linear_integer",)

    def forward(self, x: Tensor, ops: Ops, experts: Tensor) -> Tensor:
        return ops.grouped_linear_integer(x, self.matrix, experts)


class TiedHead(_IntegerProjection):
    """A rounded copy of the embedding table, to serve as the output head. No tensor is stored for it."""

    extra_ops = ("linear_integer",)

    def weight_loaders(self, path: str) -> dict[str, WeightLoader]:
        return {}

    def fill(self, table: Tensor) -> None:
        self._fill(0, self.parts[""], table)

    def forward(self, hidden: Tensor, ops: Ops, table: Tensor) -> Tensor:
        """Four bits are enough to find the likely tokens. Their logits then come from the table itself."""
        logits = ops.linear_integer(hidden, self.matrix, None, torch.float32)
        if self.bits == 8:
            return logits
        likely = logits.topk(min(_SHORTLIST, len(table)), sorted=False).indices
        exact = (table[likely].float() * hidden.float()[:, None]).sum(2)
        return logits.scatter(1, likely, exact)
