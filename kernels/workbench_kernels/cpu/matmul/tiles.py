"""The two inner loops, each with a tile of sums held in registers. Strides are in bytes.

`dot_tile` runs its vectors along the summed axis, so it reads weights and keys as they are stored.
`outer_tile` runs them along the result's rows, as attention needs.

A product with weights has one order of summing, whichever kernel computes it. The inputs are cut into passes
by `pass_depth`. Within a pass, lane l sums inputs l, l + LANES and so on. `four_sums` then adds the lanes,
and the passes join the bias in turn. So a token's result does not depend on how many others there are.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils
from numba.extending import register_jitable

from workbench_kernels.cpu.emit import F32, I64, ITEM_BYTES, Emitter, Value, floats
from workbench_kernels.cpu.launch import even_share
from workbench_kernels.cpu.target import LANES, REGISTERS
from workbench_kernels.cpu.vectors import INT, NOTHING, primitive

DOT_ROWS, DOT_COLUMNS = (6, 4) if REGISTERS == 32 else (4, 3)
OUTER_ROWS, OUTER_VECTORS = 4, 4 if REGISTERS == 32 else 2
OUTER_WIDTH = OUTER_VECTORS * LANES
CACHE_LINE = 64
MAX_DEPTH = 1536  # inputs per pass, so that one tile's rows of x stay in the first-level cache


def pass_depth(inputs: int) -> int:
    """A multiple of every 4-bit group and FP8 block."""
    return even_share(max(inputs, 1), MAX_DEPTH, 128)


@register_jitable
def next_block(
    k: int, depth: int, inputs: int, first: int, panel: int, left: int, end: int, by_tile: bool
) -> tuple[int, int]:
    """The next pass's first input and output. `by_tile` keeps to one tile, so that it is read in order.

    One flat loop serves both orders, because a further loop around a tile slows it by a tenth.
    """
    if by_tile:
        return (k + depth, first) if k + depth < inputs else (0, first + panel)
    return (k, first + panel) if first + panel < end else (k + depth, left)


def accumulate(emit: Emitter, total: Value, a: Value, b: Value) -> None:
    emit.builder.store(emit.fma(a, b, emit.builder.load(total)), total)


def clamped_rows(emit: Emitter, address: Value, stride: Value, rows: Value, count: int) -> list[Value]:
    """`count` row addresses. Those past `rows` repeat the last, so that edges need no code of their own."""
    last = emit.builder.sub(rows, I64(1))
    return [emit.offset(address, emit.smaller(I64(row), last), stride) for row in range(count)]


def dot_products(
    emit: Emitter, dtype: str, xs: list[Value], ws: list[Value], depth: Value, ahead: Value, pace: Value
) -> list[Value]:
    """For each address in `xs`, its products with those in `ws`, in one short vector."""
    b, size = emit.builder, ITEM_BYTES[dtype]
    totals = [[cgutils.alloca_once_value(b, floats(0.0)) for _ in ws] for _ in xs]

    def step(index: Value, mask: Value = None) -> None:
        weights = [emit.load(emit.offset(w, index, size), mask, dtype) for w in ws]
        for x, row in zip(xs, totals):
            inputs = emit.load(emit.offset(x, index, 4), mask)
            for weight, total in zip(weights, row):
                accumulate(emit, total, inputs, weight)

    per_line = CACHE_LINE // size
    lines = b.udiv(depth, I64(per_line))
    with cgutils.for_range(b, lines) as line:
        for w in ws:
            emit.prefetch(b.add(w, emit.offset(ahead, line.index, pace)))
        for index in range(0, per_line, LANES):
            step(emit.offset(I64(index), line.index, per_line))
    with cgutils.for_range_slice(b, b.mul(lines, I64(per_line)), depth, I64(LANES)) as (index, _):
        step(index, emit.mask(b.sub(depth, index)))
    return [emit.four_sums([b.load(total) for total in row]) for row in totals]


def add_to_row(emit: Emitter, address: Value, step: Value, count: Value, sums: Value) -> None:
    """Add the first `count` lanes of `sums` to items that lie `step` bytes apart."""
    b = emit.builder
    whole = b.and_(b.icmp_signed("==", step, I64(4)), b.icmp_signed("==", count, I64(4)))
    with b.if_else(whole) as (as_vector, one_by_one):
        with as_vector:
            emit.store(address, b.fadd(emit.load_as(sums.type, address), sums))
        with one_by_one, cgutils.for_range(b, count) as lane:
            item = emit.pointer(emit.offset(address, lane.index, step), F32)
            b.store(b.fadd(b.load(item), b.extract_element(sums, lane.index)), item)


def dot_tile(dtype: str) -> Any:
    """The primitive for out[r, c] += x[r] . w[c], with w in `dtype`.

    It takes 1 to DOT_ROWS rows and 1 to DOT_COLUMNS columns. For each cache line that it reads of a row
    of w it prefetches once, starting `ahead` bytes past the row's start and moving on by `pace` bytes.
    """

    @primitive(NOTHING, *[INT] * 12)
    def tile(emit: Emitter, *arguments: Value) -> None:
        out, out_stride, out_step, x, x_stride, rows, w, w_stride, columns, depth, ahead, pace = arguments
        b = emit.builder
        ws = clamped_rows(emit, w, w_stride, columns, DOT_COLUMNS)
        sums = cgutils.alloca_once(b, ir.VectorType(F32, 4), size=DOT_ROWS)
        for count in range(1, DOT_ROWS + 1):
            with b.if_then(b.icmp_signed("==", rows, I64(count))):
                xs = [emit.offset(x, row, x_stride) for row in range(count)]
                for row, value in enumerate(dot_products(emit, dtype, xs, ws, depth, ahead, pace)):
                    b.store(value, b.gep(sums, [I64(row)]))
        with cgutils.for_range(b, rows) as loop:
            value = b.load(b.gep(sums, [loop.index]))
            add_to_row(emit, emit.offset(out, loop.index, out_stride), out_step, columns, value)

    return tile


def outer_tile(*, masked: bool = False, from_zero: bool = False) -> Any:
    """The primitive for out[r, :] += the sum over i of a[r, i] * b[i, :], for 1 to OUTER_ROWS rows.

    Rows of b and out have OUTER_WIDTH items, or if `masked` as many as the last argument, up to that.
    With `from_zero`, what `out` held is ignored.
    """

    @primitive(NOTHING, *[INT] * 10)
    def tile(emit: Emitter, *arguments: Value) -> None:
        out, out_stride, a, a_stride, a_step, rows, b, b_stride, depth, last = arguments
        builder, columns = emit.builder, range(0, OUTER_WIDTH, LANES)
        masks = [emit.mask(builder.sub(last, I64(column))) if masked else None for column in columns]

        def load_row(address: Value) -> list[Value]:
            return [emit.load(emit.offset(address, column, 4), mask) for column, mask in zip(columns, masks)]

        # Summing from zero keeps small terms from being rounded away against a large start.
        totals = [
            [cgutils.alloca_once_value(builder, floats(0.0)) for _ in columns] for _ in range(OUTER_ROWS)
        ]
        sources = clamped_rows(emit, a, a_stride, rows, OUTER_ROWS)
        with cgutils.for_range(builder, depth) as loop:
            vectors = load_row(emit.offset(b, loop.index, b_stride))
            for source, row in zip(sources, totals):
                factor = emit.splat(builder.load(emit.pointer(emit.offset(source, loop.index, a_step), F32)))
                for vector, total in zip(vectors, row):
                    accumulate(emit, total, factor, vector)
        for index, row in enumerate(totals):
            with cgutils.if_likely(builder, builder.icmp_signed(">", rows, I64(index))):
                address, values = emit.offset(out, index, out_stride), [builder.load(total) for total in row]
                if not from_zero:
                    values = list(map(builder.fadd, load_row(address), values))
                for column, mask, value in zip(columns, masks, values):
                    emit.store(emit.offset(address, column, 4), value, mask)

    return tile
