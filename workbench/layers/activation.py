"""The vision towers' activations, by their names in checkpoints."""

from collections.abc import Callable

from torch import Tensor

from workbench.errors import unknown_name
from workbench_kernels import Ops

Activation = Callable[[Tensor, Ops], Tensor]

_ACTIVATIONS: dict[str, Activation] = {
    "quick_gelu": lambda x, ops: ops.quick_gelu(x),
    "gelu": lambda x, ops: ops.gelu(x, False),
    "gelu_pytorch_tanh": lambda x, ops: ops.gelu(x, True),
}


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise unknown_name("vision activation", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]
