"""x @ weight.T + bias from 4-bit weights, which stay packed until they are in registers."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from workbench_kernels.cpu.checks import address, packed, refusal
from workbench_kernels.cpu.launch import Kernel, even_share
from workbench_kernels.cpu.matmul import int4_digits, panels
from workbench_kernels.cpu.matmul.int4_tiles import (
    LONE_COLUMNS,
    ORDER,
    TILE_COLUMNS,
    TILE_ROWS,
    int4_tile,
    reader,
)
from workbench_kernels.cpu.matmul.tiles import next_block, pass_depth
from workbench_kernels.cpu.target import LANES
from workbench_kernels.cpu.vectors import load_within, splat, store_within
from workbench_kernels.int4 import GROUP_SIZES, Int4Matrix

_ROWS, _MAX_COLUMNS = 64, 256  # of a task, so that a pass over it stays in the second-level cache
_TASK_WEIGHTS = 1 << 17  # the fewest worth handing to another thread
_TASKS_PER_THREAD = 8
_PANEL_TOKENS = 16  # from here on, panels are quicker


def _kernel_for(group: int) -> Kernel:
    dot = int4_tile(group)

    def multiply(arguments: Any, task: int) -> int:
        """One block of the result, `rows` by `columns`."""
        out, x, codes, zeros, scales, bias, tokens, outputs, inputs, rows, columns, depth = arguments[0]
        stripes, groups = -(-outputs // columns), inputs // group
        top, left = task // stripes * rows, task % stripes * columns
        bottom, right = min(top + rows, tokens), min(left + columns, outputs)
        for row in range(top, bottom):
            for column in range(left, right, LANES):
                start = load_within(bias, column, right) if bias else splat(0.0)
                store_within(out + 4 * row * outputs, column, right, start)

        # As in `linear`, a lone tile of tokens reads a few long streams: its columns lie `gap` apart.
        streams, across = tokens <= TILE_ROWS, LONE_COLUMNS if tokens == 1 else TILE_COLUMNS
        gap = -(-(right - left) // across) if streams else 1
        end, step = (left + gap, 1) if streams else (right, across)
        by_tile, k, first = streams and inputs > depth, 0, left
        panel = 1 if by_tile else end - left
        while k < inputs and first < end:
            earlier, length = k // group, min(depth, inputs - k) // group
            for row in range(top, bottom, TILE_ROWS):
                for column in range(first, first + panel, step):
                    width, at = across, column * groups + earlier
                    if column + (width - 1) * gap >= right:
                        width = -(-(right - column) // gap)
                    dot(
                        out + 4 * (row * outputs + column), 4 * outputs, 4 * gap,
                        x + 4 * (row * inputs + k), 4 * inputs, min(TILE_ROWS, bottom - row),
                        codes + at * (group // 2), zeros + at, scales + 4 * at, gap * groups, width, length,
                    )  # fmt: skip
            k, first = next_block(k, depth, inputs, first, panel, left, end, by_tile)
        return 0

    multiply.__name__ = f"multiply_int4_{group}"
    return Kernel(multiply, "q" * 12)


_KERNELS = {group: _kernel_for(group) for group in GROUP_SIZES}
_PANELS = {group: panels.PanelProduct(f"int4_{group}", reader(group), 4, ORDER) for group in GROUP_SIZES}
_DIGITS = {group: int4_digits.DigitProduct(group) for group in GROUP_SIZES if int4_digits.serves(group)}


@lru_cache(maxsize=1024)
def _plan(tokens: int, outputs: int, inputs: int, threads: int) -> tuple[int, int, int, int]:
    """The number of tasks, a task's rows and columns, and the inputs per pass."""
    if not (tokens and outputs):
        return 0, 1, 1, 1
    rows = even_share(tokens, _ROWS, TILE_ROWS)
    bands, fewest = -(-tokens // rows), _TASK_WEIGHTS * TILE_ROWS // (inputs * rows) + 1
    most = max(fewest, outputs * bands // (threads * _TASKS_PER_THREAD))
    columns = even_share(outputs, min(most, _MAX_COLUMNS) if tokens > TILE_ROWS else most, LONE_COLUMNS)
    return bands * -(-outputs // columns), rows, columns, pass_depth(inputs)


def linear_int4(
    x: Tensor, weight: Int4Matrix, bias: Tensor | None, out_dtype: torch.dtype | None = None,
    *, one_order: bool = False,
) -> Tensor:  # fmt: skip
    """x is float32, so the result is too, with or without `out_dtype`.

    A single token is multiplied in integers, which is quicker but rounds differently, unless `one_order`.
    """
    x = packed("x", x)
    tokens, inputs = x.shape
    outputs, groups = weight.scales.shape
    if not groups or inputs / groups not in _KERNELS:
        raise refusal("scales", weight.scales, f"a column for every 32, 64 or 128 of the {inputs} inputs")
    codes = address("codes", weight.codes, (outputs, inputs // 2), torch.uint8)
    zeros = address("zeros", weight.zeros, (outputs, groups), torch.uint8)
    scales = address("scales", weight.scales, (outputs, groups))
    biases = 0 if bias is None else address("bias", bias, (outputs,))
    out, group = x.new_empty(tokens, outputs), inputs // groups
    if tokens >= _PANEL_TOKENS and panels.serves(inputs):
        return _PANELS[group](out, x, biases, (codes, zeros, scales))
    if tokens == 1 and group in _DIGITS and not one_order:
        return _DIGITS[group](out, x, biases, (codes, zeros, scales))
    tasks, *block = _plan(tokens, outputs, inputs, torch.get_num_threads())
    _KERNELS[group](
        tasks, out.data_ptr(), x.data_ptr(), codes, zeros, scales, biases, tokens, outputs, inputs, *block
    )
    return out


linear_int4_in_one_order = partial(linear_int4, one_order=True)


def half_linear_int4(
    x: Tensor, weight: Int4Matrix, bias: Tensor | None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """For half-precision activations: compute in float32 and round at most once."""
    return linear_int4(x.float(), weight, None if bias is None else bias.float()).to(out_dtype or x.dtype)
