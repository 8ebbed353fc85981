"""Dense projections."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from workbench.layers.weights.loading import Loadable, WeightLoader
from workbench.layers.weights.parameter import unloaded
from workbench.layers.weights.shard_range import ShardRange
from workbench_kernels import Ops


class Projection(Loadable):
    """Which stored projections a module stands for, and which of their rows and columns it holds."""

    # Whether `forward` takes every rank's inputs, although the module holds the columns of only some.
    reads_whole = False

    def __init__(self, inputs: ShardRange, parts: Mapping[str, ShardRange], bias: bool) -> None:
        super().__init__()
        self.inputs = inputs
        self.parts = dict(parts)  # by sibling name, or under "" if the module is stored under its own
        self.outputs = sum(part.size for part in parts.values())
        self.bias = unloaded(self.outputs) if bias else None

    def stems(self, path: str) -> Iterator[tuple[str, ShardRange, slice]]:
        """For each part: its stored name, the stored rows that are held, and where they lie here."""
        parent, start = path[: path.rfind(".") + 1], 0
        for name, part in self.parts.items():
            yield parent + name if name else path, part, slice(start, start + part.size)
            start += part.size

    def weight_loaders(self, path: str) -> dict[str, WeightLoader]:
        if self.bias is None:
            return {}
        return {
            f"{stem}.bias": WeightLoader((part.total,), partial(_copy_rows, self.bias[rows], part))
            for stem, part, rows in self.stems(path)
        }


class Linear(Projection):
    """A projection. `inputs` may be a convolution's (channels, ..., height, width), which is flattened.

    With a mapping for `outputs`, it fuses those sibling projections of the checkpoint, in that order.
    """

    def __init__(
        self,
        inputs: int | tuple[int, ...] | ShardRange,
        outputs: int | ShardRange | Mapping[str, int | ShardRange],
        bias: bool,
    ) -> None:
        columns = ShardRange.of(math.prod(inputs) if isinstance(inputs, tuple) else inputs)
        parts = {"": outputs} if isinstance(outputs, int | ShardRange) else outputs
        super().__init__(columns, {name: ShardRange.of(size) for name, size in parts.items()}, bias)
        self.stored_inputs = inputs if isinstance(inputs, tuple) else (columns.total,)
        self.weight = unloaded(self.outputs, columns.size)

    def forward(self, x: Tensor, ops: Ops, out_dtype: torch.dtype | None = None) -> Tensor:
        return ops.linear(x, self.weight, self.bias, out_dtype)

    def weight_loaders(self, path: str) -> dict[str, WeightLoader]:
        return super().weight_loaders(path) | {
            f"{stem}.weight": WeightLoader((part.total, *self.stored_inputs), partial(self._fill, rows, part))
            for stem, part, rows in self.stems(path)
        }

    def _fill(self, rows: slice, part: ShardRange, stored: Tensor) -> None:
        copy_padded(self.weight[rows], stored.flatten(1)[part.held, self.inputs.held])


class GroupedLinear(Projection):
    """A `Linear` for each expert. Row t * count + c of the result is that of expert `experts[t, c]`."""

    extra_ops = ("grouped_linear",)

    def __init__(self, count: int, inputs: int | ShardRange, outputs: Mapping[str, int | ShardRange]) -> None:
        parts = {name: ShardRange.of(size) for name, size in outputs.items()}
        super().__init__(ShardRange.of(inputs), parts, bias=False)
        self.weight = unloaded(count, self.outputs, self.inputs.size)

    def forward(self, x: Tensor, ops: Ops, experts: Tensor) -> Tensor:
        return ops.grouped_linear(x, self.weight, experts)

    def weight_loaders(self, path: str) -> dict[str, WeightLoader]:
        count, inputs = len(self.weight), self.inputs.total
        return {
            f"{stem}.weight": WeightLoader((count, part.total, inputs), partial(self._fill, rows, part))
            for stem, part, rows in self.stems(path)
        }

    def _fill(self, rows: slice, part: ShardRange, stored: Tensor) -> None:
        self.weight[:, rows].copy_(stored[:, part.held, self.inputs.held])


def _copy_rows(target: Tensor, part: ShardRange, stored: Tensor) -> None:
    copy_padded(target, stored[part.held])


def copy_padded(target: Tensor, values: Tensor) -> None:
    if values.shape != target.shape:
        target = target.zero_()[tuple(map(slice, values.shape))]
    target.copy_(values)
