"""The inner loops for FP8 weights, which are widened with integer instructions."""

from llvmlite import ir
from numba.core import cgutils

from workbench_kernels.cpu.emit import F32, I8, I16, I64, Emitter, Value, floats
from workbench_kernels.cpu.matmul.tiles import accumulate
from workbench_kernels.cpu.target import LANES


def _widen(emit: Emitter, codes: Value) -> list[Value]:
    """A 256th of each code's value: its bits, moved into a float16, mean just that, subnormals included."""
    b, count = emit.builder, codes.type.count
    words = ir.VectorType(I16, count)
    bits = b.and_(b.shl(b.sext(codes, words), words([7] * count)), words([~0x4000] * count))
    return [emit.widen_float16(emit.shuffle(bits, bits, range(i, i + LANES))) for i in range(0, count, LANES)]


def _scale(emit: Emitter, scales: Value, block: Value) -> Value:
    scale = emit.builder.load(emit.pointer(emit.offset(scales, block, 4), F32))
    return emit.splat(emit.builder.fmul(scale, F32(256.0)))


def scale_row(
    emit: Emitter, scales: Value, output: Value, inputs: Value, height: Value, width: Value
) -> Value:
    """The address of an output's scales, for blocks of `height` by `width`."""
    b = emit.builder
    blocks = b.udiv(b.add(inputs, b.sub(width, I64(1))), width)
    return emit.offset(scales, b.mul(b.udiv(output, height), blocks), 4)


def read(emit: Emitter, weight: list[Value], inputs: Value, output: Value, first: Value) -> Value:
    """A `panels.Reader`. The third of `weight` is a block's height * 256 + its width."""
    (codes, scales, block), b = weight, emit.builder
    height, width = b.lshr(block, I64(8)), b.and_(block, I64(255))
    scale = _scale(emit, scale_row(emit, scales, output, inputs, height, width), b.udiv(first, width))
    raw = emit.load_as(ir.VectorType(I8, LANES), b.add(codes, emit.offset(first, output, inputs)))
    return b.fmul(_widen(emit, raw)[0], scale)


def dot_products(
    emit: Emitter,
    xs: list[Value],
    ws: list[Value],
    scales: list[Value],
    depth: Value,
    width: Value,
    ahead: int,
) -> list[Value]:
    """As `tiles.dot_products`, for rows of codes whose scales each cover `width` inputs."""
    b, pair = emit.builder, 2 * LANES
    totals = [[cgutils.alloca_once_value(b, floats(0.0)) for _ in ws] for _ in xs]

    def step(index: Value, factors: list[Value], count: int, mask: Value = None) -> None:
        for column, (w, factor) in enumerate(zip(ws, factors)):
            codes = emit.load_as(ir.VectorType(I8, count), b.add(w, index), mask)
            for part, values in enumerate(_widen(emit, codes)):
                weights, at = b.fmul(values, factor), emit.offset(index, part * LANES)
                for x, row in zip(xs, totals):
                    accumulate(emit, row[column], emit.load(emit.offset(x, at, 4), mask), weights)

    with cgutils.for_range_slice(b, I64(0), depth, width) as (first, block):
        factors = [_scale(emit, row, block) for row in scales]
        for w in ws:
            emit.prefetch(emit.offset(b.add(w, first), ahead))
            emit.prefetch(emit.offset(b.add(w, first), ahead + 64))
        end = emit.smaller(b.add(first, width), depth)
        whole = b.and_(end, I64(-pair))
        with cgutils.for_range_slice(b, first, whole, I64(pair)) as (index, _):
            step(index, factors, pair)
        with cgutils.for_range_slice(b, whole, end, I64(LANES)) as (index, _):
            step(index, factors, LANES, emit.mask(b.sub(end, index)))
    return [emit.four_sums([b.load(total) for total in row]) for row in totals]
