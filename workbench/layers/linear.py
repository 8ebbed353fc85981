"""Dense projections."""

from __future__ import annotations

import math
from collections.abc import Mapping

from torch import Tensor

from workbench.layers.parameter import unloaded
from workbench.layers.slots import Loadable, Slot
from workbench_kernels import Ops


class Linear(Loadable):
    """A projection. `inputs` may be a convolution's (channels, ..., height, width), which is flattened.

    With a mapping for `outputs`, it fuses those sibling projections of the checkpoint, in that order.
    """

    def __init__(self, inputs: int | tuple[int, ...], outputs: int | Mapping[str, int], bias: bool) -> None:
        super().__init__()
        self.stored_inputs = (inputs,) if isinstance(inputs, int) else inputs
        self.parts = None if isinstance(outputs, int) else dict(outputs)
        total = outputs if isinstance(outputs, int) else sum(outputs.values())
        self.weight = unloaded(total, math.prod(self.stored_inputs))
        self.bias = unloaded(total) if bias else None

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.linear(x, self.weight, self.bias)

    def slots(self, path: str) -> dict[str, Slot]:
        parent, _, own = path.rpartition(".")
        found, start = {}, 0
        for name, size in (self.parts or {own: len(self.weight)}).items():
            stem = f"{parent}.{name}" if parent else name
            shape = (size, *self.stored_inputs)
            found[f"{stem}.weight"] = Slot(shape, self.weight[start : start + size].view(shape).copy_)
            if self.bias is not None:
                found[f"{stem}.bias"] = Slot((size,), self.bias[start : start + size].copy_)
            start += size
        return found
