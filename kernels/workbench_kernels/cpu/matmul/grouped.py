"""Products in which each row chooses its expert. A dense FP8 product is the case of a single expert."""

from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import register_jitable
from torch import Tensor

from workbench_kernels.cpu.checks import address, packed, refusal, row_view
from workbench_kernels.cpu.emit import F32, I64, ITEM_BYTES, Emitter, Value
from workbench_kernels.cpu.launch import Kernel, even_share
from workbench_kernels.cpu.matmul import fp8_tiles, panels
from workbench_kernels.cpu.matmul.tiles import (
    CACHE_LINE,
    DOT_COLUMNS,
    DOT_ROWS,
    add_to_row,
    dot_products,
    pass_depth,
)
from workbench_kernels.cpu.target import LANES
from workbench_kernels.cpu.vectors import (
    INT,
    NOTHING,
    load_within,
    primitive,
    read_int32,
    splat,
    stack_floats,
    store_within,
    write_int64,
)
from workbench_kernels.fp8 import Fp8Matrix

_TASK_BYTES = 1 << 18  # of weights, which stay in the second-level cache while the expert's rows pass by
_AHEAD = 2048  # bytes
_PANEL_TOKENS = 24  # from here on, `panels` is quicker for FP8
NO_EXPERT, BAD_EXPERT = -1, -2

# For each row of a tile, the address of its inputs and that of its results.
_new_table = stack_floats(4 * DOT_ROWS)


@register_jitable
def expert_of(chosen: int, rows: int, experts: int, place: int, check: bool) -> int:
    """The expert that the tasks at `place` serve. With `check`, every row's choice is checked."""
    for row in range(rows if chosen and check else 0):
        if not 0 <= read_int32(chosen, row) < experts:
            return BAD_EXPERT
    if rows >= experts:
        return place
    # The places then go by row, and an expert is served by the first row that chose it.
    expert = read_int32(chosen, place)
    for row in range(place):
        if read_int32(chosen, row) == expert:
            return NO_EXPERT
    return expert if 0 <= expert < experts else BAD_EXPERT


def choices_of(x: Tensor, experts: Tensor | None, count: int) -> tuple[int, int, int]:
    """The address of the choices, the result's rows, and the number of experts. A dense product has one."""
    if experts is None:
        return 0, len(x), 1
    if len(x) not in (experts.numel(), len(experts)):
        raise refusal("x", x, f"{len(experts)} or {experts.numel()} rows")
    return address("experts", experts, experts.shape, torch.int32), experts.numel(), count


def _gathered_tile(dtype: str) -> Any:
    """The primitive that adds the products of the table's rows with `columns` outputs, `gap` apart.

    It takes `depth` inputs from the `first` on.
    """

    @primitive(NOTHING, *[INT] * 12)
    def tile(emit: Emitter, *arguments: Value) -> None:
        table, rows, weight, column, gap, columns, inputs, first, depth, scales, height, width = arguments
        b, size = emit.builder, ITEM_BYTES.get(dtype, 1)

        def entry(row: Value | int, byte: int) -> Value:
            return b.load(emit.pointer(emit.offset(emit.offset(table, row, 16), byte), I64))

        last = b.sub(columns, I64(1))
        outputs = [emit.offset(column, emit.smaller(I64(i), last), gap) for i in range(DOT_COLUMNS)]
        ws = [emit.offset(weight, emit.offset(first, output, inputs), size) for output in outputs]
        sums = cgutils.alloca_once(b, ir.VectorType(F32, 4), size=DOT_ROWS)
        for count in range(1, DOT_ROWS + 1):
            with b.if_then(b.icmp_signed("==", rows, I64(count))):
                xs = [emit.offset(entry(row, 0), first, 4) for row in range(count)]
                if dtype == "fp8":
                    own = emit.offset(scales, b.udiv(first, width), 4)
                    bands = [fp8_tiles.scale_row(emit, own, n, inputs, height, width) for n in outputs]
                    values = fp8_tiles.dot_products(emit, xs, ws, bands, depth, width, _AHEAD)
                else:
                    values = dot_products(emit, dtype, xs, ws, depth, I64(_AHEAD), I64(CACHE_LINE))
                for row, value in enumerate(values):
                    b.store(value, b.gep(sums, [I64(row)]))
        with cgutils.for_range(b, rows) as loop:
            target, value = emit.offset(entry(loop.index, 8), column, 4), b.load(b.gep(sums, [loop.index]))
            add_to_row(emit, target, b.mul(gap, I64(4)), columns, value)

    return tile


def _kernel_for(dtype: str) -> Kernel:
    tile, size = _gathered_tile(dtype), ITEM_BYTES.get(dtype, 1)

    def multiply(arguments: Any, task: int) -> int:
        """A stripe of one expert's outputs, for all the rows that chose it."""
        out, x, x_stride, repeats, bias, chosen, rows, experts, outputs, inputs, columns = arguments[0][:11]
        most, weight, scales, height, width = arguments[0][11:]
        stripes = -(-outputs // columns)
        expert, left = expert_of(chosen, rows, experts, task // stripes, task == 0), task % stripes * columns
        if expert < 0:
            return expert == BAD_EXPERT
        right = min(left + columns, outputs)
        weight += size * expert * outputs * inputs
        scales += 4 * expert * -(-outputs // height) * -(-inputs // width)
        # Memory serves a few long streams best, so a tile's columns lie `gap` apart.
        table, count, gap = _new_table(), 0, -(-(right - left) // DOT_COLUMNS)
        for row in range(rows):
            if not chosen or read_int32(chosen, row) == expert:
                target = out + 4 * row * outputs
                write_int64(table, 2 * count, x + row // repeats * x_stride)
                write_int64(table, 2 * count + 1, target)
                count += 1
                for column in range(left, right, LANES):
                    store_within(
                        target, column, right, load_within(bias, column, right) if bias else splat(0.0)
                    )
            if count == DOT_ROWS or (count and row == rows - 1):
                for column in range(left, left + gap):
                    across = -(-(right - column) // gap)
                    for k in range(0, inputs, most):
                        tile(
                            table, count, weight, column, gap, across,
                            inputs, k, min(most, inputs - k), scales, height, width,
                        )  # fmt: skip
                count = 0
        return 0

    multiply.__name__ = f"multiply_grouped_{dtype}"  # a cache file each
    return Kernel(multiply, "q" * 16)


_KERNELS = {getattr(torch, dtype): _kernel_for(dtype) for dtype in ITEM_BYTES} | {
    torch.uint8: _kernel_for("fp8")
}
_FP8_PANELS = panels.PanelProduct("fp8", fp8_tiles.read, 8)


def _fp8_addresses(weight: Fp8Matrix, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    codes = address("codes", weight.codes, shape, torch.uint8)
    return codes, address("scales", weight.scales, weight.scales.shape), *weight.block


def _multiply(
    x: Tensor, stored: Tensor, weight: tuple[int, int, int, int], bias: int, experts: Tensor | None
) -> Tensor:
    (tokens, inputs), outputs = x.shape, stored.shape[-2]
    chosen, rows, count = choices_of(x, experts, len(stored))
    out = x.new_empty(rows, outputs)
    if rows and outputs:
        columns = even_share(outputs, _TASK_BYTES // (inputs * stored.itemsize + 1) + 1, 4 * DOT_COLUMNS)
        depth = pass_depth(inputs) if experts is None else max(inputs, 1)  # experts have no other kernel
        if _KERNELS[stored.dtype](
            min(rows, count) * -(-outputs // columns), out.data_ptr(), *row_view("x", x, (tokens, inputs)),
            rows // tokens, bias, chosen, rows, count, outputs, inputs, columns, depth, *weight,
        ):  # fmt: skip
            raise IndexError(f"An expert's number is outside 0 to {count - 1}.")
    return out


def grouped_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    if weight.dtype not in _KERNELS or not weight.is_floating_point():
        raise refusal("weight", weight, "float32, bfloat16 or float16")
    weights = address("weight", weight, (*weight.shape[:2], x.shape[1]), weight.dtype)
    return _multiply(x, weight, (weights, 0, 1, 1), 0, experts)


def grouped_linear_fp8(x: Tensor, weight: Fp8Matrix, experts: Tensor) -> Tensor:
    return _multiply(x, weight.codes, _fp8_addresses(weight, (*weight.shape[:2], x.shape[1])), 0, experts)


def linear_fp8(
    x: Tensor, weight: Fp8Matrix, bias: Tensor | None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """x is float32, so the result is too, with or without `out_dtype`."""
    (tokens, inputs), outputs = x.shape, weight.shape[0]
    codes, scales, height, width = addresses = _fp8_addresses(weight, (outputs, inputs))
    biases = 0 if bias is None else address("bias", bias, (outputs,))
    if tokens >= _PANEL_TOKENS and panels.serves(inputs):
        out = x.new_empty(tokens, outputs)
        return _FP8_PANELS(out, packed("x", x), biases, (codes, scales, 256 * height + width))
    return _multiply(x, weight.codes, addresses, biases, None)


def half_linear_fp8(
    x: Tensor, weight: Fp8Matrix, bias: Tensor | None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """For half-precision activations: compute in float32 and round at most once."""
    return linear_fp8(x.float(), weight, None if bias is None else bias.float()).to(out_dtype or x.dtype)


def half_grouped_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    return grouped_linear(x.float(), weight, experts).to(x.dtype)


def half_grouped_linear_fp8(x: Tensor, weight: Fp8Matrix, experts: Tensor) -> Tensor:
    return grouped_linear_fp8(x.float(), weight, experts).to(x.dtype)
