"""One token's products with 4-bit codes, in AVX2's integer units, which take 32 codes at once.

A group's inputs are rounded to the 22 leading bits of the largest, which errs about as much as a
float32 sum does, and cut into three signed bytes. Those lie in the codes' order, and after them come the
inputs' sums, lane by lane, and the value of one unit.
"""

import math
from functools import reduce
from itertools import count
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from workbench_kernels.cpu.emit import F32, FLOATS, I8, I16, I32, I64, INTS, Emitter, Value, floats, ints
from workbench_kernels.cpu.launch import Kernel, even_share
from workbench_kernels.cpu.matmul.int4_tiles import Column, advanced, load_negated_zero, load_scale
from workbench_kernels.cpu.matmul.tiles import accumulate
from workbench_kernels.cpu.target import HAS_AVX2, LANES
from workbench_kernels.cpu.vectors import INT, NOTHING, primitive
from workbench_kernels.int4 import BLOCK

_BYTES = 4 * LANES  # in a register
_CHARS, _SHORTS = ir.VectorType(I8, _BYTES), ir.VectorType(I16, _BYTES // 2)
_PLACES = (1, 256, -32768)  # of the digits. 32768 would not fit the 16 bits that it is multiplied in.
_FRACTION_BITS = 21
_AHEAD = 2048  # bytes of codes
_FAR_GROUPS = 96  # how far ahead zeros and scales are fetched
_TASK_WEIGHTS = 1 << 19  # the fewest worth handing to another thread
_TASKS_PER_THREAD = 8


def serves(group: int) -> bool:
    """With AVX-512, widening is quicker. A register's codes must be of one group."""
    return HAS_AVX2 and LANES == 8 and group >= 2 * _BYTES


def _split_bytes(group: int) -> int:
    """What a group's inputs take in this form."""
    return len(_PLACES) * group + 2 * _BYTES


def _pair_products(emit: Emitter, codes: Value, digits: Value) -> Value:
    return emit.call("llvm.x86.avx2.pmadd.ub.sw", _SHORTS, codes, digits)


def _lane_sums(emit: Emitter, by_place: list[Value]) -> Value:
    """From each place's 16-bit sums of pair products, which 128 inputs cannot overflow, to floats."""
    terms = [
        emit.call("llvm.x86.avx2.pmadd.wd", INTS, sums, _SHORTS([place] * _SHORTS.count))
        for place, sums in zip(_PLACES, by_place, strict=True)
    ]
    return emit.builder.sitofp(reduce(emit.builder.add, terms), FLOATS)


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


def _splitter(group: int) -> Any:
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
        ones = _CHARS([1] * _BYTES)
        pairs = [[_pair_products(emit, ones, digit) for digit in place] for place in zip(*digits)]
        sums = _lane_sums(emit, [reduce(b.add, place) for place in pairs])
        finite = b.icmp_signed("<", top, I32(0x7F800000))
        units = b.select(finite, emit.splat(b.bitcast(unit, F32)), floats(math.nan))
        for index, value in enumerate([*(digit for three in digits for digit in three), sums, units]):
            emit.store(emit.offset(out, index * _BYTES), value)

    return split


def _add_group(emit: Emitter, group: int, x: Value, columns: list[Column], totals: list[Value]) -> None:
    """Each register of digits meets all the columns before the next is loaded, or they would be spilled."""
    b, registers = emit.builder, (emit.offset(x, index, _BYTES) for index in count())
    sums = [[_SHORTS(None)] * len(_PLACES) for _ in columns]
    for byte in range(0, group // 2, _BYTES):
        words = [emit.load_as(INTS, emit.offset(codes, byte)) for codes, _, _ in columns]
        for shift in 0, 4:
            nibbles = [b.bitcast(b.and_(b.lshr(w, ints(shift)), ints(0x0F0F0F0F)), _CHARS) for w in words]
            for place in range(len(_PLACES)):
                digits = emit.load_as(_CHARS, next(registers))
                for codes, found in zip(nibbles, sums):
                    found[place] = emit.in_turn(b.add(found[place], _pair_products(emit, codes, digits)))
    x_sums, unit = emit.load(next(registers)), emit.load(next(registers))
    for (_, zero, scale), found, total in zip(columns, sums, totals):
        centred = emit.fma(load_negated_zero(emit, zero), x_sums, _lane_sums(emit, found))
        accumulate(emit, total, centred, b.fmul(load_scale(emit, scale), unit))


def _pair_of_outputs(group: int) -> Any:
    """The primitive for out[c] = bias[c] + x . w[c], at two outputs c, which may be the same."""

    @primitive(NOTHING, *[INT] * 9)
    def dot(emit: Emitter, *arguments: Value) -> None:
        out, x, bias, codes, zeros, scales, groups, *outputs = arguments
        b = emit.builder
        columns = [advanced(emit, group, (codes, zeros, scales), b.mul(c, groups)) for c in outputs]
        totals = [cgutils.alloca_once_value(b, floats(0.0)) for _ in columns]
        for column in columns:
            for address in advanced(emit, group, column, I64(_FAR_GROUPS))[1:]:
                emit.prefetch(address)
        with cgutils.for_range(b, groups) as loop:
            here = [advanced(emit, group, column, loop.index) for column in columns]
            for address, _, _ in here:
                emit.prefetch(emit.offset(address, _AHEAD))
            _add_group(emit, group, emit.offset(x, loop.index, _split_bytes(group)), here, totals)
        sums = emit.four_sums([b.load(total) for total in totals])
        for lane, output in enumerate(outputs):
            value, item = b.extract_element(sums, I32(lane)), emit.pointer(emit.offset(out, output, 4), F32)
            b.store(value, item)
            with b.if_then(b.icmp_signed("!=", bias, I64(0))):
                b.store(b.fadd(value, b.load(emit.pointer(emit.offset(bias, output, 4), F32))), item)

    return dot


class DigitProduct:
    """The product for one size of group."""

    def __init__(self, group: int) -> None:
        split_group, dot, span = _splitter(group), _pair_of_outputs(group), _split_bytes(group)

        def split(arguments: Any, task: int) -> int:
            out, x, groups = arguments[0]
            for index in range(groups):
                split_group(out + span * index, x + 4 * group * index)
            return 0

        def multiply(arguments: Any, task: int) -> int:
            """Memory serves two long streams best, so a task walks the halves of its outputs side by side."""
            out, x, bias, codes, zeros, scales, groups, outputs, columns = arguments[0]
            left, right = task * columns, min((task + 1) * columns, outputs)
            gap = (right - left) // 2
            for column in range(left, right - gap):
                dot(out, x, bias, codes, zeros, scales, groups, column, column + gap)
            return 0

        split.__name__, multiply.__name__ = f"split_digits_{group}", f"multiply_digits_{group}"
        self._group, self._split, self._multiply = group, Kernel(split, "qqq"), Kernel(multiply, "q" * 9)

    def __call__(self, out: Tensor, x: Tensor, bias: int, weight: tuple[int, int, int]) -> Tensor:
        """`out` and `x` are one contiguous row each. The rest are addresses, that of no bias being 0."""
        inputs, outputs = x.shape[1], out.shape[1]
        groups = inputs // self._group
        digits = x.new_empty(groups, _split_bytes(self._group) // 4)
        self._split(1, digits.data_ptr(), x.data_ptr(), groups)
        most = max(_TASK_WEIGHTS // inputs + 1, outputs // (torch.get_num_threads() * _TASKS_PER_THREAD))
        columns = even_share(max(outputs, 1), most, 2)
        self._multiply(
            -(-outputs // columns), out.data_ptr(), digits.data_ptr(), bias, *weight, groups, outputs, columns
        )
        return out
