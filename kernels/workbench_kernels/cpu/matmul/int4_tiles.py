"""The inner loop for 4-bit weights. Each is widened to its exact value."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from workbench_kernels.cpu.emit import F32, FLOATS, I8, I64, INTS, Emitter, Value, floats, ints
from workbench_kernels.cpu.matmul.panels import Reader
from workbench_kernels.cpu.matmul.tiles import accumulate, add_to_row, clamped_rows
from workbench_kernels.cpu.target import LANES, REGISTERS
from workbench_kernels.cpu.vectors import INT, NOTHING, primitive
from workbench_kernels.int4 import BLOCK

TILE_ROWS, TILE_COLUMNS = 4, 4 if REGISTERS == 32 else 2
LONE_COLUMNS = 4  # for a single token: with fewer sums, every addition would wait for the last
# A block's registers of inputs, in the order in which they are summed: a byte's two halves are used together.
ORDER = tuple(i + half for i in range(BLOCK // 2 // LANES) for half in (0, BLOCK // 2 // LANES))
_AHEAD = 2048  # bytes

Column = tuple[Value, Value, Value]  # the addresses of one group's codes, zero and scale
Sums = list[list[Value]]  # stack slots, by row of x and column


def _table(emit: Emitter, name: str, rows: Callable[[int], Value], zero_address: Value) -> Value:
    """What `rows` gives for a group's zero. Loading it leaves the vector units free."""
    b = emit.builder
    if name not in b.module.globals:
        values = [rows(zero) for zero in range(256)]
        cgutils.global_constant(b.module, name, ir.ArrayType(values[0].type, len(values))(values))
    zero = b.zext(b.load(emit.pointer(zero_address, I8)), I64)
    return b.load(b.gep(b.module.globals[name], [I64(0), zero]))


def load_negated_zero(emit: Emitter, address: Value) -> Value:
    return emit.splat(_table(emit, "int4_negated", lambda zero: F32(-zero), address))


def load_scale(emit: Emitter, address: Value) -> Value:
    return emit.splat(emit.builder.load(emit.pointer(address, F32)))


def _widener(emit: Emitter, zero: Value, scale_address: Value) -> Callable[[Value], Value]:
    """From the low four bits of each lane to the weight that they stand for in one group."""
    b, scale = emit.builder, load_scale(emit, scale_address)
    if LANES == 16:
        # The group's sixteen possible weights fill one register, and a permutation looks them up.
        less = _table(emit, "int4_differences", lambda z: FLOATS([float(c - z) for c in range(16)]), zero)
        table = b.fmul(less, scale)
        return lambda codes: emit.call("llvm.x86.avx512.permvar.sf.512", FLOATS, table, codes)
    offset = b.fmul(load_negated_zero(emit, zero), scale)
    return lambda codes: emit.fma(b.sitofp(b.and_(codes, ints(15)), FLOATS), scale, offset)


def reader(group: int) -> Reader:
    """For many tokens: a register of one output's weights, widened."""

    def read(emit: Emitter, weight: list[Value], inputs: Value, output: Value, first: Value) -> Value:
        b, half = emit.builder, I64(BLOCK // 2)
        place = emit.offset(first, output, inputs)
        _, zero, scale = advanced(emit, group, (weight[0], weight[1], weight[2]), b.udiv(place, I64(group)))
        byte = emit.offset(b.urem(place, half), b.udiv(place, I64(BLOCK)), half)
        pairs = b.zext(emit.load_as(ir.VectorType(I8, LANES), emit.offset(weight[0], byte)), INTS)
        shift = b.mul(b.udiv(b.urem(first, I64(BLOCK)), half), I64(4))
        return _widener(emit, zero, scale)(b.lshr(pairs, emit.splat(b.trunc(shift, INTS.element))))

    return read


def _add_widened(emit: Emitter, group: int, xs: list[Value], columns: list[Column], totals: Sums) -> None:
    b = emit.builder
    wideners = [_widener(emit, zero, scale) for _, zero, scale in columns]
    for byte in range(0, group // 2, LANES):
        first = byte + byte // (BLOCK // 2) * (BLOCK // 2)
        pairs = [
            b.zext(emit.load_as(ir.VectorType(I8, LANES), emit.offset(codes, byte)), INTS)
            for codes, _, _ in columns
        ]
        for half in range(2):
            weights = [widen(b.lshr(pair, ints(4 * half))) for widen, pair in zip(wideners, pairs)]
            for x, row in zip(xs, totals):
                inputs = emit.load(emit.offset(x, first + half * BLOCK // 2, 4))
                for weight, total in zip(weights, row):
                    accumulate(emit, total, inputs, weight)


def _dot_products(
    emit: Emitter, group: int, xs: list[Value], columns: list[Column], groups: Value
) -> list[Value]:
    """For each address in `xs`, its products with the columns, in one short vector."""
    b = emit.builder
    totals = [[cgutils.alloca_once_value(b, floats(0.0)) for _ in columns] for _ in xs]
    with cgutils.for_range(b, groups) as loop:
        here = [advanced(emit, group, column, loop.index) for column in columns]
        for codes, _, _ in here:
            emit.prefetch(emit.offset(codes, _AHEAD))
        _add_widened(emit, group, [emit.offset(x, loop.index, 4 * group) for x in xs], here, totals)
    return [emit.four_sums([b.load(total) for total in row]) for row in totals]


def advanced(emit: Emitter, group: int, column: Column, groups: Value) -> Column:
    codes, zero, scale = column
    return emit.offset(codes, groups, group // 2), emit.offset(zero, groups), emit.offset(scale, groups, 4)


def int4_tile(group: int) -> Any:
    """The primitive for out[r, c] += x[r] . w[c], over `groups` groups. Columns lie `stride` groups apart."""

    @primitive(NOTHING, *[INT] * 12)
    def tile(emit: Emitter, *arguments: Value) -> None:
        out, out_stride, out_step, x, x_stride, rows, codes, zeros, scales, stride, width, groups = arguments
        b = emit.builder
        starts = clamped_rows(emit, I64(0), stride, width, LONE_COLUMNS)
        columns = [advanced(emit, group, (codes, zeros, scales), start) for start in starts]
        lone = b.icmp_signed(">", width, I64(TILE_COLUMNS))
        shapes = [(count, TILE_COLUMNS, b.not_(lone)) for count in range(1, TILE_ROWS + 1)]
        for count, across, fits in shapes + [(1, LONE_COLUMNS, lone)] * (LONE_COLUMNS > TILE_COLUMNS):
            with b.if_then(b.and_(fits, b.icmp_signed("==", rows, I64(count)))):
                xs = [emit.offset(x, row, x_stride) for row in range(count)]
                for row, sums in enumerate(_dot_products(emit, group, xs, columns[:across], groups)):
                    add_to_row(emit, emit.offset(out, row, out_stride), out_step, width, sums)

    return tile
