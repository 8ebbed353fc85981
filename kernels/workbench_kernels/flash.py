"""Vision attention on CUDA: flash-attn where it can serve, else torch's SDPA through the reference."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from workbench_kernels import reference
from workbench_kernels.contract import Choice, Segments

if TYPE_CHECKING:
    from workbench_kernels.selection import Offer


def varlen_attention(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    longest = max(segments.lengths)
    return flash_attn_varlen_func(
        q, k, v, segments.starts, segments.starts, longest, longest, softmax_scale=scale, causal=False
    )


def offer(device: torch.device, dtype: torch.dtype) -> Offer:
    obstacle = _obstacle(device, dtype)
    if obstacle:
        return {
            "varlen_attention": (reference.varlen_attention, Choice("reference", f"torch's SDPA: {obstacle}"))
        }
    return {"varlen_attention": (varlen_attention, Choice("flash-attn", "all segments in one launch"))}


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.float16, torch.bfloat16):
        return "flash-attn takes only float16 and bfloat16"
    if torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0):
        return "flash-attn needs compute capability 8.0"
    try:
        from flash_attn import flash_attn_varlen_func  # noqa: F401
    except Exception as error:  # A binary built for another torch can fail in any way.
        if isinstance(error, ModuleNotFoundError) and error.name == "flash_attn":
            return "flash-attn is not installed"
        problem = f"flash-attn is installed but does not load ({type(error).__name__}: {error})"
        remedy = f"Rebuild it for torch {torch.__version__}, or uninstall it."
        warnings.warn(f"{problem}, so torch's SDPA serves vision attention. {remedy}", RuntimeWarning, 2)
        return problem
    return None
