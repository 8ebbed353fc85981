"""One token's products with 4-bit codes, in AVX2's integer units, which take 32 codes at once.

A group's inputs are rounded to the 22 leading bits of the largest, which errs about as much as a
float32 sum does, and cut into three signed bytes. Those lie in the codes' order, and after them come the
inputs' sums, lane by lane, and the value of one unit.
"""

import math
from functools import reduce
from typing import Any

from llvmlite import ir

from workbench_kernels.cpu.emit import F32, FLOATS, I8, I16, I32, INTS, Emitter, Value, floats, ints
from workbench_kernels.cpu.target import HAS_AVX2, LANES
from workbench_kernels.cpu.vectors import INT, NOTHING, primitive
from workbench_kernels.int4 import BLOCK

_BYTES = 4 * LANES  # in a register
_CHARS, _SHORTS = ir.VectorType(I8, _BYTES), ir.VectorType(I16, _BYTES // 2)
_PLACES = (1, 256, -32768)  # of the digits. 32768 would not fit the 16 bits that it is multiplied in.
_FRACTION_BITS = 21


def uses_digits(tokens: int, group: int) -> bool:
    """Widening is quicker for several tokens, and with AVX-512. A register's codes must be of one group."""
    return tokens == 1 and HAS_AVX2 and LANES == 8 and group >= 2 * _BYTES


def split_bytes(group: int) -> int:
    """What a group's inputs take in this form."""
    return len(_PLACES) * group + 2 * _BYTES


def _lane_products(emit: Emitter, codes: list[Value], digits: list[list[Value]]) -> Value:
    """A register of codes goes with each list of digits. 128 products cannot overflow their 16-bit sums."""
    b, terms = emit.builder, []
    for place, column in zip(_PLACES, zip(*digits)):
        pairs = [emit.call("llvm.x86.avx2.pmadd.ub.sw", _SHORTS, *both) for both in zip(codes, column)]
        factor = _SHORTS([place] * _SHORTS.count)
        terms.append(emit.call("llvm.x86.avx2.pmadd.wd", INTS, reduce(b.add, pairs), factor))
    return b.sitofp(reduce(b.add, terms), FLOATS)


def _digits(emit: Emitter, whole: Value) -> list[Value]:
    """Three registers of bytes, from as many integers within 2^22 of zero."""
    b = emit.builder

    def constant(value: int) -> Value:
        return whole.type([value] * _BYTES)

    def nearest(value: Value, bits: int) -> Value:
        return b.ashr(b.add(value, constant(1 << bits - 1)), constant(bits))

    high = nearest(whole, 15)
    high = b.select(b.icmp_signed("<", high, constant(-127)), constant(-127), high)
    rest = b.sub(whole, b.shl(high, constant(15)))
    return [b.trunc(digit, _CHARS) for digit in (rest, nearest(rest, 8), b.neg(high))]


def splitter(group: int) -> Any:
    """The primitive that writes one group of inputs in this form."""

    @primitive(NOTHING, INT, INT)
    def split(emit: Emitter, out: Value, x: Value) -> None:
        b = emit.builder
        bits = emit.load_as(ir.VectorType(I32, group), x)
        exponents = b.and_(bits, bits.type([0x7F800000] * group))
        top = emit.call(f"llvm.vector.reduce.smax.v{group}i32", I32, exponents)
        unit = emit.call("llvm.smax.i32", I32, b.sub(top, I32(_FRACTION_BITS << 23)), I32(1 << 23))
        inverse = emit.splat(b.bitcast(b.sub(I32(254 << 23), unit), F32))

        def rounded(first: int) -> Value:
            """The BLOCK / 2 inputs from `first` on."""
            scaled = [b.fmul(emit.load(emit.offset(x, first + i, 4)), inverse) for i in (0, LANES)]
            low, high = (emit.call("llvm.x86.avx.cvt.ps2dq.256", INTS, vector) for vector in scaled)
            return emit.shuffle(low, high, range(2 * LANES))

        digits = [
            _digits(emit, emit.shuffle(rounded(first), rounded(first + BLOCK), range(_BYTES)))
            for start in range(0, group, 2 * BLOCK)
            for first in (start, start + BLOCK // 2)
        ]
        sums = _lane_products(emit, [_CHARS([1] * _BYTES)] * len(digits), digits)
        finite = b.icmp_signed("<", top, I32(0x7F800000))
        units = b.select(finite, emit.splat(b.bitcast(unit, F32)), floats(math.nan))
        for index, value in enumerate([*(digit for three in digits for digit in three), sums, units]):
            emit.store(emit.offset(out, index * _BYTES), value)

    return split


def group_product(
    emit: Emitter, group: int, x: Value, codes: Value, negated_zero: Value, scale: Value
) -> tuple[Value, Value]:
    """Two vectors whose product's lanes add up to this group's share of one output."""
    b = emit.builder
    words = [emit.load_as(INTS, emit.offset(codes, byte)) for byte in range(0, group // 2, _BYTES)]
    nibbles = [
        b.bitcast(b.and_(b.lshr(word, ints(shift)), ints(0x0F0F0F0F)), _CHARS)
        for word in words
        for shift in (0, 4)
    ]
    count = len(_PLACES)
    flat = [emit.load_as(_CHARS, emit.offset(x, i * _BYTES)) for i in range(count * len(nibbles))]
    sums, unit = (emit.load(emit.offset(x, count * group + i * _BYTES)) for i in range(2))
    products = _lane_products(emit, nibbles, [flat[i : i + count] for i in range(0, len(flat), count)])
    return emit.fma(negated_zero, sums, products), b.fmul(scale, unit)
