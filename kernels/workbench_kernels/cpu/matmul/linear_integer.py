"""Products with 8-bit and 4-bit weights in the integer units. The inputs are rounded first.

A dense product is the case of a single expert.
"""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from workbench_kernels.cpu.checks import address, refusal, row_view
from workbench_kernels.cpu.launch import Kernel, even_share
from workbench_kernels.cpu.matmul.grouped import BAD_EXPERT, choices_of, expert_of
from workbench_kernels.cpu.matmul.integer_tiles import (
    AHEAD,
    STREAMS,
    TILE_ROWS,
    integer_tiles,
    record_bytes,
    rounder,
    words_of,
)
from workbench_kernels.cpu.matmul.tiles import CACHE_LINE
from workbench_kernels.cpu.target import LANES
from workbench_kernels.cpu.vectors import load_within, read_int32, stack_floats, store, write_int64
from workbench_kernels.integer import GROUPS, TILE, IntegerMatrix

_BAND = 128  # rows that pass by a tile of weights before the next is read
_TASK_INPUTS = 1 << 15  # that are rounded in one task
_TASK_PRODUCTS = 1 << 18  # the fewest worth handing to another thread
_TASKS_PER_THREAD = 8

_new_table, _new_group = stack_floats(4 * _BAND), stack_floats(max(GROUPS.values()))


def _kernels_for(bits: int) -> tuple[Kernel, Kernel]:
    round_group, product = rounder(bits), integer_tiles(bits)
    group, record, words = GROUPS[bits], record_bytes(bits), words_of(bits)

    def round_rows(arguments: Any, task: int) -> int:
        records, x, x_stride, tokens, inputs, rows = arguments[0]
        count, padded = -(-inputs // group), _new_group()
        for row in range(task * rows, min((task + 1) * rows, tokens)):
            for index in range(count):
                source, left = x + row * x_stride + 4 * group * index, inputs - group * index
                if left < group:
                    for i in range(0, group, LANES):
                        store(padded, i, load_within(source, i, left))
                    source = padded
                round_group(records + (row * count + index) * record, source)
        return 0

    def multiply(arguments: Any, task: int) -> int:
        """A stripe of one expert's tiles, for all the rows that chose it."""
        out, records, repeats, bias, chosen, rows, experts, outputs, count, span = arguments[0][:10]
        codes, groups, scales = arguments[0][10:]
        tiles = -(-outputs // TILE)
        stripes, size = -(-tiles // span), count * words * CACHE_LINE
        expert, first = expert_of(chosen, rows, experts, task // stripes, task == 0), task % stripes * span
        if expert < 0:
            return expert == BAD_EXPERT
        codes += expert * tiles * size
        groups += expert * tiles * count * 2 * TILE
        scales += expert * tiles * 4 * TILE
        table, held, end = _new_table(), 0, min(first + span, tiles)
        for row in range(rows):
            if not chosen or read_int32(chosen, row) == expert:
                write_int64(table, 2 * held, records + row // repeats * count * record)
                write_int64(table, 2 * held + 1, out + 4 * row * outputs)
                held += 1
            if held == _BAND or (held and row == rows - 1):
                # With one pass, memory sets the speed, and it serves long streams best. With more,
                # each pass prefetches its share of the next tile.
                passes = -(-held // TILE_ROWS)
                gap = -(-(end - first) // (STREAMS if passes == 1 else 1))
                pace, ahead = -(-CACHE_LINE // passes), AHEAD if passes == 1 else size
                for index in range(first, first + gap):
                    done = 0
                    for turn in range(passes):
                        height = (held - done) // (passes - turn)
                        product(
                            table + 16 * done, height, index, gap, -(-(end - index) // gap), outputs, count,
                            codes, groups, scales, bias, ahead + turn * count * words * pace, pace,
                        )  # fmt: skip
                        done += height
                held = 0
        return 0

    round_rows.__name__, multiply.__name__ = f"round_rows_{bits}", f"multiply_integer_{bits}"
    return Kernel(round_rows, "q" * 6), Kernel(multiply, "q" * 13)


_KERNELS = {bits: _kernels_for(bits) for bits in GROUPS}
_layout = lru_cache(maxsize=1024)(IntegerMatrix.layout)


@lru_cache(maxsize=1024)
def _plan(rows: int, experts: int, outputs: int, inputs: int, threads: int) -> tuple[int, int]:
    """The number of tasks, and the tiles in each."""
    tiles, used = -(-outputs // TILE), min(rows, experts)
    fewest = _TASK_PRODUCTS // (TILE * inputs * -(-rows // (used * TILE_ROWS))) + 1
    span = even_share(tiles, max(fewest, tiles * used // (threads * _TASKS_PER_THREAD)), 1)
    return used * -(-tiles // span), span


def _multiply(x: Tensor, weight: IntegerMatrix, bias: Tensor | None, experts: Tensor | None) -> Tensor:
    if len(weight.shape) != (2 if experts is None else 3):
        raise refusal("codes", weight.codes, "an axis of experts if and only if the rows choose experts")
    tokens, (outputs, inputs), bits = len(x), weight.shape[-2:], weight.bits
    source = row_view("x", x, (tokens, inputs))
    stored = [
        address(name, getattr(weight, name), shape, dtype)
        for name, (dtype, shape) in _layout(bits, weight.shape).items()
    ]
    biases = 0 if bias is None else address("bias", bias, (outputs,))
    chosen, rows, count = choices_of(x, experts, weight.shape[0])
    out, groups = x.new_empty(rows, outputs), -(-inputs // GROUPS[bits])
    if rows and outputs:
        round_rows, multiply = _KERNELS[bits]
        records, each = x.new_empty(tokens, groups, record_bytes(bits) // 4), _TASK_INPUTS // inputs + 1
        round_rows(-(-tokens // each), records.data_ptr(), *source, tokens, inputs, each)
        tasks, span = _plan(rows, count, outputs, inputs, torch.get_num_threads())
        if multiply(
            tasks, out.data_ptr(), records.data_ptr(), rows // tokens, biases, chosen, rows, count,
            outputs, groups, span, *stored,
        ):  # fmt: skip
            raise IndexError(f"An expert's number is outside 0 to {count - 1}.")
    return out


def linear_integer(
    x: Tensor, weight: IntegerMatrix, bias: Tensor | None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """Half-precision activations are widened, and the result is rounded at most once."""
    if x.dtype is torch.float32:
        return _multiply(x, weight, bias, None)
    return _multiply(x.float(), weight, None if bias is None else bias.float(), None).to(out_dtype or x.dtype)


def grouped_linear_integer(x: Tensor, weight: IntegerMatrix, experts: Tensor) -> Tensor:
    return _multiply(x.float(), weight, None, experts).to(x.dtype)
