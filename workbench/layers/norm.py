"""Normalisation over the last axis."""

from torch import Tensor, nn

from workbench.layers.weights.parameter import unloaded
from workbench_kernels import Ops


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float, zero_centred: bool = False) -> None:
        """If `zero_centred`, the factor is 1 + weight. Added at loading, the 1 would swamp small weights."""
        super().__init__()
        self.weight = unloaded(width)
        self.eps = eps
        self.zero_centred = zero_centred

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps, self.zero_centred)

    def of_sum(self, x: Tensor, residual: Tensor, ops: Ops) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum."""
        return ops.add_rms_norm(x, residual, self.weight, self.eps, self.zero_centred)


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = unloaded(width)
        self.bias = unloaded(width)
        self.eps = eps

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)
