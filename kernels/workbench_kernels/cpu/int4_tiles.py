"""The inner loop for 4-bit weights, in two forms.

Either each weight is widened to its exact float32 value or, where that takes too many instructions, the
codes are multiplied as they lie in their 32-bit words, by inputs that `arranger` has put in the same order.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from workbench_kernels.cpu.emit import F32, FLOATS, I8, I64, INTS, Emitter, Value, floats, ints
from workbench_kernels.cpu.panels import Reader
from workbench_kernels.cpu.target import LANES, REGISTERS
from workbench_kernels.cpu.tiles import accumulate, add_to_row, clamped_rows
from workbench_kernels.cpu.vectors import INT, NOTHING, primitive
from workbench_kernels.int4 import BLOCK

TILE_ROWS, TILE_COLUMNS = (4, 4) if REGISTERS == 32 else (3, 2)
_AHEAD = 2048  # bytes
_NIBBLES = 8  # in a word
_REGISTER_CODES = _NIBBLES * LANES

Column = tuple[Value, Value, Value]  # the addresses of one group's codes, zero and scale
Sums = list[list[list[Value]]]  # stack slots, by row of x, column and chain


def is_arranged(group: int) -> bool:
    """AVX-512 widens a register in one instruction. Otherwise a register's codes must be of one group."""
    return LANES < 16 and group >= _REGISTER_CODES


def group_span(group: int) -> int:
    """The floats that a group's inputs take. Arranged ones are followed by their sums, lane by lane."""
    return group + LANES if is_arranged(group) else group


def _place_value(nibble: int) -> int:
    """The top nibble is shifted down, since it would be read as signed."""
    return 16 ** (nibble % (_NIBBLES - 1))


def arranger(group: int) -> Any:
    """The primitive that copies one group's inputs, each to its code's lane and over its place value."""

    @primitive(NOTHING, INT, INT)
    def arrange(emit: Emitter, out: Value, x: Value) -> None:
        b, total = emit.builder, floats(0.0)
        for first in range(0, group, _REGISTER_CODES):
            inputs = emit.load_as(ir.VectorType(F32, _REGISTER_CODES), emit.offset(x, first, 4))
            for nibble in range(_NIBBLES):
                places = (divmod(4 * lane + nibble // 2, BLOCK // 2) for lane in range(LANES))
                lanes = [block * BLOCK + nibble % 2 * BLOCK // 2 + byte for block, byte in places]
                vector = emit.shuffle(inputs, inputs, lanes)
                total = b.fadd(total, vector)
                scaled = b.fmul(vector, floats(1 / _place_value(nibble)))
                emit.store(emit.offset(out, first + nibble * LANES, 4), scaled)
        emit.store(emit.offset(out, group, 4), total)

    return arrange


def _table(emit: Emitter, name: str, rows: Callable[[int], Value], zero_address: Value) -> Value:
    """What `rows` gives for a group's zero. Loading it leaves the vector units free."""
    b = emit.builder
    if name not in b.module.globals:
        values = [rows(zero) for zero in range(256)]
        cgutils.global_constant(b.module, name, ir.ArrayType(values[0].type, len(values))(values))
    zero = b.zext(b.load(emit.pointer(zero_address, I8)), I64)
    return b.load(b.gep(b.module.globals[name], [I64(0), zero]))


def _negated_zero(emit: Emitter, address: Value) -> Value:
    return emit.splat(_table(emit, "int4_negated", lambda zero: F32(-zero), address))


def _scale(emit: Emitter, address: Value) -> Value:
    return emit.splat(emit.builder.load(emit.pointer(address, F32)))


def _widener(emit: Emitter, zero: Value, scale_address: Value) -> Callable[[Value], Value]:
    """From the low four bits of each lane to the weight that they stand for in one group."""
    b, scale = emit.builder, _scale(emit, scale_address)
    if LANES == 16:
        # The group's sixteen possible weights fill one register, and a permutation looks them up.
        less = _table(emit, "int4_differences", lambda z: FLOATS([float(c - z) for c in range(16)]), zero)
        table = b.fmul(less, scale)
        return lambda codes: emit.call("llvm.x86.avx512.permvar.sf.512", FLOATS, table, codes)
    offset = b.fmul(_negated_zero(emit, zero), scale)
    return lambda codes: emit.fma(b.sitofp(b.and_(codes, ints(15)), FLOATS), scale, offset)


def reader(group: int) -> Reader:
    """For many tokens: a register of one output's weights, widened."""

    def read(emit: Emitter, weight: list[Value], inputs: Value, output: Value, first: Value) -> Value:
        b, half = emit.builder, I64(BLOCK // 2)
        place = emit.offset(first, output, inputs)
        _, zero, scale = _advanced(emit, group, (weight[0], weight[1], weight[2]), b.udiv(place, I64(group)))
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
                for weight, chains in zip(weights, row):
                    accumulate(emit, chains[half % len(chains)], inputs, weight)


def _add_arranged(emit: Emitter, group: int, xs: list[Value], columns: list[Column], totals: Sums) -> None:
    """scale * (the sum of code * x, less zero * the sum of x): three instructions for a register of codes."""
    b = emit.builder
    zeros = [_negated_zero(emit, zero) for _, zero, _ in columns]
    sums = [[b.fmul(zero, emit.load(emit.offset(x, group, 4))) for zero in zeros] for x in xs]
    for first in range(0, group, _REGISTER_CODES):
        words = [emit.load_as(INTS, emit.offset(codes, first // 2)) for codes, _, _ in columns]
        for nibble in range(_NIBBLES):
            if nibble < _NIBBLES - 1:
                codes = [b.and_(word, ints(15 * _place_value(nibble))) for word in words]
            else:
                codes = [b.lshr(word, ints(4 * nibble)) for word in words]
            weights = [b.sitofp(code, FLOATS) for code in codes]
            for x, row in zip(xs, sums):
                inputs = emit.load(emit.offset(x, first + nibble * LANES, 4))
                row[:] = [emit.fma(inputs, weight, so_far) for weight, so_far in zip(weights, row)]
    for row, slots in zip(sums, totals):
        for value, chains, (_, _, scale) in zip(row, slots, columns):
            accumulate(emit, chains[0], value, _scale(emit, scale))


def _dot_products(emit: Emitter, group: int, xs: list[Value], columns: list[Column], groups: Value) -> Value:
    """For each address in `xs`, its products with the columns, in one short vector."""
    b, add = emit.builder, _add_arranged if is_arranged(group) else _add_widened
    # A lone row keeps two sums for each column, or every addition would wait for the last.
    chains = 2 if len(xs) == 1 and not is_arranged(group) else 1
    totals = [
        [[cgutils.alloca_once_value(b, floats(0.0)) for _ in range(chains)] for _ in columns] for _ in xs
    ]
    with cgutils.for_range(b, groups) as loop:
        here = [_advanced(emit, group, column, loop.index) for column in columns]
        for codes, _, _ in here:
            emit.prefetch(emit.offset(codes, _AHEAD))
        add(emit, group, [emit.offset(x, loop.index, 4 * group_span(group)) for x in xs], here, totals)

    def total(sums: list[Value]) -> Value:
        return b.fadd(*map(b.load, sums)) if chains == 2 else b.load(sums[0])

    return [emit.four_sums([total(sums) for sums in row]) for row in totals]


def _advanced(emit: Emitter, group: int, column: Column, groups: Value) -> Column:
    codes, zero, scale = column
    return emit.offset(codes, groups, group // 2), emit.offset(zero, groups), emit.offset(scale, groups, 4)


def int4_tile(group: int) -> Any:
    """The primitive for out[r, c] += x[r] . w[c], over `groups` groups. Columns lie `stride` groups apart."""

    @primitive(NOTHING, *[INT] * 12)
    def tile(emit: Emitter, *arguments: Value) -> None:
        out, out_stride, out_step, x, x_stride, rows, codes, zeros, scales, stride, width, groups = arguments
        b = emit.builder
        starts = clamped_rows(emit, I64(0), stride, width, TILE_COLUMNS)
        columns = [_advanced(emit, group, (codes, zeros, scales), start) for start in starts]
        for count in range(1, TILE_ROWS + 1):
            with b.if_then(b.icmp_signed("==", rows, I64(count))):
                xs = [emit.offset(x, row, x_stride) for row in range(count)]
                for row, sums in enumerate(_dot_products(emit, group, xs, columns, groups)):
                    add_to_row(emit, emit.offset(out, row, out_stride), out_step, width, sums)

    return tile
