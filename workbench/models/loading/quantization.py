"""Read a checkpoint's quantisation settings, and give a model the projections that they call for."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from workbench.errors import InputError
from workbench.layers.linear import GroupedLinear, Linear
from workbench.layers.quantized.int4_formats import Scheme
from workbench.layers.quantized.linear_fp8 import Fp8GroupedLinear, Fp8Linear, Fp8Scheme
from workbench.layers.quantized.linear_int4 import Int4Linear
from workbench.layers.quantized.linear_integer import IntegerGroupedLinear, IntegerLinear, Rounding, TiedHead
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.model import Model
from workbench_kernels.fp8 import BLOCK_WIDTHS
from workbench_kernels.int4 import BLOCK

Quantization = Scheme | Fp8Scheme
ROUNDINGS = {"int8": Rounding(8), "int4": Rounding(4)}
# Routers and a delta net's gates are tiny, and an error in one changes all that it steers.
GATES = (".gate", ".shared_expert_gate", ".in_proj_a", ".in_proj_b")
METHODS = ("gptq", "awq")
# Each layout that can be read, and what it adds to a stored zero.
_LAYOUTS = {"gptq": {"gptq": 1, "gptq_v2": 0}, "awq": {"gemm": 0}}


def read_scheme(checkpoint: Checkpoint, asked: str | None = None) -> Quantization | None:
    """None for an unquantised checkpoint. `asked` is the caller's `quantization`, which must agree."""
    config = checkpoint.text_config.get("quantization_config") or checkpoint.config.get("quantization_config")
    scheme = _parse(checkpoint.name, config) if config else None
    if asked in ROUNDINGS:
        if scheme is not None:
            raise InputError(
                f"quantization={asked!r} rounds a checkpoint of 16 or 32 bits, but {checkpoint.name!r} is "
                f"already quantised with {scheme.method}: leave quantization out, or load the plain release."
            )
    elif asked is not None and (scheme is None or scheme.method != asked):
        found = f"quantised with {scheme.method}" if scheme else "not quantised"
        raise InputError(
            f"quantization={asked!r}, but {checkpoint.name!r} is {found}, and only 'int8' and 'int4' convert "
            f"weights: leave quantization out, or load a release made with {asked}."
        )
    return scheme


def use_rounded(model: Model, rounding: Rounding, device: torch.device) -> None:
    """Replace the projections that are to be rounded as they load. docs/quantization.md gives the reasons."""
    on_cpu = device.type == "cpu"
    for path, module in list(model.named_modules()):
        if not isinstance(module, Linear | GroupedLinear) or (path.startswith("visual.") and not on_cpu):
            continue
        reads_pixels = isinstance(module, Linear) and len(module.stored_inputs) > 1
        if not reads_pixels and not any(stem.endswith(GATES) for stem, _, _ in module.stems(path)):
            packed = IntegerLinear if isinstance(module, Linear) else IntegerGroupedLinear
            model.set_submodule(path, packed(module, rounding.bits if path.startswith("model.") else 8))
    if model.lm_head is None:
        head = Linear(model.spec.width, model.spec.vocab_size, bias=False)
        model.tied_head = TiedHead(head, rounding.bits if on_cpu else 8)


def use_quantized(model: nn.Module, scheme: Quantization, is_packed: Callable[[str], bool]) -> None:
    """Replace each projection for whose stored name `is_packed` holds."""
    for path, module in list(model.named_modules()):
        if isinstance(module, GroupedLinear) and isinstance(scheme, Scheme):
            raise InputError(
                f"The model is quantised with {scheme.method}, which is not supported for a mixture of "
                "experts: load its FP8 or unquantised release."
            )
        if isinstance(module, Linear | GroupedLinear) and any(is_packed(s) for s, _, _ in module.stems(path)):
            if isinstance(scheme, Scheme):
                model.set_submodule(path, Int4Linear(module, scheme))
            else:
                packed = Fp8Linear if isinstance(module, Linear) else Fp8GroupedLinear
                model.set_submodule(path, packed(module, scheme))


def _parse(name: str, config: Mapping[str, Any]) -> Quantization:
    def refusal(what: str) -> InputError:
        return InputError(
            f"{name!r} is quantised with {what}, which is not supported: load a GPTQ-Int4, a 4-bit AWQ, "
            "an FP8 in blocks or an unquantised release."
        )

    method = str(config.get("quant_method")).lower()
    if method == "fp8":
        if (activations := config.get("activation_scheme", "dynamic")) != "dynamic":
            raise refusal(f"'fp8' and {activations!r} scales for activations")
        match block := config.get("weight_block_size"):
            case [int(height), int(width)] if height > 0 and width in BLOCK_WIDTHS:
                return Fp8Scheme((height, width))
        raise refusal(f"'fp8' at weight_block_size {block!r} (a block is {BLOCK_WIDTHS} inputs wide)")
    if method not in METHODS:
        raise refusal(repr(method))
    if (bits := config.get("bits", 4)) != 4:
        raise refusal(f"{bits}-bit {method}")
    named = config.get("version") if method == "awq" else config.get("checkpoint_format")
    layout = str(named or config.get("format") or next(iter(_LAYOUTS[method]))).lower()
    if layout not in _LAYOUTS[method]:
        raise refusal(f"{method} in the {layout!r} layout")
    if not config.get("zero_point", True):
        raise refusal(f"{method} and no zero_point")
    if config.get("dynamic"):
        raise refusal(f"{method} and 'dynamic' settings for each module")
    group = config.get("group_size", 128)
    if not isinstance(group, int) or (group != -1 and (group < BLOCK or group % BLOCK)):
        raise refusal(f"{method} at group_size {group!r} (not a multiple of {BLOCK})")
    return Scheme(method, None if group == -1 else group, _LAYOUTS[method][layout])
