"""The one place where kernels are launched, which lets tests record launches on a machine with no card."""

from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# Elements per program in the kernels that only stream memory.
_TILE = 1024


def _count(start: int, stop: int, step: int) -> Iterator[int]:
    while start < stop:
        yield start
        start = start + step


# Under NumPy 2.4, Triton 3.6's interpreter fails on a `range` whose bounds are known only at run time.
steps = _count if triton.knobs.runtime.interpret else tl.range


def run(kernel: Any, grid: tuple[int, ...], first: Tensor, *args: Any, **options: Any) -> None:
    """Launch on the card that holds `first`. Left alone, Triton takes the thread's current card."""
    if 0 in grid:
        return
    with torch.cuda.device(first.device.index if first.is_cuda else -1):
        kernel[grid](first, *args, **options)


def tiles(count: int, size: int) -> int:
    return -(-count // size)


def padded(size: int) -> int:
    """The next power of two, which every side of a tile must be."""
    return 1 << (size - 1).bit_length()


def rows_per_tile(columns: int) -> int:
    return max(1, _TILE // columns)
