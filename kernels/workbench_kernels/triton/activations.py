"""SwiGLU and the GELUs."""

import triton
import triton.language as tl
from torch import Tensor

from workbench_kernels.triton import launch


@triton.jit(do_not_specialize=["rows"])
def activation_kernel(
    x: tl.tensor, out: tl.tensor, rows: int, width: int, stride: int,
    SLOPE: tl.constexpr, GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """x * sigmoid(SLOPE * x). If GATED, that is rounded and multiplied by the row's second half."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = (row < rows) & (column < width)
    source = x + row * stride + column

    wide = tl.load(source, live, 0.0).to(tl.float32)
    result = wide * tl.sigmoid(SLOPE * wide)
    if GATED:
        up = tl.load(source + width, live, 0.0)
        result = result.to(up.dtype).to(tl.float32) * up.to(tl.float32)
    tl.store(out + row * width + column, result, live)


def _activate(x: Tensor, slope: float, gated: bool) -> Tensor:
    rows, width = x.shape[0], x.shape[1] // (2 if gated else 1)
    out = x.new_empty(rows, width)
    columns = min(1024, launch.padded(width))
    per_tile = launch.rows_per_tile(columns)
    launch.run(
        activation_kernel, (launch.tiles(rows, per_tile), launch.tiles(width, columns)),
        x, out, rows, width, x.stride(0), SLOPE=slope, GATED=gated, ROWS=per_tile, COLUMNS=columns,
    )  # fmt: skip
    return out


def silu_and_mul(x: Tensor) -> Tensor:
    return _activate(x, 1.0, gated=True)


def quick_gelu(x: Tensor) -> Tensor:
    return _activate(x, 1.702, gated=False)


@triton.jit(do_not_specialize=["count", "tanh"])
def gelu_kernel(x: tl.tensor, out: tl.tensor, count: int, tanh: int, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wide = tl.load(x + index, index < count, 0.0).to(tl.float32)
    if tanh:
        share = tl.sigmoid(1.5957691216057308 * (wide + 0.044715 * wide * wide * wide))  # 2 sqrt(2 / pi)
    else:
        share = 0.5 + 0.5 * tl.erf(wide * 0.5**0.5)
    tl.store(out + index, wide * share, index < count)


def gelu(x: Tensor, tanh: bool) -> Tensor:
    out, count = x.new_empty(x.shape), x.numel()
    launch.run(gelu_kernel, (launch.tiles(count, 1024),), x.contiguous(), out, count, int(tanh), BLOCK=1024)
    return out
