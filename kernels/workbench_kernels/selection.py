"""Choose a back end for each op, once per engine, and record why."""

import warnings
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch

from workbench_kernels import flash, reference
from workbench_kernels.contract import EXTRA_OPS, OP_NAMES, Choice, Ops
from workbench_kernels.selfcheck import check_ops

KERNEL_SETS = ("auto", "reference", "triton")

# What a back end's `offer(device, dtype, one_order)` returns: the ops that it serves there.
Offer = dict[str, tuple[Callable[..., Any], Choice]]


def select_ops(
    device: torch.device,
    dtype: torch.dtype,
    kernels: str = "auto",
    *,
    heads: int = 12,
    kv_heads: int = 2,
    head_dim: int = 128,
    self_check: bool = True,
    extra_ops: Collection[str] = (),
    batch_invariant: bool | None = False,
) -> Ops:
    """The ops for activations of `dtype` on `device`.

    "auto" takes the fastest kernels, "reference" plain torch, and "triton" insists on Triton, which on
    a CPU means its interpreter. Outside the interpreter, each fused op is first compared with the reference
    at the given head counts, and replaced by it, with a warning, if they differ. A CPU remembers a pass.
    Of `EXTRA_OPS`, only those in `extra_ops` are compared, so a model must name those that it uses.
    With `batch_invariant`, every sum has one order, and a ValueError names any op that cannot keep to that.
    None asks for it only where the CPU kernels can give it.
    """
    if kernels not in KERNEL_SETS:
        raise ValueError(f"kernels={kernels!r} is not known: use one of {', '.join(KERNEL_SETS)}")
    if unknown := set(extra_ops) - set(EXTRA_OPS):
        raise ValueError(f"extra_ops has {sorted(unknown)}: use only {', '.join(EXTRA_OPS)}")
    if kernels == "reference":
        return _promised(_plain('plain torch, as kernels="reference" asks'), batch_invariant)

    on_cpu_kernels = device.type == "cpu" and kernels == "auto"
    one_order = on_cpu_kernels if batch_invariant is None else batch_invariant
    served = _plain(f"plain torch: no fused kernel for {str(dtype).removeprefix('torch.')} on {device.type}")
    if kernels == "triton":
        served |= _plain("plain torch: Triton does not serve this op")
        served |= _offer("triton", device, dtype, one_order)
    elif device.type in ("cpu", "cuda"):
        try:
            served |= _offer("cpu" if device.type == "cpu" else "triton", device, dtype, one_order)
        except ValueError as error:
            warnings.warn(f"Using plain torch, which is slower. {error}", RuntimeWarning, stacklevel=2)
            served = _plain(f"plain torch: {error}")
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim}
    used = [name for name in OP_NAMES if name not in EXTRA_OPS or name in extra_ops]
    if device.type == "cuda":
        if not one_order:
            served |= _plain("cuBLAS, through torch", ["linear"]) | flash.offer(device, dtype)
        if self_check and torch.cuda.is_available():
            served |= _replacements(served, used, device, dtype, sizes)
    elif self_check and any(choice.backend == "cpu" for _, choice in served.values()):
        from workbench_kernels.cpu.passed import PassedCheck

        passed = PassedCheck(str(dtype), sizes, used, one_order)
        if not passed.is_recorded():
            replacements = _replacements(served, used, device, dtype, sizes)
            served |= replacements
            if not replacements:
                passed.record()
    return _promised(served, batch_invariant if one_order else False)


def _promised(served: Offer, batch_invariant: bool | None) -> Ops:
    """The ops, marked as batch-invariant if that is wanted and all that an answer depends on is our own."""
    # On a CPU, torch gives each row of a softmax to one thread. Attention rows are only ever read.
    harmless = {"attention_rows", "log_softmax"} if served["draw"][1].backend == "cpu" else {"attention_rows"}
    ops = _assemble(served)
    for name, choice in ops.choices.items():
        if choice.backend not in ("cpu", "triton") and name not in harmless:
            if batch_invariant:
                raise ValueError(
                    f"batch_invariant=True needs our own kernels, but {name} runs on {choice.reason}. "
                    "Use a card with Triton or a CPU with float32 arithmetic, or leave batch_invariant out."
                )
            return ops
    return replace(ops, batch_invariant=batch_invariant is not False)


def _replacements(
    served: Offer, used: list[str], device: torch.device, dtype: torch.dtype, sizes: dict[str, int]
) -> Offer:
    """The reference, with a warning, for each fused op that fails its self-check."""
    fused = [name for name in used if served[name][1].backend != "reference"]
    replacements: Offer = {}
    for name, check in check_ops(_assemble(served), device, dtype, names=fused, **sizes).items():
        if not check.ok:
            problem = f"the {served[name][1].backend} kernel for {name} failed its self-check ({check})"
            warnings.warn(f"Using plain torch, which is slower: {problem}", RuntimeWarning, stacklevel=3)
            replacements |= _plain(f"plain torch: {problem}", [name])
    return replacements


def _offer(backend: str, device: torch.device, dtype: torch.dtype, one_order: bool) -> Offer:
    """Imported only now, because Triton and Numba are slow to import and either may be absent."""
    try:
        return import_module(f"workbench_kernels.{backend}").offer(device, dtype, one_order)
    except ImportError as error:
        package = "numba" if backend == "cpu" else "triton"
        raise ValueError(f"The {backend} kernels do not load ({error}): install {package}") from error


def _plain(reason: str, names: Iterable[str] = OP_NAMES) -> Offer:
    return {name: (getattr(reference, name), Choice("reference", reason)) for name in names}


def _assemble(served: Offer) -> Ops:
    functions: dict[str, Any] = {name: function for name, (function, _) in served.items()}
    return Ops(**functions, choices={name: choice for name, (_, choice) in served.items()})
