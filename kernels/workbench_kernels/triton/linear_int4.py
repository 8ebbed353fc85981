"""Products with 4-bit weights.

For few tokens memory sets the speed, so one kernel widens the weights in registers and multiplies. For many,
arithmetic does, so a panel of the weights is widened into scratch memory and cuBLAS multiplies.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from workbench_kernels.int4 import BLOCK, Int4Matrix
from workbench_kernels.triton import launch
from workbench_kernels.triton.launch import steps

FUSED_TOKENS = 64
_ROWS, _COLUMNS = 16, 32
# A narrow layer has too few tiles to fill a card, so its inputs are cut into spans that run side by side.
# The cuts depend on the weights' shape alone, so among few tokens none changes another's rounding.
_PROGRAMS, _MAX_SPANS = 512, 8
_PANEL_WEIGHTS = 1 << 26
_HALF = tl.constexpr(BLOCK // 2)


@triton.jit
def _widen(
    codes: tl.tensor, zeros: tl.tensor, scales: tl.tensor, piece: tl.tensor, live: tl.tensor,
    GROUP: tl.constexpr, PIECE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The float32 weights in the low and the high halves of some pieces' bytes. piece, live: [n, 1].

    A piece is PIECE neighbouring weights of one group. Pieces are counted through the whole matrix.
    """
    pairs = tl.load(codes + piece * (PIECE // 2) + tl.arange(0, PIECE // 2)[None, :], live, 0).to(tl.int32)
    group = piece // (GROUP // PIECE)
    zero, scale = tl.load(zeros + group, live, 0).to(tl.int32), tl.load(scales + group, live, 0.0)
    return ((pairs & 15) - zero).to(tl.float32) * scale, ((pairs >> 4) - zero).to(tl.float32) * scale


@triton.jit
def _low_inputs(PIECE: tl.constexpr) -> tl.tensor:
    """Which of a piece's inputs the low half of each byte belongs to."""
    byte = tl.arange(0, PIECE // 2)
    return (byte // _HALF * (2 * _HALF) + byte % _HALF)[None, :]


@triton.jit(do_not_specialize=["tokens", "pieces", "span"])
def int4_product_kernel(
    x: tl.tensor, codes: tl.tensor, zeros: tl.tensor, scales: tl.tensor, sums: tl.tensor,
    tokens: int, outputs: int, pieces: int, span: int, stride: int,
    GROUP: tl.constexpr, PIECE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    first = tl.program_id(2) * span
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for piece in steps(first, tl.minimum(first + span, pieces), 1):
        low, high = _widen(
            codes, zeros, scales, column[:, None] * pieces + piece, column[:, None] < outputs, GROUP, PIECE
        )
        source = x + row * stride + piece * PIECE + _low_inputs(PIECE)
        x_low, x_high = tl.load(source, row < tokens, 0.0), tl.load(source + _HALF, row < tokens, 0.0)
        total = tl.dot(x_low, tl.trans(low.to(x_low.dtype)), total, input_precision="ieee")
        total = tl.dot(x_high, tl.trans(high.to(x_high.dtype)), total, input_precision="ieee")
    target = sums + (tl.program_id(2) * tokens + row) * outputs + column[None, :]
    tl.store(target, total, (row < tokens) & (column[None, :] < outputs))


@triton.jit(do_not_specialize=["spans"])
def int4_merge_kernel(
    out: tl.tensor, sums: tl.tensor, bias: tl.tensor, outputs: int, spans: int,
    BIASED: tl.constexpr, SPANS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    column, row = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    span, live = tl.arange(0, SPANS)[:, None], column < outputs
    source = sums + (span * tl.num_programs(1) + row) * outputs + column[None, :]
    total = tl.sum(tl.load(source, (span < spans) & live[None, :], 0.0), 0)
    if BIASED:
        total += tl.load(bias + column, live, 0.0).to(tl.float32)
    tl.store(out + row * outputs + column, total, live)


@triton.jit(do_not_specialize=["groups"])
def int4_widen_kernel(
    out: tl.tensor, codes: tl.tensor, zeros: tl.tensor, scales: tl.tensor, groups: int,
    GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`groups` counts those of all the outputs together."""
    group = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    low, high = _widen(codes, zeros, scales, group, group < groups, GROUP, GROUP)
    target = out + group * GROUP + _low_inputs(GROUP)
    tl.store(target, low, group < groups)
    tl.store(target + _HALF, high, group < groups)


def linear_int4(
    x: Tensor, weight: Int4Matrix, bias: Tensor | None, out_dtype: torch.dtype | None = None
) -> Tensor:
    (outputs, inputs), out_dtype = weight.shape, out_dtype or x.dtype
    if len(x) <= FUSED_TOKENS:
        return _fused(x, weight, bias, out_dtype)
    if out_dtype != x.dtype:
        return torch.cat([_fused(rows, weight, bias, out_dtype) for rows in x.split(FUSED_TOKENS)])
    height = max(1, _PANEL_WEIGHTS // (inputs * _COLUMNS)) * _COLUMNS
    panels = [slice(start, start + height) for start in range(0, outputs, height)]
    parts = [F.linear(x, _widened(weight[at], x.dtype), None if bias is None else bias[at]) for at in panels]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _fused(x: Tensor, weight: Int4Matrix, bias: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    tokens, (outputs, inputs) = len(x), weight.shape
    # float32 has no tensor cores, and a whole group of it would not fit in registers.
    piece = BLOCK if x.dtype == torch.float32 else weight.group_size
    pieces, tiles = inputs // piece, launch.tiles(outputs, _COLUMNS)
    span = launch.tiles(pieces, min(_MAX_SPANS, launch.tiles(_PROGRAMS, tiles)))
    spans = launch.tiles(pieces, span)
    sums = x.new_empty((spans, tokens, outputs), dtype=torch.float32)
    out = x.new_empty((tokens, outputs), dtype=out_dtype)
    launch.run(
        int4_product_kernel, (tiles, launch.tiles(tokens, _ROWS), spans),
        x, weight.codes, weight.zeros, weight.scales, sums, tokens, outputs, pieces, span, x.stride(0),
        GROUP=weight.group_size, PIECE=piece, ROWS=_ROWS, COLUMNS=_COLUMNS, maxnreg=255,
    )  # fmt: skip
    columns = launch.rows_per_tile(_MAX_SPANS)
    launch.run(
        int4_merge_kernel, (launch.tiles(outputs, columns), tokens),
        out, sums, out if bias is None else bias, outputs, spans,
        BIASED=bias is not None, SPANS=_MAX_SPANS, COLUMNS=columns,
    )  # fmt: skip
    return out


def _widened(weight: Int4Matrix, dtype: torch.dtype) -> Tensor:
    out, groups = weight.scales.new_empty(weight.shape, dtype=dtype), weight.scales.numel()
    rows = launch.rows_per_tile(weight.group_size // 2)
    launch.run(
        int4_widen_kernel, (launch.tiles(groups, rows),),
        out, weight.codes, weight.zeros, weight.scales, groups, GROUP=weight.group_size, ROWS=rows,
    )  # fmt: skip
    return out
