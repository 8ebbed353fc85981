"""x @ weight.T + bias, from the weights as stored: they are widened on the way and never copied whole."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from workbench_kernels.cpu.checks import address, packed, refusal
from workbench_kernels.cpu.emit import ITEM_BYTES, Emitter, Value
from workbench_kernels.cpu.launch import Kernel, even_share
from workbench_kernels.cpu.matmul import panels
from workbench_kernels.cpu.matmul.tiles import (
    CACHE_LINE,
    DOT_COLUMNS,
    DOT_ROWS,
    dot_tile,
    next_block,
    pass_depth,
)
from workbench_kernels.cpu.target import LANES
from workbench_kernels.cpu.vectors import load_within, splat, store_within

_ROWS = 72  # tokens per task, so that a pass over all of them stays in the second
_PANEL = 24  # outputs that use one tile's rows of x before the next is loaded
_STREAM_AHEAD = 2048  # bytes
_TASK_WEIGHTS = 1 << 16  # the fewest worth handing to another thread, for one tile of tokens
_TASKS_PER_THREAD = 8
_PANEL_TOKENS = 48  # from here on, `panels` is quicker
_MAX_COLUMNS = 768  # keeps a task's block of the result in cache between passes


def _kernel_for(dtype: str) -> Kernel:
    dot, size = dot_tile(dtype), ITEM_BYTES[dtype]

    def multiply(arguments: Any, task: int) -> int:
        """One block of the result, `rows` by `columns`."""
        out, x, weight, bias, tokens, outputs, inputs, rows, columns, depth = arguments[0]
        stripes = -(-outputs // columns)
        top, left = task // stripes * rows, task % stripes * columns
        bottom, right = min(top + rows, tokens), min(left + columns, outputs)
        for row in range(top, bottom):
            for column in range(left, right, LANES):
                start = load_within(bias, column, right) if bias else splat(0.0)
                store_within(out + 4 * row * outputs, column, right, start)

        turns = -(-(bottom - top) // DOT_ROWS)
        pace, stride = -(-CACHE_LINE // turns), size * inputs
        # With one tile of tokens, memory sets the speed, and it serves a few long streams best: a tile's
        # columns lie `gap` apart. With more, each turn at a panel prefetches its share of the next.
        streams = tokens <= DOT_ROWS
        gap = -(-(right - left) // DOT_COLUMNS) if streams else 1
        end, panel, step = (left + gap, gap, 1) if streams else (right, _PANEL, DOT_COLUMNS)
        by_tile, k, first = streams and inputs > depth, 0, left
        panel = 1 if by_tile else panel
        while k < inputs and first < end:
            length = min(depth, inputs - k)
            next_panel = panel * stride if first + panel < end else (left - first) * stride + size * depth
            row, ahead = top, _STREAM_AHEAD if streams else next_panel
            for turn in range(turns):
                count = (bottom - row) // (turns - turn)
                for column in range(first, min(first + panel, end), step):
                    width = DOT_COLUMNS
                    if column + (width - 1) * gap >= right:
                        width = -(-(right - column) // gap)
                    dot(
                        out + 4 * (row * outputs + column), 4 * outputs, 4 * gap,
                        x + 4 * (row * inputs + k), 4 * inputs, count,
                        weight + column * stride + size * k, gap * stride, width,
                        length, ahead, pace,
                    )  # fmt: skip
                row += count
                ahead += size * length * pace // CACHE_LINE
            k, first = next_block(k, depth, inputs, first, panel, left, end, by_tile)
        return 0

    multiply.__name__ = f"multiply_{dtype}"  # a cache file each
    return Kernel(multiply, "q" * 10)


def _reader(dtype: str) -> panels.Reader:
    def read(emit: Emitter, weight: list[Value], inputs: Value, output: Value, first: Value) -> Value:
        address = emit.offset(weight[0], emit.offset(first, output, inputs), ITEM_BYTES[dtype])
        return emit.load(address, None, dtype)

    return read


_KERNELS = {getattr(torch, dtype): _kernel_for(dtype) for dtype in ITEM_BYTES}
_PANELS = {
    getattr(torch, dtype): panels.PanelProduct(dtype, _reader(dtype), 8 * size)
    for dtype, size in ITEM_BYTES.items()
}


@lru_cache(maxsize=1024)
def _plan(tokens: int, outputs: int, inputs: int, threads: int) -> tuple[int, int, int, int]:
    """The number of tasks, a task's rows and columns, and the inputs per pass."""
    if not (tokens and outputs):
        return 0, 1, 1, 1
    inputs, rows = max(inputs, 1), even_share(tokens, _ROWS, DOT_ROWS)
    bands, streams = -(-tokens // rows), tokens <= DOT_ROWS
    fewest = _TASK_WEIGHTS * DOT_ROWS // (inputs * rows) + 1
    most = max(fewest, outputs * bands // (threads * _TASKS_PER_THREAD))
    most, unit = (most, DOT_COLUMNS) if streams else (min(most, _MAX_COLUMNS), _PANEL)
    columns = even_share(outputs, most, unit)
    return bands * -(-outputs // columns), rows, columns, pass_depth(inputs)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None = None) -> Tensor:
    """x is float32, so the result is too, with or without `out_dtype`."""
    x = packed("x", x)
    tokens, inputs = x.shape
    outputs, dtype = weight.shape[0], weight.dtype
    if dtype not in _KERNELS:
        raise refusal("weight", weight, "float32, bfloat16 or float16")
    weights = address("weight", weight, (outputs, inputs), dtype)
    biases = 0 if bias is None else address("bias", bias, (outputs,))
    out = x.new_empty(tokens, outputs)
    if tokens >= _PANEL_TOKENS and panels.serves(inputs):
        return _PANELS[dtype](out, x, biases, (weights, 0, 0))
    tasks, rows, columns, depth = _plan(tokens, outputs, inputs, torch.get_num_threads())
    _KERNELS[dtype](
        tasks, out.data_ptr(), x.data_ptr(), weights, biases, tokens, outputs, inputs, rows, columns, depth
    )
    return out


def half_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """For half-precision activations: compute in float32 and round at most once."""
    return linear(x.float(), weight, None if bias is None else bias.float()).to(out_dtype or x.dtype)
