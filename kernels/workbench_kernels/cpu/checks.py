"""Kernels see bare addresses, so every tensor passes through here on its way to one."""

import torch
from torch import Tensor

FLOAT32 = torch.float32


def refusal(name: str, tensor: Tensor, wanted: str) -> ValueError:
    return ValueError(
        f"{name} is {tensor.dtype} on {tensor.device}, with shape {tuple(tensor.shape)} and strides "
        f"{tensor.stride()}. The CPU kernel needs {wanted}."
    )


def address(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype = FLOAT32) -> int:
    """The address of a tensor that must be contiguous."""
    if tensor.dtype is dtype and tensor.shape == shape and tensor.is_cpu and tensor.is_contiguous():
        return tensor.data_ptr()
    raise refusal(name, tensor, f"contiguous {dtype} on the CPU, with shape {tuple(shape)}")


def packed(name: str, tensor: Tensor, dtype: torch.dtype = FLOAT32) -> Tensor:
    """The tensor, or a copy if there are gaps between its rows. Hold the result while the kernel runs."""
    if tensor.dtype is dtype and tensor.is_cpu:
        if tensor.is_contiguous():
            return tensor
        if tensor.stride(-1) == 1:
            return tensor.contiguous()
    raise refusal(name, tensor, f"{dtype} on the CPU, with a contiguous last axis")


def head_view(name: str, tensor: Tensor, shape: tuple[int, int, int]) -> tuple[int, int, int]:
    """The address of a [tokens, heads, head_dim] view, and its token and head strides in bytes."""
    if tensor.dtype is FLOAT32 and tensor.shape == shape and tensor.is_cpu:
        token_stride, head_stride, item_stride = tensor.stride()
        if item_stride == 1:
            return tensor.data_ptr(), 4 * token_stride, 4 * head_stride
    raise refusal(name, tensor, f"{FLOAT32} on the CPU, with shape {tuple(shape)} and a contiguous last axis")


def row_view(name: str, tensor: Tensor, shape: tuple[int, int]) -> tuple[int, int]:
    """The address of a [tokens, width] view, and its token stride in bytes."""
    if tensor.dtype is FLOAT32 and tensor.shape == shape and tensor.is_cpu:
        token_stride, item_stride = tensor.stride()
        if item_stride == 1 or shape[1] == 1:
            return tensor.data_ptr(), 4 * token_stride
    raise refusal(name, tensor, f"{FLOAT32} on the CPU, with shape {tuple(shape)} and a contiguous last axis")
