"""Threaded vector kernels for CPUs, compiled by Numba at first use and cached on disk."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from workbench_kernels.contract import Choice

if TYPE_CHECKING:
    from workbench_kernels.selection import Offer


def offer(device: torch.device, dtype: torch.dtype, one_order: bool = False) -> Offer:
    """The ops served for activations of `dtype` on `device`. Raises ImportError on a CPU without Numba.

    `one_order` changes only `linear_int4`. Every other kernel has one order of summing as it is.
    """
    if device.type != "cpu" or dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return {}
    from workbench_kernels.cpu import attention, delta, experts, rowwise, sampling, target
    from workbench_kernels.cpu.matmul import grouped, linear, linear_int4, linear_integer

    choice = Choice("cpu", f"Numba kernels on {32 * target.LANES}-bit vectors, with float32 sums")
    # Logits are float32 whatever the activations are.
    served: Offer = {"penalise": (sampling.penalise, choice), "draw": (sampling.draw, choice)}
    rounding = Choice(
        "cpu", f"Numba kernels on {32 * target.LANES}-bit vectors, with inputs rounded to integers"
    )
    served["linear_integer"] = linear_integer.linear_integer, rounding
    served["grouped_linear_integer"] = linear_integer.grouped_linear_integer, rounding
    if dtype != torch.float32:
        return served | {
            "linear": (linear.half_linear, choice),
            "linear_int4": (linear_int4.half_linear_int4, choice),
            "linear_fp8": (grouped.half_linear_fp8, choice),
            "grouped_linear": (grouped.half_grouped_linear, choice),
            "grouped_linear_fp8": (grouped.half_grouped_linear_fp8, choice),
        }
    functions = (
        linear.linear,
        linear_int4.linear_int4,
        attention.paged_attention,
        attention.varlen_attention,
        rowwise.rms_norm,
        rowwise.add_rms_norm,
        rowwise.gated_rms_norm,
        rowwise.sigmoid_mul,
        rowwise.layer_norm,
        rowwise.silu_and_mul,
        rowwise.quick_gelu,
        rowwise.gelu,
        rowwise.rotary,
        rowwise.write_kv,
        delta.causal_conv,
        delta.delta_rule,
        delta.delta_rows,
        experts.route,
        experts.sum_experts,
        grouped.grouped_linear,
        grouped.linear_fp8,
        grouped.grouped_linear_fp8,
    )
    served |= {function.__name__: (function, choice) for function in functions}
    if one_order:
        served["linear_int4"] = linear_int4.linear_int4_in_one_order, choice
    return served
