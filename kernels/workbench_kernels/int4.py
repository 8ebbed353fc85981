"""The one layout of 4-bit weights that every back end reads."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

# Byte i of a block holds the block's input i in its low half, and input i + 16 in its high half. So either
# half of a run of bytes meets a run of neighbouring inputs, at any vector width.
BLOCK = 32
GROUP_SIZES = (32, 64, 128)


@dataclass(frozen=True)
class Int4Matrix:
    """weight[n, k] = (code - zero) * scale, with a zero and a scale for each group of neighbouring inputs."""

    codes: Tensor  # uint8 [outputs, inputs / 2], as `pack_codes` makes them
    zeros: Tensor  # uint8 [outputs, groups]
    scales: Tensor  # float32 [outputs, groups]; all three are contiguous

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], 2 * self.codes.shape[1]

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]

    def __getitem__(self, outputs: slice) -> Int4Matrix:
        return Int4Matrix(self.codes[outputs], self.zeros[outputs], self.scales[outputs])

    def dequantize(self) -> Tensor:
        """float32 [outputs, inputs]."""
        blocks = self.codes.unflatten(1, (-1, BLOCK // 2))
        groups = torch.cat([blocks & 15, blocks >> 4], dim=2).view(*self.scales.shape, self.group_size)
        return groups.float().sub_(self.zeros[..., None]).mul_(self.scales[..., None]).flatten(1)


def pack_codes(codes: Tensor) -> Tensor:
    """uint8 [outputs, inputs], each below 16, to uint8 [outputs, inputs / 2]."""
    low, high = codes.unflatten(1, (-1, 2, BLOCK // 2)).unbind(2)
    return (low | high << 4).flatten(1)
