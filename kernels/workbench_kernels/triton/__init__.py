"""Triton kernels for CUDA. With TRITON_INTERPRET=1 the same source runs, slowly, on a CPU."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch
import triton
import triton.language as tl

from workbench_kernels.contract import Choice
from workbench_kernels.triton import (
    activations,
    attention,
    cache,
    delta,
    experts,
    gates,
    grouped,
    linear_int4,
    norms,
    rotary,
    rows,
    sampling,
)
from workbench_kernels.triton.tiles import OLDEST_CARD, Tiles, tiles_for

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
    "penalise": (sampling.penalise, "every row in one launch, from counts on the device"),
    "draw": (sampling.draw, "every row at once, with no sort"),
    "sigmoid_mul": (gates.sigmoid_mul, "one pass, in float32"),
    "gated_rms_norm": (gates.gated_rms_norm, "norm and gate in one pass"),
    "causal_conv": (delta.causal_conv, "convolution, SiLU and state in one launch"),
    "delta_rule": (
        delta.delta_rule,
        "the state stays in registers from a sequence's first token to its last",
    ),
    "delta_rows": (delta.delta_rows, "one backward scan for each query and head"),
    "route": (experts.route, "every token in one launch, with no sort"),
    "grouped_linear": (grouped.grouped_linear, "reads only the chosen experts"),
    "sum_experts": (experts.sum_experts, "the chosen and the shared experts in one pass"),
    "linear_fp8": (grouped.linear, "widened in registers"),
    "linear_integer": (grouped.linear, "widened in registers; the inputs are not rounded"),
    "grouped_linear_integer": (grouped.grouped_linear, "reads only the chosen experts, widened in registers"),
    "grouped_linear_fp8": (grouped.grouped_linear, "reads only the chosen experts, widened in registers"),
}
# What `batch_invariant` takes over from torch, or does in another way.
_IN_ONE_ORDER: dict[str, tuple[Callable[..., Any], str]] = {
    "gelu": (activations.gelu, "one pass, in float32"),
    "paged_attention": (attention.paged_attention, "decodes too take the prefill kernel, for one order"),
    "varlen_attention": (attention.varlen_attention, "each segment by itself, for one order"),
    "linear": (grouped.linear, "one size of tile, for one order"),
    "linear_int4": (linear_int4.linear_int4, "widened in registers for any number of tokens, for one order"),
    "log_softmax": (sampling.log_softmax, "a row a program, for one order"),
}
_TILED = (
    "varlen_attention",
    "paged_attention",
    "attention_rows",
    "linear_int4",
    "delta_rule",
    "grouped_linear",
    "linear_fp8",
    "grouped_linear_fp8",
    "linear_integer",
    "grouped_linear_integer",
)
_SDPA_PREFILL = (
    "split-KV decode; prefill by torch's float16 SDPA, as Triton uses no tensor cores on this card"
)


def card_capability(device: torch.device) -> tuple[int, int]:
    """With no card, as in the interpreter, the kernels take an A100's tiles."""
    on_card = device.type == "cuda" and torch.cuda.is_available()
    return torch.cuda.get_device_capability(device) if on_card else (8, 0)


@lru_cache
def _tiles(capability: tuple[int, int], dtype: torch.dtype, one_order: bool) -> Tiles:
    tiles = tiles_for(capability, dtype)
    return tiles.in_one_order() if one_order else tiles


def _linear_for_any_dtype(
    capability: tuple[int, int], x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:  # fmt: skip
    """A half-precision model has some products in float32, such as a LoRA's."""
    return grouped.linear(x, weight, bias, out_dtype, tiles=_tiles(capability, x.dtype, True))


def offer(device: torch.device, dtype: torch.dtype, one_order: bool = False) -> Offer:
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
    capability = card_capability(device)
    if capability < OLDEST_CARD:
        raise ValueError(
            f"The kernels need compute capability 7.5, above that of {torch.cuda.get_device_name(device)}"
        )
    if capability < (8, 0) and dtype == torch.bfloat16:
        raise ValueError(f"{torch.cuda.get_device_name(device)} has no bfloat16 arithmetic: use float16")

    tiles, served = _tiles(capability, dtype, one_order), {}
    note = " (in Triton's interpreter, which is slow)" if interpreted else ""
    for name, (function, reason) in (_SERVED | _IN_ONE_ORDER if one_order else _SERVED).items():
        if name == "paged_attention" and tiles.prefill_rows is None:
            reason = _SDPA_PREFILL
        tiled = partial(function, tiles=tiles) if name in _TILED else function
        served[name] = (tiled, Choice("triton", reason + note))
    if one_order:
        served["linear"] = partial(_linear_for_any_dtype, capability), served["linear"][1]
    return served
