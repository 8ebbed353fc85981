"""x @ weight.T + bias from 4-bit weights, which are widened to their exact float32 values in registers."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from workbench_kernels.cpu.checks import address, packed, refusal
from workbench_kernels.cpu.emit import F32, FLOATS, I8, I64, INTS, Emitter, Value, floats, ints
from workbench_kernels.cpu.launch import Kernel
from workbench_kernels.cpu.linear import even_share
from workbench_kernels.cpu.target import LANES, REGISTERS
from workbench_kernels.cpu.tiles import accumulate, add_to_row, clamped_rows
from workbench_kernels.cpu.vectors import INT, NOTHING, load_within, primitive, splat, store_within
from workbench_kernels.int4 import BLOCK, GROUP_SIZES, Int4Matrix

_TILE_ROWS, _TILE_COLUMNS = (4, 4) if REGISTERS == 32 else (3, 2)
_DEPTH = 2048  # inputs per pass, so that one tile's rows of x stay in the first-level cache
_ROWS, _MAX_COLUMNS = 64, 256  # of a task, so that a pass over it stays in the second
_AHEAD = 2048  # bytes
_TASK_WEIGHTS = 1 << 17  # the fewest worth handing to another thread
_TASKS_PER_THREAD = 8


def _differences(module: ir.Module) -> Value:
    """For each zero, the sixteen codes less that zero. Loading a row leaves the vector units free."""
    name = "int4_differences"
    if name not in module.globals:
        rows = [FLOATS([float(code - zero) for code in range(16)]) for zero in range(256)]
        cgutils.global_constant(module, name, ir.ArrayType(FLOATS, len(rows))(rows))
    return module.globals[name]


def _widener(emit: Emitter, zero_address: Value, scale_address: Value) -> Callable[[Value], Value]:
    """From the low four bits of each lane to the weight that they stand for in one group."""
    b = emit.builder
    zero = b.zext(b.load(emit.pointer(zero_address, I8)), INTS.element)
    scale = emit.splat(b.load(emit.pointer(scale_address, F32)))
    if LANES == 16:
        # The group's sixteen possible weights fill one register, and a permutation looks them up.
        table = b.fmul(b.load(b.gep(_differences(b.module), [I64(0), zero])), scale)
        return lambda codes: emit.call("llvm.x86.avx512.permvar.sf.512", FLOATS, table, codes)
    offset = b.fneg(b.fmul(b.sitofp(emit.splat(zero), FLOATS), scale))
    return lambda codes: emit.fma(b.sitofp(b.and_(codes, ints(15)), FLOATS), scale, offset)


def _dot_products(
    emit: Emitter, group: int, xs: list[Value], columns: list[tuple[Value, Value, Value]], groups: Value
) -> list[Value]:
    """For each address in `xs`, its products with the columns: addresses of codes, zeros and scales."""
    b = emit.builder
    # A lone row keeps two sums for each column, or every addition would wait for the last.
    chains = 2 if len(xs) == 1 else 1
    totals = [
        [[cgutils.alloca_once_value(b, floats(0.0)) for _ in range(chains)] for _ in columns] for _ in xs
    ]
    with cgutils.for_range(b, groups) as loop:
        starts = [emit.offset(codes, loop.index, group // 2) for codes, _, _ in columns]
        wideners = [
            _widener(emit, emit.offset(zeros, loop.index), emit.offset(scales, loop.index, 4))
            for _, zeros, scales in columns
        ]
        for start in starts:
            emit.prefetch(emit.offset(start, _AHEAD))
        for byte in range(0, group // 2, LANES):
            first = emit.offset(I64(byte + byte // (BLOCK // 2) * (BLOCK // 2)), loop.index, group)
            pairs = [
                b.zext(emit.load_as(ir.VectorType(I8, LANES), emit.offset(s, byte)), INTS) for s in starts
            ]
            for half in range(2):
                weights = [widen(b.lshr(pair, ints(4 * half))) for widen, pair in zip(wideners, pairs)]
                for x, row in zip(xs, totals):
                    inputs = emit.load(emit.offset(x, emit.offset(first, half * BLOCK // 2), 4))
                    for weight, sums in zip(weights, row):
                        accumulate(emit, sums[half % chains], inputs, weight)

    def total(sums: list[Value]) -> Value:
        return b.fadd(*map(b.load, sums)) if chains == 2 else b.load(sums[0])

    return [emit.four_sums([total(sums) for sums in row]) for row in totals]


def _tile(group: int) -> Any:
    """The primitive for out[r, c] += x[r] . w[c], over `groups` groups. Columns lie `stride` groups apart."""

    @primitive(NOTHING, *[INT] * 12)
    def tile(emit: Emitter, *arguments: Value) -> None:
        out, out_stride, out_step, x, x_stride, rows, codes, zeros, scales, stride, width, groups = arguments
        b = emit.builder
        columns = [
            (emit.offset(codes, at, group // 2), emit.offset(zeros, at), emit.offset(scales, at, 4))
            for at in clamped_rows(emit, I64(0), stride, width, _TILE_COLUMNS)
        ]
        for count in range(1, _TILE_ROWS + 1):
            with b.if_then(b.icmp_signed("==", rows, I64(count))):
                xs = [emit.offset(x, row, x_stride) for row in range(count)]
                for row, sums in enumerate(_dot_products(emit, group, xs, columns, groups)):
                    add_to_row(emit, emit.offset(out, row, out_stride), out_step, width, sums)

    return tile


def _kernel_for(group: int) -> Kernel:
    dot = _tile(group)

    def multiply(arguments: Any, task: int) -> int:
        """One block of the result, `rows` by `columns`."""
        out, x, codes, zeros, scales, bias, tokens, outputs, inputs, rows, columns, depth = arguments[0]
        stripes, groups = -(-outputs // columns), inputs // group
        top, left = task // stripes * rows, task % stripes * columns
        bottom, right = min(top + rows, tokens), min(left + columns, outputs)
        for row in range(top, bottom):
            for column in range(left, right, LANES):
                start = load_within(bias, column, right) if bias else splat(0.0)
                store_within(out + 4 * row * outputs, column, right, start)

        # As in `linear`, a lone tile of tokens reads a few long streams: its columns lie `gap` apart.
        streams = tokens <= _TILE_ROWS
        gap = -(-(right - left) // _TILE_COLUMNS) if streams else 1
        end, step = (left + gap, 1) if streams else (right, _TILE_COLUMNS)
        for k in range(0, inputs, depth):
            first, length = k // group, min(depth, inputs - k) // group
            for row in range(top, bottom, _TILE_ROWS):
                for column in range(left, end, step):
                    width, at = _TILE_COLUMNS, column * groups + first
                    if column + (width - 1) * gap >= right:
                        width = -(-(right - column) // gap)
                    dot(
                        out + 4 * (row * outputs + column), 4 * outputs, 4 * gap,
                        x + 4 * (row * inputs + k), 4 * inputs, min(_TILE_ROWS, bottom - row),
                        codes + at * (group // 2), zeros + at, scales + 4 * at, gap * groups, width, length,
                    )  # fmt: skip
        return 0

    multiply.__name__ = f"multiply_int4_{group}"  # a cache file each
    return Kernel(multiply, "q" * 12)


_KERNELS = {group: _kernel_for(group) for group in GROUP_SIZES}


@lru_cache(maxsize=1024)
def _plan(tokens: int, outputs: int, inputs: int, threads: int) -> tuple[int, int, int, int]:
    """The number of tasks, a task's rows and columns, and the inputs per pass."""
    if not (tokens and outputs):
        return 0, 1, 1, 1
    rows = even_share(tokens, _ROWS, _TILE_ROWS)
    bands, fewest = -(-tokens // rows), _TASK_WEIGHTS * _TILE_ROWS // (inputs * rows) + 1
    most, depth = max(fewest, outputs * bands // (threads * _TASKS_PER_THREAD)), inputs
    if tokens > _TILE_ROWS:
        most, depth = min(most, _MAX_COLUMNS), even_share(inputs, _DEPTH, max(GROUP_SIZES))
    columns = even_share(outputs, most, _TILE_COLUMNS)
    return bands * -(-outputs // columns), rows, columns, depth


def linear_int4(x: Tensor, weight: Int4Matrix, bias: Tensor | None) -> Tensor:
    x = packed("x", x)
    tokens, inputs = x.shape
    outputs, groups = weight.scales.shape
    if not groups or inputs / groups not in _KERNELS:
        raise refusal("scales", weight.scales, f"a column for every 32, 64 or 128 of the {inputs} inputs")
    codes = address("codes", weight.codes, (outputs, inputs // 2), torch.uint8)
    zeros = address("zeros", weight.zeros, (outputs, groups), torch.uint8)
    scales = address("scales", weight.scales, (outputs, groups))
    biases = 0 if bias is None else address("bias", bias, (outputs,))
    out = x.new_empty(tokens, outputs)
    tasks, *block = _plan(tokens, outputs, inputs, torch.get_num_threads())
    _KERNELS[inputs // groups](
        tasks, out.data_ptr(), x.data_ptr(), codes, zeros, scales, biases, tokens, outputs, inputs, *block
    )
    return out


def half_linear_int4(x: Tensor, weight: Int4Matrix, bias: Tensor | None) -> Tensor:
    """For half-precision activations: compute in float32 and round once."""
    return linear_int4(x.float(), weight, None if bias is None else bias.float()).to(x.dtype)
