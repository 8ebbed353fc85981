"""LLVM instructions on float32 vectors. All are generic, so LLVM picks the processor's own.

Memory is named by int64 byte addresses. A mask keeps a load or store inside its tensor.
"""

import math
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from workbench_kernels.cpu.target import CONVERTS_FLOAT16, HAS_PAIR_PRODUCTS, LANES

Value = Any  # an llvmlite value
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


def floats(value: float) -> Value:
    return FLOATS([value] * LANES)


def ints(value: int) -> Value:
    return INTS([value] * LANES)


class Emitter:
    """Adds vector instructions to the function that `builder` is writing."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def offset(self, address: Value, index: Value | int, stride: Value | int = 1) -> Value:
        """address + index * stride."""
        index, stride = (I64(n) if isinstance(n, int) else n for n in (index, stride))
        return self.builder.add(address, self.builder.mul(index, stride))

    def smaller(self, a: Value, b: Value) -> Value:
        return self.builder.select(self.builder.icmp_signed("<", a, b), a, b)

    def pointer(self, address: Value, kind: ir.Type) -> Value:
        return self.builder.inttoptr(address, kind.as_pointer())

    def shuffle(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(I32, len(lanes))(list(lanes)))

    def transposed(self, rows: Sequence[Value]) -> Sequence[Value]:
        """Of LANES vectors. Each round swaps one bit of a value's row number with that bit of its lane's."""
        for bit in (1 << power for power in range(LANES.bit_length() - 1)):
            low = [lane + LANES - bit if lane & bit else lane for lane in range(LANES)]
            high = [lane + LANES if lane & bit else lane + bit for lane in range(LANES)]
            rows = [
                self.shuffle(rows[r & ~bit], rows[r | bit], high if r & bit else low) for r in range(LANES)
            ]
        return rows

    def splat(self, scalar: Value) -> Value:
        first = self.builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, I32(0))
        return self.shuffle(first, first, [0] * LANES)

    def mask(self, count: Value) -> Value:
        """True in the first `count` lanes. `count` may be negative, or above LANES."""
        limit = self.splat(self.builder.trunc(self.smaller(count, I64(LANES)), I32))
        return self.builder.icmp_signed("<", INTS(list(range(LANES))), limit)

    def load_as(self, kind: ir.Type, address: Value, mask: Value = None) -> Value:
        """Lanes outside the mask are zero."""
        pointer = self.pointer(address, kind)
        if mask is None:
            return self.builder.load(pointer, align=1)
        name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
        return self.call(name, kind, pointer, I32(1), mask, kind(None))

    def load(self, address: Value, mask: Value = None, dtype: str = "float32") -> Value:
        """A vector of `dtype`, widened to float32."""
        raw = self.load_as(FLOATS if dtype == "float32" else ir.VectorType(I16, LANES), address, mask)
        if dtype == "bfloat16":
            return self.builder.bitcast(self.builder.shl(self.builder.zext(raw, INTS), ints(16)), FLOATS)
        return self.widen_float16(raw) if dtype == "float16" else raw

    def widen_float16(self, raw: Value) -> Value:
        b = self.builder
        if CONVERTS_FLOAT16:
            return b.fpext(b.bitcast(raw, ir.VectorType(ir.HalfType(), LANES)), FLOATS)
        # Without the instruction LLVM calls a C runtime function that Numba does not link.
        bits = b.shl(b.sext(raw, INTS), ints(13))
        finite = b.fmul(b.bitcast(b.and_(bits, ints(~0x70000000)), FLOATS), floats(2.0**112))
        special = b.icmp_signed("==", b.and_(bits, ints(0x0F800000)), ints(0x0F800000))
        return b.select(special, b.bitcast(b.or_(bits, ints(0x70000000)), FLOATS), finite)

    def store(self, address: Value, value: Value, mask: Value = None) -> None:
        pointer = self.pointer(address, value.type)
        if mask is None:
            self.builder.store(value, pointer, align=1)
        else:
            self.call(
                f"llvm.masked.store.v{value.type.count}f32.p0", ir.VoidType(), value, pointer, I32(1), mask
            )

    def prefetch(self, address: Value) -> None:
        """Ask for a cache line. Any address is safe."""
        read, all_levels, data = I32(0), I32(3), I32(1)
        self.call("llvm.prefetch.p0", ir.VoidType(), self.pointer(address, I32), read, all_levels, data)

    def in_turn(self, value: Value) -> Value:
        """`value`, computed before any later one. LLVM would regroup integer sums until they spill."""
        if not HAS_PAIR_PRODUCTS:
            return value
        empty = ir.FunctionType(value.type, [value.type])
        return self.builder.asm(empty, "", "=v,0" if LANES == 16 else "=x,0", [value], side_effect=True)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)

    def maximum(self, a: Value, b: Value) -> Value:
        """`b` where either is NaN."""
        return self.builder.select(self.builder.fcmp_ordered(">", a, b), a, b)

    def exp(self, x: Value) -> Value:
        """e^x as 2^n e^r with |r| <= ln(2) / 2. Zero below -87 and infinite above 88."""
        b = self.builder
        rounder = floats(1.5 * 2**23)  # adding it leaves the nearest integer in the low bits
        shifted = self.fma(x, floats(1 / math.log(2)), rounder)
        n = b.fsub(shifted, rounder)
        coarse = 355 / 512  # ln(2) to so few bits that n * coarse is exact
        r = self.fma(n, floats(coarse - math.log(2)), self.fma(n, floats(-coarse), x))
        series = floats(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = self.fma(series, r, floats(1 / math.factorial(power)))
        scale = b.bitcast(b.shl(b.add(b.bitcast(shifted, INTS), ints(127)), ints(23)), FLOATS)
        result = b.select(b.fcmp_ordered("<", x, floats(-87.0)), floats(0.0), b.fmul(series, scale))
        return b.select(b.fcmp_ordered(">", x, floats(88.0)), floats(math.inf), result)

    def four_sums(self, vectors: Sequence[Value]) -> Value:
        """The sums of up to four vectors, in the lanes of one short vector."""

        def fold(a: Value, b: Value, first: list[int], distance: int) -> Value:
            second = [lane + distance for lane in first]
            return self.builder.fadd(self.shuffle(a, b, first), self.shuffle(a, b, second))

        # Shuffles within groups of four lanes are the cheap ones, so those come first.
        a, b, c, d = list(vectors) + [floats(0.0)] * (4 - len(vectors))
        groups = range(0, LANES, 4)
        interleaved = [g + lane for g in groups for lane in (0, LANES, 1, LANES + 1)]
        paired = [g + lane for g in groups for lane in (0, 1, LANES, LANES + 1)]
        sums = fold(fold(a, b, interleaved, 2), fold(c, d, interleaved, 2), paired, 2)
        while (half := sums.type.count // 2) >= 4:
            sums = fold(sums, sums, list(range(half)), half)
        return sums

    def sum_as_lanes(self, vectors: Sequence[Value]) -> Value:
        """The sum of LANES vectors, in the order in which `four_sums` adds the lanes of one."""
        add = self.builder.fadd
        sums = [add(add(a, c), add(b, d)) for a, b, c, d in zip(*(vectors[lane::4] for lane in range(4)))]
        while half := len(sums) // 2:
            sums = list(map(add, sums[:half], sums[half:]))
        return sums[0]
