"""x @ weight.T + bias, from the weights as stored: they are widened in registers and never copied."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from workbench_kernels.cpu.checks import address, packed, refusal
from workbench_kernels.cpu.emit import ITEM_BYTES
from workbench_kernels.cpu.launch import Kernel
from workbench_kernels.cpu.target import LANES
from workbench_kernels.cpu.tiles import CACHE_LINE, DOT_COLUMNS, DOT_ROWS, dot_tile
from workbench_kernels.cpu.vectors import load_within, store_within

_DEPTH = 1536  # inputs per pass, so that one tile's rows of x stay in the first-level cache
_ROWS = 72  # tokens per task, so that a pass over all of them stays in the second
_PANEL = 24  # outputs that use one tile's rows of x before the next is loaded
_TASK_BYTES = 1 << 16  # the fewest weights worth handing to another thread
_TASKS_PER_THREAD = 16


def _kernel_for(dtype: str) -> Kernel:
    dot, size = dot_tile(dtype), ITEM_BYTES[dtype]

    def multiply(arguments: Any, task: int) -> int:
        """One block of the result. While it works on a panel of weights, it prefetches the next."""
        out, x, weight, bias, tokens, outputs, inputs, rows, columns, depth, panel = arguments[0]
        stripes = -(-outputs // columns)
        top, left = task // stripes * rows, task % stripes * columns
        bottom, right = min(top + rows, tokens), min(left + columns, outputs)
        for row in range(top, bottom):
            for column in range(left, right, LANES):
                start = load_within(bias, column, right if bias else 0)
                store_within(out + 4 * row * outputs, column, right, start)
        passes = -(-(bottom - top) // DOT_ROWS)
        pace, stride = -(-CACHE_LINE // passes), size * inputs
        for k in range(0, inputs, depth):
            length = min(depth, inputs - k)
            for first in range(left, right, panel):
                ahead = panel * stride if first + panel < right else (left - first) * stride + size * depth
                row = top
                for turn in range(passes):
                    count = (bottom - row) // (passes - turn)
                    for column in range(first, min(first + panel, right), DOT_COLUMNS):
                        dot(
                            out + 4 * (row * outputs + column), 4 * outputs,
                            x + 4 * (row * inputs + k), 4 * inputs, count,
                            weight + column * stride + size * k, stride, min(DOT_COLUMNS, right - column),
                            length, ahead, pace,
                        )  # fmt: skip
                    row += count
                    ahead += size * length * pace // CACHE_LINE
        return 0

    multiply.__name__ = f"multiply_{dtype}"  # a cache file each
    return Kernel(multiply, "q" * 11)


_KERNELS = {getattr(torch, dtype): _kernel_for(dtype) for dtype in ITEM_BYTES}


@lru_cache(maxsize=1024)
def _plan(tokens: int, outputs: int, inputs: int, threads: int) -> tuple[int, int, int, int, int]:
    """The number of tasks, a task's rows and columns, the inputs per pass, and the columns of a panel."""

    def even_share(total: int, most: int, unit: int) -> int:
        parts = -(-total // most)
        return -(-total // (parts * unit)) * unit

    if not (tokens and outputs):
        return 0, 1, 1, 1, 1
    rows = even_share(tokens, _ROWS, DOT_ROWS)
    bands = -(-tokens // rows)
    streams = tokens <= DOT_ROWS
    panel = DOT_COLUMNS if streams else _PANEL
    depth = max(inputs, 1) if streams or not inputs else even_share(inputs, _DEPTH, 32)
    fewest = _TASK_BYTES // (2 * max(inputs, 1) * -(-rows // DOT_ROWS))
    columns = max(fewest, outputs * bands // (threads * _TASKS_PER_THREAD), 1)
    columns = even_share(outputs, columns if streams else min(columns, 768), 48 if outputs > 96 else 12)
    return bands * -(-outputs // columns), rows, columns, depth, panel


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x = packed("x", x)
    tokens, inputs = x.shape
    outputs, dtype = weight.shape[0], weight.dtype
    if dtype not in _KERNELS:
        raise refusal("weight", weight, "float32, bfloat16 or float16")
    weights = address("weight", weight, (outputs, inputs), dtype)
    biases = 0 if bias is None else address("bias", bias, (outputs,))
    out = x.new_empty(tokens, outputs)
    tasks, rows, columns, depth, panel = _plan(tokens, outputs, inputs, torch.get_num_threads())
    _KERNELS[dtype](
        tasks,
        out.data_ptr(),
        x.data_ptr(),
        weights,
        biases,
        tokens,
        outputs,
        inputs,
        rows,
        columns,
        depth,
        panel,
    )
    return out


def half_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For half-precision activations: compute in float32 and round once."""
    return linear(x.float(), weight, None if bias is None else bias.float()).to(x.dtype)
