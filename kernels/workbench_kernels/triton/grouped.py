"""Products in which each row chooses its expert, and products with FP8 or integer weights.

One kernel lists the rows of each expert, and another multiplies. Their grids depend on shapes alone, so a
CUDA graph replays with any choice of experts. The programs of an expert that no row chose read no weights.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench_kernels.fp8 import Fp8Matrix
from workbench_kernels.integer import GROUPS, TILE, IntegerMatrix
from workbench_kernels.triton import launch
from workbench_kernels.triton.launch import steps
from workbench_kernels.triton.tiles import Tiles

Matrix = Tensor | Fp8Matrix | IntegerMatrix

_SCAN = 512  # choices that are read at a time
_TILE = tl.constexpr(TILE)


@triton.jit(do_not_specialize=["rows"])
def sort_rows_kernel(
    chosen: tl.tensor, order: tl.tensor, bounds: tl.tensor, rows: int, SCAN: tl.constexpr
) -> None:
    """Expert e's rows are order[bounds[e, 0] : bounds[e, 1]]."""
    expert, start = tl.program_id(0), tl.zeros([], tl.int32)
    for first in steps(0, rows, SCAN):
        row = first + tl.arange(0, SCAN)
        start += tl.sum((tl.load(chosen + row, row < rows, expert) < expert).to(tl.int32), 0)
    stop = start
    for first in steps(0, rows, SCAN):
        row = first + tl.arange(0, SCAN)
        mine = tl.load(chosen + row, row < rows, -1) == expert
        tl.store(order + stop + tl.cumsum(mine.to(tl.int32), 0) - 1, row, mine)
        stop += tl.sum(mine.to(tl.int32), 0)
    tl.store(bounds + 2 * expert, start)
    tl.store(bounds + 2 * expert + 1, stop)


@triton.jit
def _widen(codes: tl.tensor) -> tl.tensor:
    """A 256th of each code's value: its bits, moved into a float16, mean just that, subnormals included."""
    bits = codes.to(tl.int16)
    return ((bits & 127) << 7 | (bits & 128) << 8).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def _centred(words: tl.tensor, zero: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """code - zero for the codes in each row of words. It has at most 8 bits, so it is exact in any dtype."""
    fields = words[:, :, None] >> (tl.arange(0, 32 // BITS) * BITS)[None, None, :] & (1 << BITS) - 1
    # These are the bits of 2^23 plus the code, which spares a slow conversion.
    raised = (fields | 0x4B000000).to(tl.float32, bitcast=True)
    codes = tl.reshape(raised, [words.shape[0], words.shape[1] * (32 // BITS)]) - 8388608.0
    return codes - zero.to(tl.float32) * ((1 << BITS) / 256)


@triton.jit(do_not_specialize=["rows", "repeats", "height"])
def grouped_product_kernel(
    x: tl.tensor, weight: tl.tensor, scales: tl.tensor, groups: tl.tensor, bias: tl.tensor,
    order: tl.tensor, bounds: tl.tensor, out: tl.tensor,
    rows: int, repeats: int, outputs: int, inputs: int, stride: int, height: int,
    WIDTH: tl.constexpr, BITS: tl.constexpr, GROUPED: tl.constexpr, BIASED: tl.constexpr,
    PIECE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """FP8 blocks are `height` by WIDTH, and WIDTH is 0 for plain weights. A scale multiplies a piece's sum.

    Integer weights have BITS bits, in groups of WIDTH. For the others BITS is 0.

    The tile is transposed, [COLUMNS, ROWS], because Hopper takes only the left operand from registers.
    """
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    # Columns past the end repeat the last one, which spares the loop a mask.
    output, within = tl.minimum(column, outputs - 1), tl.arange(0, PIECE)
    if GROUPED:
        expert = tl.program_id(1).to(tl.int64)
        start, stop = tl.load(bounds + 2 * expert), tl.load(bounds + 2 * expert + 1)
    else:
        expert, start = tl.zeros([], tl.int64), tl.program_id(1) * ROWS
        stop = tl.minimum(start + ROWS, rows)
    if BITS:
        tile, lane = expert * tl.cdiv(outputs, _TILE) + output // _TILE, output % _TILE
        earlier = tile * tl.cdiv(inputs, WIDTH)
        weight += (earlier * (WIDTH * BITS // 32) + tl.arange(0, PIECE * BITS // 32)[None, :]) * _TILE + lane
        groups += earlier * (2 * _TILE) + lane
        scales += tile * _TILE + lane
    else:
        weight += (expert * outputs + output) * inputs + within[None, :]
    if WIDTH and not BITS:
        scales += (expert * tl.cdiv(outputs, height) + output // height) * tl.cdiv(inputs, WIDTH)
    for top in steps(start, stop, ROWS):
        row = top + tl.arange(0, ROWS)[None, :]
        real = row < stop
        if GROUPED:
            row = tl.load(order + row, real, 0)
        source = x + (row // repeats).to(tl.int64) * stride + within[:, None]
        total = tl.zeros([COLUMNS, ROWS], tl.float32)
        for first in steps(0, inputs, PIECE):
            values = tl.load(source + first, real & (first + within < inputs)[:, None], 0.0)
            if BITS:
                group = groups + first // WIDTH * (2 * _TILE)
                codes = _centred(tl.load(weight + first * BITS // 32 * _TILE), tl.load(group + _TILE), BITS)
                part = tl.dot(codes.to(values.dtype), values, input_precision="ieee")
                total += part * tl.load(group).to(tl.float32)
            else:
                stored = tl.load(weight + first, (first + within < inputs)[None, :], 0)
                if WIDTH:
                    part = tl.dot(_widen(stored).to(values.dtype), values, input_precision="ieee")
                    total += part * (256 * tl.load(scales + first // WIDTH))
                else:
                    total = tl.dot(stored.to(values.dtype), values, total, input_precision="ieee")
        if BITS:
            total *= tl.load(scales)
        if BIASED:
            total += tl.load(bias + output).to(tl.float32)
        tl.store(out + row.to(tl.int64) * outputs + column, total, real & (column < outputs))


def _multiply(
    x: Tensor, weight: Matrix, bias: Tensor | None, experts: Tensor | None,
    out_dtype: torch.dtype | None, tiles: Tiles,
) -> Tensor:  # fmt: skip
    scales, steps_and_zeros, height, width, bits = x, x, 0, 0, 0
    if isinstance(weight, Fp8Matrix):
        scales, (height, width) = weight.scales, weight.block
    elif isinstance(weight, IntegerMatrix):
        scales, steps_and_zeros, width, bits = weight.scales, weight.groups, GROUPS[weight.bits], weight.bits
    stored = weight if isinstance(weight, Tensor) else weight.codes
    rows, (outputs, inputs) = len(x) if experts is None else experts.numel(), weight.shape[-2:]
    out, order, bounds = x.new_empty((rows, outputs), dtype=out_dtype), x, x
    if not rows:
        return out
    usual = rows if experts is None else rows // len(stored)
    tile_rows = next((size for size in tiles.product_rows if size >= usual), tiles.product_rows[-1])
    groups = launch.tiles(rows, tile_rows) if experts is None else len(stored)
    if experts is not None:
        order, bounds = experts.new_empty(rows), experts.new_empty(groups, 2)
        launch.run(sort_rows_kernel, (groups,), experts, order, bounds, rows, SCAN=_SCAN)
    launch.run(
        grouped_product_kernel, (launch.tiles(outputs, tiles.product_outputs), groups),
        x, stored, scales, steps_and_zeros, x if bias is None else bias, order, bounds, out,
        rows, rows // len(x), outputs, inputs, x.stride(0), height,
        WIDTH=width, BITS=bits, GROUPED=experts is not None, BIASED=bias is not None,
        PIECE=min(width or tiles.product_inputs, tiles.product_inputs), ROWS=tile_rows,
        COLUMNS=tiles.product_outputs, maxnreg=255,
    )  # fmt: skip
    return out


def grouped_linear(x: Tensor, weight: Matrix, experts: Tensor, *, tiles: Tiles) -> Tensor:
    return _multiply(x, weight, None, experts, None, tiles)


def linear(
    x: Tensor, weight: Matrix, bias: Tensor | None, out_dtype: torch.dtype | None = None, *, tiles: Tiles
) -> Tensor:
    return _multiply(x, weight, bias, None, out_dtype, tiles)
