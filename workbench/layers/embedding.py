"""Lookup tables."""

from torch import Tensor, nn

from workbench.layers.weights.parameter import unloaded


class Embedding(nn.Module):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = unloaded(rows, width)

    def forward(self, indices: Tensor) -> Tensor:
        """Rows in the stored dtype, which may be narrower than the compute dtype."""
        return self.weight.index_select(0, indices)
