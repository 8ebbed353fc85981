"""x @ weight.T + bias for many tokens, on processors with only sixteen registers.

There the tiles that widen weights in registers spend too much of their time on that. Here a panel of weights
is widened once, transposed into a small buffer, and used for all of a task's tokens.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from numba.core import cgutils
from torch import Tensor

from workbench_kernels.cpu.emit import F32, I64, Emitter, Value, floats
from workbench_kernels.cpu.launch import Kernel, even_share
from workbench_kernels.cpu.matmul.tiles import CACHE_LINE, accumulate, clamped_rows
from workbench_kernels.cpu.target import LANES, REGISTERS
from workbench_kernels.cpu.vectors import INT, NOTHING, primitive, splat, stack_floats, store

# Emits the load of weight[output, input : input + LANES] as float32. Its arguments: the weight's three
# addresses, the number of inputs, the output and the input.
Reader = Callable[[Emitter, list[Value], Value, Value, Value], Value]

_TILE_ROWS, _WIDTH = 6, 2 * LANES
_DEPTH = 1024  # inputs in a panel
_RUN = 256  # inputs that are summed in one chain: longer ones would round worse than the other tiles
_ROWS, _COLUMNS = 360, 256  # of a task, at most
_TASKS_PER_THREAD = 6
_AHEAD = 64  # inputs
_LINE_FLOATS = CACHE_LINE // 4

_new_panel, _new_row = stack_floats(_DEPTH * _WIDTH), stack_floats(_WIDTH)


def serves(inputs: int) -> bool:
    return REGISTERS == 16 and inputs > 0 and inputs % LANES == 0


def _transposed(emit: Emitter, rows: list[Value]) -> list[Value]:
    """Each round swaps one bit of a value's row number with that bit of its lane number."""
    for bit in (1 << power for power in range(LANES.bit_length() - 1)):
        low = [lane + LANES - bit if lane & bit else lane for lane in range(LANES)]
        high = [lane + LANES if lane & bit else lane + bit for lane in range(LANES)]
        rows = [emit.shuffle(rows[r & ~bit], rows[r | bit], high if r & bit else low) for r in range(LANES)]
    return rows


def _filler(read: Reader) -> Any:
    """The primitive for panel[i, c] = weight[column + c, k + i]."""

    @primitive(NOTHING, *[INT] * 9)
    def fill(emit: Emitter, *arguments: Value) -> None:
        panel, *weight, inputs, column, width, k, depth = arguments
        b = emit.builder
        with (
            cgutils.for_range_slice(b, I64(0), I64(_WIDTH), I64(LANES)) as (c, _),
            cgutils.for_range_slice(b, I64(0), depth, I64(LANES)) as (i, _),
        ):
            last = b.sub(width, I64(1))
            outputs = [b.add(column, emit.smaller(emit.offset(c, lane), last)) for lane in range(LANES)]
            rows = [read(emit, weight, inputs, output, b.add(k, i)) for output in outputs]
            corner = emit.offset(panel, emit.offset(c, i, _WIDTH), 4)
            for lane, vector in enumerate(_transposed(emit, rows)):
                emit.store(emit.offset(corner, lane * _WIDTH, 4), vector)

    return fill


@primitive(NOTHING, *[INT] * 11)
def _tile(emit: Emitter, *arguments: Value) -> None:
    """out[r, :width] = start[r, :width] + x[r, :depth] @ panel. Strides are in bytes.

    The next call's rows of x lie `jump` bytes past the ends of these.
    """
    out, out_stride, start, start_stride, x, x_stride, rows, panel, width, depth, jump = arguments
    b, columns = emit.builder, range(0, _WIDTH, LANES)
    xs = clamped_rows(emit, x, x_stride, rows, _TILE_ROWS)
    totals = [[cgutils.alloca_once_value(b, floats(0.0)) for _ in columns] for _ in xs]
    for row in range(_TILE_ROWS):
        emit.prefetch(emit.offset(out, row, out_stride))

    def step(i: Value) -> None:
        weights = [emit.load(emit.offset(panel, emit.offset(I64(c), i, _WIDTH), 4)) for c in columns]
        for source, sums in zip(xs, totals):
            factor = emit.splat(b.load(emit.pointer(emit.offset(source, i, 4), F32)))
            for weight, total in zip(weights, sums):
                accumulate(emit, total, factor, weight)

    whole = b.and_(depth, I64(-_LINE_FLOATS))
    with cgutils.for_range_slice(b, I64(0), whole, I64(_LINE_FLOATS)) as (first, _):
        # Only a little ahead, since rows that lie a multiple of 4 KiB apart share one set of the cache.
        soon = emit.offset(first, _AHEAD)
        wrap = b.select(b.icmp_signed("<", soon, depth), I64(0), jump)
        for source in xs:
            emit.prefetch(b.add(emit.offset(source, soon, 4), wrap))
        for i in range(_LINE_FLOATS):
            step(emit.offset(first, i))
    with cgutils.for_range_slice(b, whole, depth, I64(1)) as (i, _):
        step(i)

    def finish(masks: list[Value]) -> None:
        for row, sums in enumerate(totals):
            with cgutils.if_likely(b, b.icmp_signed(">", rows, I64(row))):
                for c, total, mask in zip(columns, sums, masks):
                    before = emit.load(emit.offset(emit.offset(start, row, start_stride), c, 4), mask)
                    address = emit.offset(emit.offset(out, row, out_stride), c, 4)
                    emit.store(address, b.fadd(before, b.load(total)), mask)

    with b.if_else(b.icmp_signed("==", width, I64(_WIDTH)), likely=True) as (full, edge):
        with full:
            finish([None] * len(columns))
        with edge:
            finish([emit.mask(b.sub(width, I64(c))) for c in columns])


@lru_cache(maxsize=1024)
def _plan(tokens: int, outputs: int, threads: int) -> tuple[int, int, int]:
    """The number of tasks, and a task's rows and columns."""
    rows = even_share(tokens, _ROWS, _TILE_ROWS)
    bands = -(-tokens // rows)
    most = min(_COLUMNS, outputs * bands // (threads * _TASKS_PER_THREAD) + 1)
    columns = even_share(outputs, most, _WIDTH) if outputs else 1
    return bands * -(-outputs // columns), rows, columns


class PanelProduct:
    """The product for one format of weights. `name` tells its compiled code from that of the others."""

    def __init__(self, name: str, read: Reader) -> None:
        fill = _filler(read)

        def multiply(arguments: Any, task: int) -> int:
            out, x, bias, w0, w1, w2, tokens, outputs, inputs, rows, columns = arguments[0]
            stripes = -(-outputs // columns)
            top, left = task // stripes * rows, task % stripes * columns
            bottom, right = min(top + rows, tokens), min(left + columns, outputs)
            panel, zeros = _new_panel(), _new_row()
            for lane in range(0, _WIDTH, LANES):
                store(zeros, lane, splat(0.0))
            for k in range(0, inputs, _DEPTH):
                depth = min(_DEPTH, inputs - k)
                for column in range(left, right, _WIDTH):
                    width = min(_WIDTH, right - column)
                    fill(panel, w0, w1, w2, inputs, column, width, k, depth)
                    for row in range(top, bottom, _TILE_ROWS):
                        corner = out + 4 * (row * outputs + column)
                        for i in range(0, depth, _RUN):
                            start = corner if k + i else bias + 4 * column if bias else zeros
                            jump = 0 if i + _RUN < depth else 4 * (_TILE_ROWS * inputs - depth)
                            _tile(
                                corner, 4 * outputs, start, 4 * outputs if k + i else 0,
                                x + 4 * (row * inputs + k + i), 4 * inputs, min(_TILE_ROWS, bottom - row),
                                panel + 4 * _WIDTH * i, width, min(_RUN, depth - i), jump,
                            )  # fmt: skip
            return 0

        multiply.__name__ = f"multiply_panels_{name}"
        self._kernel = Kernel(multiply, "q" * 11)

    def __call__(self, out: Tensor, x: Tensor, bias: int, weight: tuple[int, int, int]) -> Tensor:
        """`out` and `x` are contiguous. The rest are addresses, that of no bias being 0."""
        (tokens, inputs), outputs = x.shape, out.shape[1]
        tasks, rows, columns = _plan(tokens, outputs, torch.get_num_threads())
        self._kernel(
            tasks, out.data_ptr(), x.data_ptr(), bias, *weight, tokens, outputs, inputs, rows, columns
        )
        return out
