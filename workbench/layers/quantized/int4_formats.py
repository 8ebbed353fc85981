"""How GPTQ and AWQ store 4-bit weights: eight to an int32, low nibble first."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.errors import InputError

_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)  # which of a word's outputs each nibble holds


@dataclass(frozen=True)
class Scheme:
    method: str  # "gptq" or "awq"
    group_size: int | None  # None is one group for all of a projection's inputs
    zero_offset: int = 0  # added to each stored zero

    def shapes(self, inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
        """The tensors that stand for one projection's weight."""
        groups = -(-inputs // (self.group_size or inputs))
        common: dict[str, tuple[int, ...]] = {"qzeros": (groups, outputs // 8), "scales": (groups, outputs)}
        if self.method == "awq":
            return common | {"qweight": (inputs, outputs // 8)}
        return common | {"qweight": (inputs // 8, outputs), "g_idx": (inputs,)}

    def codes(self, qweight: Tensor, outputs: slice, inputs: slice, device: torch.device) -> Tensor:
        """uint8 [outputs, inputs]. Only that part of `qweight` is read; `inputs` covers whole words."""
        if self.method == "awq":
            return self._outputs_of(qweight[inputs], outputs, device)
        words = _checked(qweight)[inputs.start // 8 : inputs.stop // 8, outputs].to(device)
        pairs = words.T.contiguous().view(torch.uint8)
        return torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)

    def zeros(self, qzeros: Tensor, outputs: slice, device: torch.device) -> Tensor:
        """uint8 [outputs, groups]."""
        return self._outputs_of(qzeros, outputs, device) + self.zero_offset

    def _outputs_of(self, stored: Tensor, outputs: slice, device: torch.device) -> Tensor:
        """From int32 [n, all outputs / 8] to uint8 [outputs, n]."""
        words = _checked(stored)[:, outputs.start // 8 : -(-outputs.stop // 8)].to(device).T.contiguous()
        values = words.new_empty((len(words), 8, words.shape[1]), dtype=torch.uint8)
        for nibble, output in enumerate(_AWQ_ORDER if self.method == "awq" else range(8)):
            values[:, output] = words >> 4 * nibble & 15
        return values.flatten(0, 1)[outputs.start % 8 :][: outputs.stop - outputs.start]


def _checked(words: Tensor) -> Tensor:
    if words.dtype != torch.int32:
        raise InputError(f"Packed weights are stored as {words.dtype}, not int32: download them again.")
    return words
