"""Triton kernels for CUDA. With TRITON_INTERPRET=1 the same source runs, slowly, on a CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.language as tl

from workbench_kernels.contract import Choice
from workbench_kernels.triton import activations, attention, cache, linear_int4, norms, rotary, rows

if TYPE_CHECKING:
    from workbench_kernels.selection import Offer

_SERVED: dict[str, tuple[Callable[..., Any], str]] = {
    "rms_norm": (norms.rms_norm, "one pass, with float32 sums"),
    "add_rms_norm": (norms.add_rms_norm, "residual sum and norm in one pass"),
    "layer_norm": (norms.layer_norm, "one pass, with float32 sums"),
    "silu_and_mul": (activations.silu_and_mul, "gate and product in one pass"),
    "quick_gelu": (activations.quick_gelu, "one pass, in float32"),
    "rotary": (rotary.rotary, "queries and keys in one launch"),
    "write_kv": (cache.write_kv, "keys and values in one launch"),
    "paged_attention": (attention.paged_attention, "tiled prefill and split-KV decode, straight from pages"),
    "attention_rows": (rows.attention_rows, "float32 scores, straight from pages"),
    "linear_int4": (linear_int4.linear_int4, "widened in registers, or for many tokens in panels for cuBLAS"),
}


def offer(device: torch.device, dtype: torch.dtype) -> Offer:
    """Raises ValueError where Triton cannot serve."""
    # Triton settles this as each function is defined, its own library's included.
    interpreted = not any(isinstance(f, triton.JITFunction) for f in (tl.sum, norms.rms_norm_kernel))
    if device.type != "cuda" and not interpreted:
        raise ValueError(
            f"Triton runs on {device.type} only in its interpreter: start Python with TRITON_INTERPRET=1, "
            'or use kernels="auto"'
        )
    if interpreted and dtype == torch.bfloat16:
        raise ValueError("Triton's interpreter multiplies bfloat16 wrongly: use float32 or float16")
    if not interpreted and torch.cuda.is_available() and torch.cuda.get_device_capability(device) < (8, 0):
        raise ValueError(
            f"Triton needs compute capability 8.0, above that of {torch.cuda.get_device_name(device)}"
        )
    note = " (in Triton's interpreter, which is slow)" if interpreted else ""
    return {name: (function, Choice("triton", reason + note)) for name, (function, reason) in _SERVED.items()}
