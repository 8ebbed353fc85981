"""The one layout of weights that we round ourselves, to 8 or 4 bits, which every back end reads."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

TILE = 16  # outputs that lie side by side, so that a vector of words has one output in each lane
GROUPS = {8: 64, 4: 32}  # by bits: the neighbouring inputs that share a step and a zero
# By bits: the integer to which a CPU rounds the largest input of a group. Without VNNI, x86 multiplies 8-bit
# weights by 16-bit inputs as fast as by bytes, whose products would overflow its 16-bit sums.
INPUT_LIMITS = {8: 127 * 256, 4: 127}


@dataclass(frozen=True)
class IntegerMatrix:
    """weight[n, k] = scale[n] * step[n, g] * (code[n, k] - zero[n, g] * 2^bits / 256), for k in group g.

    Codes, steps and zeros are unsigned. A word holds one output's codes for neighbouring inputs, the first
    in its lowest bits. Outputs are padded to whole tiles and inputs to whole groups. All three tensors are
    contiguous. For `grouped_linear_integer`, they and `shape` have a leading axis of experts.
    """

    codes: Tensor  # int32 [tiles, words, TILE]
    groups: Tensor  # uint8 [tiles, groups, 2, TILE]: the steps, then the zeros
    scales: Tensor  # float32 [tiles, TILE]
    bits: int
    shape: tuple[int, ...]  # outputs and inputs, without the padding

    @staticmethod
    def layout(bits: int, shape: tuple[int, ...]) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
        """The dtype and shape of each tensor."""
        *experts, outputs, inputs = shape
        tiles, groups = -(-outputs // TILE), -(-inputs // GROUPS[bits])
        return {
            "codes": (torch.int32, (*experts, tiles, groups * GROUPS[bits] * bits // 32, TILE)),
            "groups": (torch.uint8, (*experts, tiles, groups, 2, TILE)),
            "scales": (torch.float32, (*experts, tiles, TILE)),
        }

    def __getitem__(self, expert: int) -> IntegerMatrix:
        tensors = self.codes[expert], self.groups[expert], self.scales[expert]
        return IntegerMatrix(*tensors, self.bits, self.shape[1:])

    def write(self, first: int, codes: Tensor, steps: Tensor, zeros: Tensor, scales: Tensor) -> None:
        """Set the rows from `first` on. codes: uint8 [rows, padded inputs]. steps, zeros: [rows, groups]."""
        if self.bits == 4:
            pairs = codes.view(torch.int16)
            codes = (pairs | pairs >> 4).to(torch.uint8)
        tile, lane = self._places(slice(first, first + len(codes)))
        self.codes[tile, :, lane] = codes.view(torch.int32)
        self.groups[tile, :, :, lane] = torch.stack([steps, zeros], dim=2).to(torch.uint8)
        self.scales[tile, lane] = scales

    def dequantize(self, outputs: slice = slice(None)) -> Tensor:
        """These rows of the weights, in float32."""
        tile, lane = self._places(outputs)
        codes = self.codes[tile, :, lane].contiguous().view(torch.uint8)
        if self.bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], dim=2)
        steps, zeros = self.groups[tile, :, :, lane].float().split(1, dim=2)
        centred = codes.view(len(tile), -1, GROUPS[self.bits]) - zeros * (2**self.bits / 256)
        return centred.mul_(steps * self.scales[tile, lane, None, None]).flatten(1)[:, : self.shape[1]]

    def _places(self, outputs: slice) -> tuple[Tensor, Tensor]:
        rows = torch.arange(*outputs.indices(self.shape[0]), device=self.codes.device)
        return rows // TILE, rows % TILE


def round_inputs(x: Tensor, bits: int) -> Tensor:
    """The values by which a CPU's kernel multiplies weights of that many bits. x is float32."""
    groups = F.pad(x, (0, -x.shape[1] % GROUPS[bits])).unflatten(1, (-1, GROUPS[bits]))
    unit = (groups.abs().amax(2, keepdim=True) / INPUT_LIMITS[bits]).clamp_min(torch.finfo(x.dtype).tiny)
    return ((groups * unit.reciprocal()).round() * unit).flatten(1)[:, : x.shape[1]]
