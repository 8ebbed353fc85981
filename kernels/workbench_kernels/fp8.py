"""The one layout of 8-bit floating-point weights that every back end reads."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK_WIDTHS = (32, 64, 128)


@dataclass(frozen=True)
class Fp8Matrix:
    """weight[n, k] = e4m3(codes[n, k]) * scales[n // block[0], k // block[1]].

    The codes are plain bytes, because older cards have no 8-bit float. e4m3's two NaN codes must not occur.
    A block has any height, and a width in BLOCK_WIDTHS. The last block of either axis may be cut short.
    For `grouped_linear`, both tensors have a leading axis of experts.
    """

    codes: Tensor  # uint8 [outputs, inputs]
    scales: Tensor  # float32 [ceil(outputs / block[0]), ceil(inputs / block[1])]; both are contiguous
    block: tuple[int, int] = (128, 128)

    def __post_init__(self) -> None:
        if self.block[0] < 1 or self.block[1] not in BLOCK_WIDTHS:
            raise ValueError(
                f"FP8 blocks of {self.block[0]} x {self.block[1]} weights are not supported: "
                f"use a checkpoint whose block width is one of {BLOCK_WIDTHS}."
            )
        wanted = (*self.shape[:-2], *(-(-size // side) for size, side in zip(self.shape[-2:], self.block)))
        if self.scales.shape != wanted:
            raise ValueError(
                f"FP8 weights of shape {self.shape} in blocks of {self.block} need scales of shape "
                f"{wanted}, not {tuple(self.scales.shape)}."
            )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    def __getitem__(self, expert: int) -> Fp8Matrix:
        return Fp8Matrix(self.codes[expert], self.scales[expert], self.block)

    def dequantize(self, outputs: slice = slice(None)) -> Tensor:
        """These rows of the weights, in float32."""
        device = self.codes.device
        bands = torch.arange(self.shape[-2], device=device)[outputs] // self.block[0]
        scales = self.scales[..., bands, :].repeat_interleave(self.block[1], -1)[..., : self.shape[-1]]
        return self.codes[..., outputs, :].view(torch.float8_e4m3fn).float() * scales
