"""x @ weight.T + bias for many tokens, on processors with only sixteen registers.

There the tiles that widen weights in registers spend too much of their time on that. Here a panel of weights
is widened once, transposed into a small buffer, and used for all of a task's tokens.

The sums keep the order of `tiles.py`. What is a lane there is a chain here, and the chains run one after
another. So the panel and a copy of x are both laid out by chain, and then by step within the chain.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numba.core import cgutils
from torch import Tensor

from workbench_kernels.cpu.emit import F32, FLOATS, I64, Emitter, Value, floats
from workbench_kernels.cpu.launch import Kernel, even_share, kernel
from workbench_kernels.cpu.matmul.tiles import CACHE_LINE, MAX_DEPTH, accumulate, clamped_rows, pass_depth
from workbench_kernels.cpu.target import LANES, REGISTERS
from workbench_kernels.cpu.vectors import INT, NOTHING, primitive, splat, stack_floats, store

# Emits the load of weight[output, input : input + LANES] as float32. Its arguments: the weight's three
# addresses, the number of inputs, the output and the input.
Reader = Callable[[Emitter, list[Value], Value, Value, Value], Value]

_TILE_ROWS, _WIDTH = 6, 2 * LANES
_COLUMN_STARTS = range(0, _WIDTH, LANES)
_UNROLLED = 8  # steps
_ROWS, _COLUMNS = 360, 256  # of a task, at most
_TASKS_PER_THREAD = 6
_AHEAD = 1024  # bytes of x

# A chain has a spare step, or all would start in one set of the cache.
_new_panel, _new_row = stack_floats((MAX_DEPTH + LANES) * _WIDTH), stack_floats(_WIDTH)


def serves(inputs: int) -> bool:
    return REGISTERS == 16 and inputs > 0 and inputs % LANES == 0


def _filler(read: Reader) -> Any:
    """The primitive for panel[chain, step, c] = weight[column + c, k + step * LANES + chain]."""

    @primitive(NOTHING, *[INT] * 9)
    def fill(emit: Emitter, *arguments: Value) -> None:
        panel, *weight, inputs, column, width, k, steps = arguments
        b = emit.builder
        with (
            cgutils.for_range_slice(b, I64(0), I64(_WIDTH), I64(LANES)) as (c, _),
            cgutils.for_range(b, steps) as step,
        ):
            last = b.sub(width, I64(1))
            outputs = [b.add(column, emit.smaller(emit.offset(c, lane), last)) for lane in range(LANES)]
            rows = [
                read(emit, weight, inputs, output, emit.offset(k, step.index, LANES)) for output in outputs
            ]
            corner = emit.offset(panel, emit.offset(c, step.index, _WIDTH), 4)
            for chain, vector in enumerate(emit.transposed(rows)):
                emit.store(emit.offset(corner, emit.offset(steps, 1), 4 * _WIDTH * chain), vector)

    return fill


@primitive(NOTHING, *[INT] * 5)
def _copy_tile(emit: Emitter, out: Value, x: Value, x_stride: Value, rows: Value, steps: Value) -> None:
    """out[chain, step, r] = x[r, step * LANES + chain]."""
    xs = clamped_rows(emit, x, x_stride, rows, _TILE_ROWS)
    with cgutils.for_range(emit.builder, steps) as step:
        for top in range(0, _TILE_ROWS, LANES):
            some = [emit.load(emit.offset(source, step.index, 4 * LANES)) for source in xs[top : top + LANES]]
            for chain, vector in enumerate(emit.transposed(some + [FLOATS(None)] * (LANES - len(some)))):
                place = emit.offset(I64(top), emit.offset(step.index, chain, steps), _TILE_ROWS)
                emit.store(emit.offset(out, place, 4), emit.shuffle(vector, vector, range(len(some))))


@kernel("q" * 6)
def _copy_inputs(arguments: Any, task: int) -> int:
    """One tile of tokens, into [pass, tile, chain, step, row]."""
    out, x, tokens, padded, inputs, most = arguments[0]
    row = task * _TILE_ROWS
    for k in range(0, inputs, most):
        depth = min(most, inputs - k)
        _copy_tile(
            out + 4 * (k * padded + row * depth), x + 4 * (row * inputs + k), 4 * inputs,
            min(_TILE_ROWS, tokens - row), depth // LANES,
        )  # fmt: skip
    return 0


def _chain(emit: Emitter, order: Sequence[int], x: Value, panel: Value, steps: Value) -> list[Value]:
    """One chain's sums, by row and then by column."""
    b = emit.builder
    totals = [[cgutils.alloca_once_value(b, floats(0.0)) for _ in _COLUMN_STARTS] for _ in range(_TILE_ROWS)]

    def advance(start: Value, stop: Value, count: int) -> None:
        with cgutils.for_range_slice(b, start, stop, I64(count)) as (first, _):
            xs, rows = emit.offset(x, first, 4 * _TILE_ROWS), emit.offset(panel, first, 4 * _WIDTH)
            for byte in range(0, 4 * _TILE_ROWS * count, CACHE_LINE):
                emit.prefetch(emit.offset(xs, _AHEAD + byte))
            for step in (base + i for base in range(0, count, len(order)) for i in order):
                weights = [emit.load(emit.offset(rows, step * _WIDTH + c, 4)) for c in _COLUMN_STARTS]
                for row, sums in enumerate(totals):
                    factor = emit.splat(
                        b.load(emit.pointer(emit.offset(xs, step * _TILE_ROWS + row, 4), F32))
                    )
                    for weight, total in zip(weights, sums):
                        accumulate(emit, total, factor, weight)

    whole = b.and_(steps, I64(-_UNROLLED))
    advance(I64(0), whole, _UNROLLED)
    advance(whole, steps, len(order))
    return [b.load(total) for sums in totals for total in sums]


def _tile(order: Sequence[int]) -> Any:
    """The primitive for out[r, :width] = start[r, :width] + x[r] @ panel. Strides are in bytes.

    Meanwhile it fetches a pass of 16-bit weights from `ahead` on.
    """

    @primitive(NOTHING, *[INT] * 10)
    def tile(emit: Emitter, *arguments: Value) -> None:
        out, out_stride, start, start_stride, x, rows, panel, width, steps, ahead = arguments
        b, count = emit.builder, _TILE_ROWS * len(_COLUMN_STARTS)
        chains = cgutils.alloca_once(b, FLOATS, size=LANES * count)
        for row in range(_TILE_ROWS):
            emit.prefetch(emit.offset(out, row, out_stride))
        with cgutils.for_range(b, I64(LANES)) as chain:
            for byte in range(0, 2 * MAX_DEPTH // LANES, CACHE_LINE):
                emit.prefetch(emit.offset(emit.offset(ahead, chain.index, 2 * MAX_DEPTH // LANES), byte))
            own_x = emit.offset(x, b.mul(chain.index, steps), 4 * _TILE_ROWS)
            own_panel = emit.offset(panel, b.mul(chain.index, emit.offset(steps, 1)), 4 * _WIDTH)
            for index, total in enumerate(_chain(emit, order, own_x, own_panel, steps)):
                b.store(total, b.gep(chains, [emit.offset(I64(index), chain.index, count)]))

        def finish(masks: list[Value]) -> None:
            with cgutils.for_range(b, rows) as row:
                for part, (c, mask) in enumerate(zip(_COLUMN_STARTS, masks)):
                    first = b.gep(chains, [emit.offset(I64(part), row.index, len(masks))])
                    total = emit.sum_as_lanes([b.load(b.gep(first, [I64(n * count)])) for n in range(LANES)])
                    before = emit.load(emit.offset(emit.offset(start, row.index, start_stride), c, 4), mask)
                    address = emit.offset(emit.offset(out, row.index, out_stride), c, 4)
                    emit.store(address, b.fadd(before, total), mask)

        with b.if_else(b.icmp_signed("==", width, I64(_WIDTH)), likely=True) as (full, edge):
            with full:
                finish([None] * len(_COLUMN_STARTS))
            with edge:
                finish([emit.mask(b.sub(width, I64(c))) for c in _COLUMN_STARTS])

    return tile


class PanelProduct:
    """The product for one format of weights. `name` tells its compiled code from that of the others."""

    def __init__(self, name: str, read: Reader, bits: int, order: Sequence[int] = (0,)) -> None:
        """A weight has `bits` bits. `order` is that in which the format's other tile takes its registers."""
        fill, tile = _filler(read), _tile(order)

        def multiply(arguments: Any, task: int) -> int:
            out, x, bias, w0, w1, w2, tokens, padded, outputs, inputs, columns, most = arguments[0]
            left, right = task * columns, min(task * columns + columns, outputs)
            panel, zeros = _new_panel(), _new_row()
            for lane in range(0, _WIDTH, LANES):
                store(zeros, lane, splat(0.0))
            for k in range(0, inputs, most):
                depth = min(most, inputs - k)
                for column in range(left, right, _WIDTH):
                    width = min(_WIDTH, right - column)
                    fill(panel, w0, w1, w2, inputs, column, width, k, depth // LANES)
                    for row in range(0, tokens, _TILE_ROWS):
                        corner = out + 4 * (row * outputs + column)
                        start = corner if k else bias + 4 * column if bias else zeros
                        coming = column + _WIDTH + min(row // _TILE_ROWS, _WIDTH - 1)  # of the next panel
                        tile(
                            corner, 4 * outputs, start, 4 * outputs if k else 0,
                            x + 4 * (k * padded + row * depth), min(_TILE_ROWS, tokens - row),
                            panel, width, depth // LANES, w0 + (coming * inputs + k) * bits // 8,
                        )  # fmt: skip
            return 0

        multiply.__name__ = f"multiply_panels_{name}"
        self._kernel = Kernel(multiply, "q" * 12)

    def __call__(self, out: Tensor, x: Tensor, bias: int, weight: tuple[int, int, int]) -> Tensor:
        """`out` and `x` are contiguous. The rest are addresses, that of no bias being 0."""
        (tokens, inputs), outputs = x.shape, out.shape[1]
        most = min(_COLUMNS, outputs // (torch.get_num_threads() * _TASKS_PER_THREAD) + 1)
        rows, columns = even_share(tokens, _ROWS, _TILE_ROWS), even_share(max(outputs, 1), most, _WIDTH)
        copy, depth = x.new_empty(rows, inputs), pass_depth(inputs)
        for top in range(0, tokens, rows):
            count, source = min(rows, tokens - top), x.data_ptr() + 4 * top * inputs
            _copy_inputs(-(-count // _TILE_ROWS), copy.data_ptr(), source, count, rows, inputs, depth)
            self._kernel(
                -(-outputs // columns), out.data_ptr() + 4 * top * outputs, copy.data_ptr(), bias, *weight,
                count, rows, outputs, inputs, columns, depth,
            )  # fmt: skip
        return out
