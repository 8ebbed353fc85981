"""RMSNorm, with or without the residual sum, and LayerNorm. A program holds whole rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench_kernels.triton import launch


@triton.jit(do_not_specialize=["rows", "inner", "zero_centred"])
def rms_norm_kernel(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, total: tl.tensor,
    rows: int, inner: int, width: int, outer_stride: int, inner_stride: int, residual_stride: int, eps: float,
    zero_centred: int, ADD: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < width)
    source = (row // inner).to(tl.int64) * outer_stride + (row % inner).to(tl.int64) * inner_stride
    target = row.to(tl.int64) * width + column
    dtype = out.dtype.element_ty

    wide = tl.load(x + source + column, live, 0.0).to(tl.float32)
    if ADD:
        other = tl.load(residual + row.to(tl.int64) * residual_stride + column, live, 0.0)
        rounded = (wide + other.to(tl.float32)).to(dtype)
        tl.store(total + target, rounded, live)
        wide = rounded.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / width + eps)
    gain = tl.load(weight + column, column < width, 0.0).to(tl.float32)
    result = tl.where(zero_centred != 0, normed * (1.0 + gain), normed.to(dtype).to(tl.float32) * gain)
    tl.store(out + target, result, live)


@triton.jit(do_not_specialize=["rows"])
def layer_norm_kernel(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    rows: int, width: int, stride: int, eps: float, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < width)

    wide = tl.load(x + row * stride + column, live, 0.0).to(tl.float32)
    # Centre first: the mean of squares less the squared mean cancels badly in a row with a large offset.
    centred = tl.where(live, wide - tl.sum(wide, 1)[:, None] / width, 0.0)
    normed = centred * tl.rsqrt(tl.sum(centred * centred, 1)[:, None] / width + eps)
    gain = tl.load(weight + column, column < width, 0.0).to(tl.float32)
    shift = tl.load(bias + column, column < width, 0.0).to(tl.float32)
    tl.store(out + row * width + column, normed * gain + shift, live)


def _tiling(rows: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    columns = launch.padded(width)
    per_tile = launch.rows_per_tile(columns)
    warps = min(16, max(4, columns // 512))
    return (launch.tiles(rows, per_tile),), {"ROWS": per_tile, "COLUMNS": columns, "num_warps": warps}


def rms_norm(x: Tensor, weight: Tensor, eps: float, zero_centred: bool = False) -> Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    # Two leading strides reach the heads inside a fused projection without a copy.
    x = x.flatten(0, -3) if x.dim() >= 3 else torch.atleast_2d(x)[:, None]
    outer, inner, width = x.shape
    grid, options = _tiling(outer * inner, width)
    launch.run(
        rms_norm_kernel, grid, x, x, weight, out, out,
        outer * inner, inner, width, x.stride(0), x.stride(1), 0, eps, int(zero_centred),
        ADD=False, **options,
    )  # fmt: skip
    return out


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, zero_centred: bool = False
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape
    out, total = x.new_empty(rows, width), x.new_empty(rows, width)
    grid, options = _tiling(rows, width)
    launch.run(
        rms_norm_kernel, grid, x, residual, weight, out, total,
        rows, 1, width, x.stride(0), 0, residual.stride(0), eps, int(zero_centred), ADD=True, **options,
    )  # fmt: skip
    return out, total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width)
    grid, options = _tiling(rows, width)
    launch.run(layer_norm_kernel, grid, x, weight, bias, out, rows, width, x.stride(0), eps, **options)
    return out
