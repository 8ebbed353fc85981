"""Fused ops behind one contract. This package knows tensors, and no model."""

from workbench_kernels.contract import PAGE_SIZE, Choice, Draws, Ops, PagedBatch, Segments
from workbench_kernels.fp8 import Fp8Matrix
from workbench_kernels.selection import KERNEL_SETS, select_ops

__all__ = [
    "KERNEL_SETS",
    "PAGE_SIZE",
    "Choice",
    "Draws",
    "Fp8Matrix",
    "Ops",
    "PagedBatch",
    "Segments",
    "select_ops",
]
