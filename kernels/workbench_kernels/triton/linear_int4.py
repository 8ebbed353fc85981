"""Products with 4-bit weights.

For few tokens memory sets the speed, so one kernel widens the weights in registers and multiplies. For many,
arithmetic does, so a panel of the weights is widened into scratch memory and cuBLAS multiplies.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench_kernels import reference
from workbench_kernels.int4 import BLOCK, Int4Matrix
from workbench_kernels.triton import launch
from workbench_kernels.triton.launch import steps
from workbench_kernels.triton.tiles import Tiles

FUSED_TOKENS = 64
_TOKENS_AT_ONCE = 512  # where the fused kernel takes any number. It bounds the spans' scratch memory.
# A narrow layer has too few tiles to fill a card, so its inputs are cut into spans that run side by side.
# The cuts depend on the weights' shape alone, so among few tokens none changes another's rounding.
_PROGRAMS, _MAX_SPANS = 512, 8
_PANEL_WEIGHTS, _PANEL_ALIGNMENT = 1 << 26, 32
_HALF = tl.constexpr(BLOCK // 2)

# The bits of 1024 in float16 and of 128 in bfloat16. The last bit of each is worth one, so a code that is
# written into the last four bits is added to the number, with no conversion.
_FLOAT16_BASE, _BFLOAT16_BASE = tl.constexpr(0x6400), tl.constexpr(0x4300)
# $2 holds two bytes, one in each half. 0xea is the truth table of (a & b) | c. Written in Triton, the same
# steps compile to about twice as many instructions.
_SPLIT = """{{
.reg .b32 shifted;
lop3.b32 $0, $2, 0x000f000f, 0x{0:x}{0:x}, 0xea;
shr.u32 shifted, $2, 4;
lop3.b32 $1, shifted, 0x000f000f, 0x{0:x}{0:x}, 0xea;
}}"""
_FLOAT16_SPLIT = tl.constexpr(_SPLIT.format(_FLOAT16_BASE.value))
_BFLOAT16_SPLIT = tl.constexpr(_SPLIT.format(_BFLOAT16_BASE.value))
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _split(pairs: tl.tensor, zero: tl.tensor, x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """code - zero for the low and the high halves of some bytes, exactly, in the dtype that `x` points to."""
    pairs, zero = pairs.to(tl.int16), zero.to(tl.int16)
    if x.dtype.element_ty == tl.float32:
        low, high, offset = (pairs & 15).to(tl.float32), (pairs >> 4).to(tl.float32), zero.to(tl.float32)
    else:
        base: tl.constexpr = _FLOAT16_BASE if x.dtype.element_ty == tl.float16 else _BFLOAT16_BASE
        offset = (zero | base).to(x.dtype.element_ty, bitcast=True)
        if _INTERPRETED:  # It runs no assembly, so it takes the same steps for one weight at a time.
            low = (pairs & 15 | base).to(offset.dtype, bitcast=True)
            high = (pairs >> 4 & 15 | base).to(offset.dtype, bitcast=True)
        else:
            split: tl.constexpr = _FLOAT16_SPLIT if offset.dtype == tl.float16 else _BFLOAT16_SPLIT
            low, high = tl.inline_asm_elementwise(
                split, "=r,=r,r", [pairs], (offset.dtype, offset.dtype), is_pure=True, pack=2
            )
    return low - offset, high - offset


@triton.jit
def _low_inputs(PIECE: tl.constexpr) -> tl.tensor:
    """Which of PIECE neighbouring inputs the low half of each byte belongs to."""
    byte = tl.arange(0, PIECE // 2)
    return byte // _HALF * (2 * _HALF) + byte % _HALF


@triton.jit(do_not_specialize=["tokens", "pieces", "span"])
def int4_product_kernel(
    x: tl.tensor, codes: tl.tensor, zeros: tl.tensor, scales: tl.tensor, sums: tl.tensor,
    tokens: int, outputs: int, pieces: int, span: int, stride: int,
    GROUP: tl.constexpr, PIECE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A piece is PIECE neighbouring inputs of one group, so its scale can multiply its float32 sum.

    The tile is transposed, [COLUMNS, ROWS], because Hopper takes only the left operand from registers.
    """
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[None, :]
    # Columns past the end repeat the last one, which spares the loop a mask.
    earlier = tl.minimum(column, outputs - 1).to(tl.int64) * pieces
    codes += earlier * (PIECE // 2) + tl.arange(0, PIECE // 2)[None, :]
    zeros += earlier // (GROUP // PIECE)
    scales += earlier // (GROUP // PIECE)
    inputs = x + row * stride + _low_inputs(PIECE)[:, None]
    first = tl.program_id(2) * span
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for piece in steps(first, tl.minimum(first + span, pieces), 1):
        group, source = piece // (GROUP // PIECE), inputs + piece * PIECE
        low, high = _split(tl.load(codes + piece * (PIECE // 2)), tl.load(zeros + group), x)
        part = tl.dot(low, tl.load(source, row < tokens, 0.0), input_precision="ieee")
        part = tl.dot(high, tl.load(source + _HALF, row < tokens, 0.0), part, input_precision="ieee")
        total += part * tl.load(scales + group)
    target = sums + (tl.program_id(2) * tokens + row) * outputs + column
    tl.store(target, total, (row < tokens) & (column < outputs))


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
    live = group < groups
    pairs = tl.load(codes + group * (GROUP // 2) + tl.arange(0, GROUP // 2)[None, :], live, 0)
    low, high = _split(pairs, tl.load(zeros + group, live, 0), out)
    scale = tl.load(scales + group, live, 0.0)
    target = out + group * GROUP + _low_inputs(GROUP)[None, :]
    tl.store(target, low.to(tl.float32) * scale, live)
    tl.store(target + _HALF, high.to(tl.float32) * scale, live)


def linear_int4(
    x: Tensor, weight: Int4Matrix, bias: Tensor | None, out_dtype: torch.dtype | None = None, *, tiles: Tiles
) -> Tensor:
    outputs, inputs = weight.shape
    if len(x) <= FUSED_TOKENS:
        return _fused(x, weight, bias, out_dtype, tiles)
    if tiles.one_order:
        return torch.cat([_fused(some, weight, bias, out_dtype, tiles) for some in x.split(_TOKENS_AT_ONCE)])
    height = max(1, _PANEL_WEIGHTS // (inputs * _PANEL_ALIGNMENT)) * _PANEL_ALIGNMENT
    parts = [
        reference.linear(x, _widened(weight[at], x.dtype), None if bias is None else bias[at], out_dtype)
        for at in (slice(start, start + height) for start in range(0, outputs, height))
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)


def _fused(
    x: Tensor, weight: Int4Matrix, bias: Tensor | None, out_dtype: torch.dtype | None, tiles: Tiles
) -> Tensor:
    tokens, (outputs, inputs) = len(x), weight.shape
    rows = next((rows for rows in tiles.int4_rows if rows >= tokens), tiles.int4_rows[-1])
    piece = min(weight.group_size, tiles.int4_inputs)
    pieces, across = inputs // piece, launch.tiles(outputs, tiles.int4_outputs)
    span = launch.tiles(pieces, min(_MAX_SPANS, launch.tiles(_PROGRAMS, across)))
    spans = launch.tiles(pieces, span)
    sums = x.new_empty((spans, tokens, outputs), dtype=torch.float32)
    out = x.new_empty((tokens, outputs), dtype=out_dtype)
    launch.run(
        int4_product_kernel, (across, launch.tiles(tokens, rows), spans),
        x, weight.codes, weight.zeros, weight.scales, sums, tokens, outputs, pieces, span, x.stride(0),
        GROUP=weight.group_size, PIECE=piece, ROWS=rows, COLUMNS=tiles.int4_outputs, maxnreg=255,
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
