"""Read a checkpoint's quantisation settings, and give a model the 4-bit projections that it calls for."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from workbench.errors import InputError
from workbench.layers.linear import Linear
from workbench.layers.quantized.int4_formats import Scheme
from workbench.layers.quantized.linear_int4 import Int4Linear
from workbench.models.loading.checkpoint import Checkpoint
from workbench_kernels.int4 import BLOCK

METHODS = ("gptq", "awq")
# Each layout that can be read, and what it adds to a stored zero.
_LAYOUTS = {"gptq": {"gptq": 1, "gptq_v2": 0}, "awq": {"gemm": 0}}


def read_scheme(checkpoint: Checkpoint, asked: str | None = None) -> Scheme | None:
    """None for an unquantised checkpoint. `asked` is the caller's `quantization`, which must agree."""
    config = checkpoint.text_config.get("quantization_config") or checkpoint.config.get("quantization_config")
    scheme = _parse(checkpoint.name, config) if config else None
    if asked is not None and (scheme is None or scheme.method != asked):
        found = f"quantised with {scheme.method}" if scheme else "not quantised"
        raise InputError(
            f"quantization={asked!r}, but {checkpoint.name!r} is {found}, and weights are never converted: "
            f"leave quantization out, or load a release made with {asked}."
        )
    return scheme


def use_int4(model: nn.Module, scheme: Scheme, is_packed: Callable[[str], bool]) -> None:
    """Replace each projection for whose stored name `is_packed` holds."""
    for path, module in list(model.named_modules()):
        if isinstance(module, Linear) and any(is_packed(stem) for stem, _, _ in module.stems(path)):
            model.set_submodule(path, Int4Linear(module, scheme))


def _parse(name: str, config: Mapping[str, Any]) -> Scheme:
    def refusal(what: str) -> InputError:
        return InputError(
            f"{name!r} is quantised with {what}, which is not supported: load a GPTQ-Int4, a 4-bit AWQ or "
            "an unquantised release."
        )

    method = str(config.get("quant_method")).lower()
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
