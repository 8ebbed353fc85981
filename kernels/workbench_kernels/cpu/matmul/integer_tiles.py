"""The inner loop for `IntegerMatrix`, at either width, and the rounding of the inputs that it reads.

Each lane of a register is one output. A shift and a mask turn a register of words into two planes, which hold
every other code, each in twice its bits. One word of inputs is broadcast to all lanes and multiplies a plane.
A group's sum is an exact integer, and an output adds its groups in order. So no result depends on its
neighbours in the batch.

A row of rounded inputs has a record for each group: the words, in the order in which the planes meet them,
then the value of one unit, then what a zero of one takes from the group's sum.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils

from workbench_kernels.cpu.emit import F32, FLOATS, I8, I16, I32, I64, INTS, Emitter, Value, floats, ints
from workbench_kernels.cpu.matmul.tiles import CACHE_LINE
from workbench_kernels.cpu.target import HAS_PAIR_PRODUCTS, HAS_VNNI, LANES
from workbench_kernels.cpu.vectors import INT, NOTHING, primitive
from workbench_kernels.integer import GROUPS, INPUT_LIMITS, TILE

TILE_ROWS = 8 * LANES // TILE  # which makes eight registers of sums
# For one token: the tiles that are read side by side, and how many bytes ahead they are fetched. The first
# pair was tuned on a Zen 5, where it is up to 1.5 times as quick, and the second on an EPYC with AVX2 alone.
STREAMS, AHEAD = (1, 8192) if LANES == 16 else (2, 1536)
_COLUMNS = range(0, TILE, LANES)
_CHARS, _SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
_SMALLEST, _ROUNDER = 2.0**-126, 1.5 * 2**23  # adding the second leaves the nearest integer in the low bits
_FAR_GROUPS = 32  # how far ahead steps and zeros are fetched


def words_of(bits: int) -> int:
    """The words of codes in one output's group."""
    return GROUPS[bits] * bits // 32


def record_bytes(bits: int) -> int:
    return 8 * words_of(bits) + 8


def rounder(bits: int) -> Any:
    """The primitive that writes the record of one group of inputs."""
    group, per_word = GROUPS[bits], 32 // bits
    order = [
        i
        for first in range(0, group, per_word)
        for plane in (0, 1)
        for i in range(first + plane, first + per_word, 2)
    ]

    @primitive(NOTHING, INT, INT)
    def round_group(emit: Emitter, record: Value, x: Value) -> None:
        b, whole = emit.builder, ir.VectorType(I32, group)
        values = emit.load_as(ir.VectorType(F32, group), x)
        # Compared as integers, a NaN is the largest, and so reaches the results.
        sizes = b.and_(b.bitcast(values, whole), whole([0x7FFFFFFF] * group))
        largest = b.bitcast(emit.call(f"llvm.vector.reduce.smax.v{group}i32", I32, sizes), F32)
        unit = emit.maximum(F32(_SMALLEST), b.fdiv(largest, F32(INPUT_LIMITS[bits])))
        inverse = emit.splat(b.fdiv(F32(1.0), unit))
        scaled = b.fmul(values, emit.shuffle(inverse, inverse, [0] * group))
        shifted = b.bitcast(b.fadd(scaled, values.type([_ROUNDER] * group)), whole)
        rounded = b.trunc(shifted, ir.VectorType(ir.IntType(2 * bits), group))
        total = emit.call(f"llvm.vector.reduce.add.v{group}i32", I32, b.sext(rounded, whole))
        emit.store(record, emit.shuffle(rounded, rounded, order))
        emit.store(emit.offset(record, record_bytes(bits) - 8), unit)
        per_zero = b.fmul(b.fmul(b.sitofp(total, F32), F32(-(2**bits) / 256)), unit)
        emit.store(emit.offset(record, record_bytes(bits) - 4), per_zero)

    return round_group


def _pair_sums(emit: Emitter, codes: Value, inputs: Value) -> Value:
    """The sums of neighbouring products, at twice the width. Codes are positive, and no sum overflows."""
    b, count = emit.builder, codes.type.count
    wide = _SHORTS if codes.type == _CHARS else INTS
    if HAS_PAIR_PRODUCTS:
        names = {
            8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
            16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
        }
        return emit.call(f"llvm.x86.{names[LANES][wide == INTS]}", wide, codes, inputs)
    products = b.mul(*(b.sext(side, ir.VectorType(wide.element, count)) for side in (codes, inputs)))
    return b.add(*(emit.shuffle(products, products, range(first, count, 2)) for first in (0, 1)))


def _add_products(
    emit: Emitter, bits: int, sums: list[Value], planes: list[Value], word: Value
) -> list[Value]:
    """Without VNNI, 4-bit sums stay in halves of a lane. A group's 16 products cannot overflow a half."""
    b = emit.builder
    if HAS_VNNI:
        name = f"llvm.x86.avx512.vpdp{'busd' if bits == 4 else 'wssd'}.{32 * LANES}"
        return [emit.call(name, INTS, total, plane, word) for total, plane in zip(sums, planes)]
    narrow = _CHARS if bits == 4 else _SHORTS
    products = [emit.in_turn(_pair_sums(emit, b.bitcast(p, narrow), b.bitcast(word, narrow))) for p in planes]
    return [
        emit.in_turn(b.bitcast(b.add(b.bitcast(total, pairs.type), pairs), INTS))
        for total, pairs in zip(sums, products)
    ]


def _as_floats(emit: Emitter, bits: int, sums: Value) -> Value:
    if bits == 4 and not HAS_VNNI:
        sums = _pair_sums(emit, _SHORTS([1] * _SHORTS.count), emit.builder.bitcast(sums, _SHORTS))
    return emit.builder.sitofp(sums, FLOATS)


def _plane(emit: Emitter, bits: int, words: Value, plane: int) -> Value:
    b, halves = emit.builder, emit.builder.bitcast(words, _SHORTS)
    shifted = b.lshr(halves, _SHORTS([plane * bits] * _SHORTS.count))
    return b.bitcast(b.and_(shifted, _SHORTS([0x0F0F if bits == 4 else 0x00FF] * _SHORTS.count)), INTS)


def _add_group(
    emit: Emitter, bits: int, totals: list[list[Value]], records: list[Value], codes: Value, group: Value,
    ahead: Value, pace: Value,
) -> None:  # fmt: skip
    """One group of one tile. `totals` has a list for each record, with a pointer for each register."""
    b = emit.builder
    sums = [[ints(0) for _ in _COLUMNS] for _ in records]
    for word in range(words_of(bits)):
        emit.prefetch(emit.offset(ahead, word, pace))
        for plane in 0, 1:
            loaded = [emit.load_as(INTS, emit.offset(codes, word * TILE + c, 4)) for c in _COLUMNS]
            planes = [_plane(emit, bits, words, plane) for words in loaded]
            for record, row in zip(records, sums):
                inputs = emit.splat(emit.load_as(I32, emit.offset(record, 2 * word + plane, 4)))
                row[:] = _add_products(emit, bits, row, planes, inputs)
    for index, column in enumerate(_COLUMNS):
        step, zero = (
            b.sitofp(b.zext(emit.load_as(ir.VectorType(I8, LANES), emit.offset(group, at)), INTS), FLOATS)
            for at in (column, TILE + column)
        )
        for record, row, found in zip(records, sums, totals):
            unit, per_zero = (
                emit.splat(emit.load_as(F32, emit.offset(record, record_bytes(bits) - at))) for at in (8, 4)
            )
            centred = emit.fma(_as_floats(emit, bits, row[index]), unit, b.fmul(zero, per_zero))
            b.store(emit.fma(centred, step, b.load(found[index])), found[index])


def integer_tiles(bits: int) -> Any:
    """The primitive that multiplies 1 to TILE_ROWS rows by 1 to STREAMS tiles, which lie `gap` apart.

    For each row, `table` has the address of its records and that of its results. For each cache line of codes
    that is read one is prefetched, from `ahead` bytes past the tile's start on, in steps of `pace` bytes.
    """

    @primitive(NOTHING, *[INT] * 13)
    def tiles(emit: Emitter, *arguments: Value) -> None:
        table, rows, first, gap, streams, outputs, count, codes, groups, scales, bias, ahead, pace = arguments
        b, words = emit.builder, words_of(bits)
        space = cgutils.alloca_once(b, FLOATS, size=STREAMS * TILE_ROWS * len(_COLUMNS))

        def entry(row: Value | int, byte: int) -> Value:
            return emit.load_as(I64, emit.offset(emit.offset(table, row, 16), byte))

        def totals(stream: Value, row: Value | int) -> list[Value]:
            at = emit.offset(emit.offset(I64(0), stream, TILE_ROWS), row)
            return [b.gep(space, [emit.offset(I64(i), at, len(_COLUMNS))]) for i in range(len(_COLUMNS))]

        with cgutils.for_range(b, streams) as stream, cgutils.for_range(b, rows) as row:
            for pointer in totals(stream.index, row.index):
                b.store(floats(0.0), pointer)
        for height in range(1, TILE_ROWS + 1):
            with b.if_then(b.icmp_signed("==", rows, I64(height))):
                starts = [entry(row, 0) for row in range(height)]
                with cgutils.for_range(b, count) as loop, cgutils.for_range(b, streams) as stream:
                    start = b.mul(emit.offset(first, stream.index, gap), count)
                    group = emit.offset(groups, b.add(start, loop.index), 2 * TILE)
                    tile = emit.offset(codes, start, words * CACHE_LINE)
                    emit.prefetch(emit.offset(group, _FAR_GROUPS * 2 * TILE))
                    _add_group(
                        emit, bits, [totals(stream.index, row) for row in range(height)],
                        [emit.offset(record, loop.index, record_bytes(bits)) for record in starts],
                        emit.offset(tile, loop.index, words * CACHE_LINE), group,
                        emit.offset(b.add(tile, ahead), b.mul(loop.index, pace), words), pace,
                    )  # fmt: skip

        def finish(stream: Value, column: Value, masks: list[Value]) -> None:
            for index, (c, mask) in enumerate(zip(_COLUMNS, masks)):
                at, start = emit.offset(column, c), cgutils.alloca_once_value(b, floats(0.0))
                with b.if_then(b.icmp_signed("!=", bias, I64(0))):
                    b.store(emit.load(emit.offset(bias, at, 4), mask), start)
                scale = emit.load(emit.offset(scales, at, 4))
                with cgutils.for_range(b, rows) as row:
                    value = emit.fma(b.load(totals(stream, row.index)[index]), scale, b.load(start))
                    emit.store(emit.offset(entry(row.index, 8), at, 4), value, mask)

        with cgutils.for_range(b, streams) as stream:
            column = b.mul(emit.offset(first, stream.index, gap), I64(TILE))
            width = b.sub(outputs, column)
            with b.if_else(b.icmp_signed(">=", width, I64(TILE)), likely=True) as (full, edge):
                with full:
                    finish(stream.index, column, [None] * len(_COLUMNS))
                with edge:
                    finish(stream.index, column, [emit.mask(b.sub(width, I64(c))) for c in _COLUMNS])

    return tiles
