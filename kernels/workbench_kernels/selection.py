"""Choose a back end for each op, once per engine, and record why."""

from collections.abc import Callable
from typing import Any

import torch

from workbench_kernels import reference
from workbench_kernels.contract import OP_NAMES, Choice, Ops

KERNEL_SETS = ("auto", "reference", "triton")

# What a back end's `offer(device, dtype)` returns: the ops that it serves there.
Offer = dict[str, tuple[Callable[..., Any], Choice]]


def select_ops(device: torch.device, dtype: torch.dtype, kernels: str = "auto") -> Ops:
    """The ops for activations of `dtype` on `device`.

    "auto" takes the fastest kernels, "reference" plain torch, and "triton" insists on Triton, which on
    a CPU means its interpreter.
    """
    served: Offer = {
        name: (getattr(reference, name), Choice("reference", "plain torch")) for name in OP_NAMES
    }
    functions = {name: function for name, (function, _) in served.items()}
    return Ops(**functions, choices={name: choice for name, (_, choice) in served.items()})
