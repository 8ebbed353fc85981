"""Vision attention on CUDA: flash-attn, else one of torch's own variable-length kernels, else the reference.

torch's kernels are called by name. On Hopper its public `varlen_attn` and SDPA prefer cuDNN, which builds a
plan for each new length, and so for each new size of picture. `sdpa_kernel` would change that for every
thread of the process.
"""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from workbench_kernels import reference
from workbench_kernels.contract import Choice, Segments

if TYPE_CHECKING:
    from workbench_kernels.selection import Offer


def with_flash_attn(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    longest = max(segments.lengths)
    return flash_attn_varlen_func(
        q, k, v, segments.starts, segments.starts, longest, longest, softmax_scale=scale, causal=False
    )


def with_torch(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    starts, longest = segments.starts, max(segments.lengths)
    out, *_ = torch.ops.aten._flash_attention_forward(
        *map(_aligned, (q, k, v)), starts, starts, longest, longest,
        dropout_p=0.0, is_causal=False, return_debug_mask=False, scale=scale,
    )  # fmt: skip
    return out[..., : q.shape[-1]].contiguous()


def with_efficient(q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Tensor:
    """For cards too old for flash attention. Unlike SDPA, it never falls back on the whole score matrix."""
    starts, longest = segments.starts, max(segments.lengths)
    out, *_ = torch.ops.aten._efficient_attention_forward(
        *(_aligned(x)[None] for x in (q, k, v)), None, starts, starts, longest, longest,
        dropout_p=0.0, custom_mask_type=0, scale=scale,
    )  # fmt: skip
    return out[0, ..., : q.shape[-1]].contiguous()


def _aligned(x: Tensor) -> Tensor:
    """torch's kernels read heads 16 bytes at a time. flash-attn pads like this by itself."""
    missing = -x.shape[-1] % 8
    return torch.nn.functional.pad(x, (0, missing)) if missing else x


def offer(device: torch.device, dtype: torch.dtype) -> Offer:
    if dtype not in (torch.float16, torch.bfloat16):
        return _sdpa("flash attention takes only float16 and bfloat16")
    if torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0):
        reason = "its memory-efficient kernel: flash attention needs compute capability 8.0"
        return {"varlen_attention": (with_efficient, Choice("torch", reason))}
    if (absence := _why_no_package()) is None:
        return {"varlen_attention": (with_flash_attn, Choice("flash-attn", "all segments in one launch"))}
    if not torch.backends.cuda.is_flash_attention_available():
        return _sdpa(f"{absence}, and this torch was built without flash attention")
    return {"varlen_attention": (with_torch, Choice("torch", f"its variable-length flash kernel: {absence}"))}


def _sdpa(reason: str) -> Offer:
    return {"varlen_attention": (reference.varlen_attention, Choice("reference", f"torch's SDPA: {reason}"))}


def _why_no_package() -> str | None:
    try:
        from flash_attn import flash_attn_varlen_func  # noqa: F401
    except Exception as error:  # A binary built for another torch can fail in any way.
        if isinstance(error, ModuleNotFoundError) and error.name == "flash_attn":
            return "flash-attn is not installed"
        problem = f"flash-attn is installed but does not load ({type(error).__name__}: {error})"
        remedy = f"Rebuild it for torch {torch.__version__}, or uninstall it."
        warnings.warn(f"{problem}, so torch serves vision attention. {remedy}", RuntimeWarning, 2)
        return problem
    return None
