"""Projections whose weights stay in eight bits, with one scale for each block."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from workbench.errors import InputError
from workbench.layers.linear import GroupedLinear, Linear, Projection, copy_padded
from workbench.layers.weights.loading import WeightLoader
from workbench.layers.weights.parameter import unloaded_as
from workbench.layers.weights.shard_range import ShardRange
from workbench_kernels import Fp8Matrix, Ops
from workbench_kernels.fp8 import BLOCK_WIDTHS

SCALES = "weight_scale_inv"  # which, despite its name, multiplies the weights
_NAN = 0x7F  # e4m3's code, with either sign


@dataclass(frozen=True)
class Fp8Scheme:
    block: tuple[int, int]  # outputs and inputs
    method: ClassVar[str] = "fp8"


class _Fp8Projection(Projection):
    """A stored block that a rank's edge or a fused part cuts is held as several with equal scales."""

    def __init__(self, dense: Linear | GroupedLinear, scheme: Fp8Scheme) -> None:
        super().__init__(dense.inputs, dense.parts, dense.bias is not None)
        inputs, parts, self._stored_block = self.inputs, list(self.parts.values()), scheme.block
        edges = [part.start for part in parts] + [part.size for part in parts[:-1]]
        self._block = math.gcd(scheme.block[0], *edges), math.gcd(scheme.block[1], inputs.start)
        if self._block[1] not in BLOCK_WIDTHS:
            raise InputError(
                f"FP8 inputs {inputs.start} to {inputs.stop} of {inputs.total} do not make whole blocks of "
                f"{min(BLOCK_WIDTHS)}: lower tensor_parallel_size, or load the unquantised release."
            )
        shape = tuple(dense.weight.shape)
        self.codes = unloaded_as(torch.uint8, *shape)
        self.scales = unloaded_as(torch.float32, *_in_blocks(shape, self._block))

    @property
    def matrix(self) -> Fp8Matrix:
        return Fp8Matrix(self.codes, self.scales, self._block)

    def weight_loaders(self, path: str) -> dict[str, WeightLoader]:
        found = super().weight_loaders(path)
        for stem, part, rows in self.stems(path):
            shape = (*self.codes.shape[:-2], part.total, self.inputs.total)
            found[f"{stem}.weight"] = WeightLoader(shape, partial(self._fill_codes, stem, rows, part))
            found[f"{stem}.{SCALES}"] = WeightLoader(
                _in_blocks(shape, self._stored_block), partial(self._fill_scales, rows, part)
            )
        return found

    def _fill_codes(self, stem: str, rows: slice, part: ShardRange, stored: Tensor) -> None:
        if stored.dtype != torch.float8_e4m3fn:
            raise InputError(f"{stem}.weight has FP8 scales, but is {stored.dtype}: download it again.")
        codes = self.codes[..., rows, :]
        copy_padded(codes, stored.view(torch.uint8)[..., part.held, self.inputs.held])
        if (codes & _NAN).max() == _NAN:  # the kernels would read it as a number
            raise InputError(f"{stem}.weight holds NaN: download it again.")

    def _fill_scales(self, rows: slice, part: ShardRange, stored: Tensor) -> None:
        down, across = (
            torch.arange(held.start, held.stop, own).clamp_max(held.total - 1) // side
            for held, own, side in zip((part, self.inputs), self._block, self._stored_block)
        )
        first = rows.start // self._block[0]
        self.scales[..., first : first + len(down), :].copy_(stored[..., down[:, None], across])


class Fp8Linear(_Fp8Projection):
    extra_ops = ("linear_fp8",)

    def forward(self, x: Tensor, ops: Ops, out_dtype: torch.dtype | None = None) -> Tensor:
        return ops.linear_fp8(x, self.matrix, self.bias, out_dtype)


class Fp8GroupedLinear(_Fp8Projection):
    extra_ops = ("grouped_linear_fp8",)

    def forward(self, x: Tensor, ops: Ops, experts: Tensor) -> Tensor:
        return ops.grouped_linear_fp8(x, self.matrix, experts)


def _in_blocks(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])
