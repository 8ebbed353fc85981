"""A sigmoid gate, or an RMS norm with a SiLU gate. A row is one head of one token."""

import triton
import triton.language as tl
from torch import Tensor

from workbench_kernels.triton import launch


@triton.jit(do_not_specialize=["rows", "heads"])
def gate_kernel(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, out: tl.tensor, rows: int, heads: int, width: int,
    x_token_stride: int, x_head_stride: int, gate_token_stride: int, gate_head_stride: int, eps: float,
    NORM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token, head = (row // heads).to(tl.int64), row % heads
    live = (row < rows) & (column < width)

    wide = tl.load(x + token * x_token_stride + head * x_head_stride + column, live, 0.0).to(tl.float32)
    z = tl.load(gate + token * gate_token_stride + head * gate_head_stride + column, live, 0.0).to(tl.float32)
    if NORM:
        gain = tl.load(weight + column, column < width, 0.0).to(tl.float32)
        wide = wide * tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / width + eps) * gain * z
    tl.store(out + row.to(tl.int64) * width + column, wide * tl.sigmoid(z), live)


def _gate(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    (tokens, heads, width), out = x.shape, x.new_empty(x.shape)
    columns = launch.padded(width)
    rows = launch.rows_per_tile(columns)
    launch.run(
        gate_kernel, (launch.tiles(tokens * heads, rows),),
        x, gate, x if weight is None else weight, out, tokens * heads, heads, width,
        *x.stride()[:2], *gate.stride()[:2], eps, NORM=weight is not None, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip
    return out


def sigmoid_mul(x: Tensor, gate: Tensor) -> Tensor:
    return _gate(x, gate, None, 0.0)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _gate(x, gate, weight, eps)
