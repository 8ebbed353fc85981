"""From a checkpoint to a model on its device, in the right dtypes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce

import torch

from workbench.errors import InputError, unknown_name
from workbench.layers.parameter import allocate
from workbench.layers.slots import slots_of
from workbench.models.family import Family
from workbench.models.model import Model
from workbench.models.weights import Stored, check_weights, fill_weights

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_ALIASES = {"float": "float32", "half": "float16"}


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype  # of the matrices
    compute: torch.dtype  # of activations, the KV cache, norms and biases


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """None stands for "auto"."""
    name = str(dtype).removeprefix("torch.")
    name = _ALIASES.get(name, name)
    if name != "auto" and name not in DTYPES:
        raise unknown_name("dtype", dtype, ["auto", *DTYPES])
    return DTYPES.get(name)


def load_model(family: Family, dtype: torch.dtype | None, device: torch.device) -> tuple[Model, Precision]:
    if scheme := family.checkpoint.config.get("quantization_config"):
        raise InputError(
            f"{family.checkpoint.name!r} is quantised ({scheme.get('quant_method')}), which is not "
            "supported: load the unquantised release."
        )
    family.checkpoint.fetch_weights()
    stored = family.stored_tensors()
    # A stored head wins over the config's claim that it is tied, as in transformers.
    spec = replace(family.spec, tied=family.spec.tied and "lm_head.weight" not in stored)
    model = Model(spec, family.build_tower())
    check_weights(stored, slots_of(model))
    precision = Precision(dtype, dtype) if dtype else _automatic_precision(stored.values(), device)
    allocate(model, device, precision.weights, precision.compute)
    fill_weights(stored, slots_of(model))
    return model, precision


def _automatic_precision(stored: Iterable[Stored], device: torch.device) -> Precision:
    """Weights stay as stored. A CPU computes in float32, which it does far faster than half precision."""
    matrices = {tensor.dtype for tensor in stored if len(tensor.shape) > 1 and tensor.dtype.is_floating_point}
    weights = reduce(torch.promote_types, matrices)
    if device.type == "cpu":
        return Precision(weights, torch.float32)
    if weights == torch.bfloat16 and torch.cuda.get_device_capability(device) < (8, 0):
        raise InputError("The checkpoint is bfloat16, which this card lacks: pass dtype='float16'.")
    return Precision(weights, weights)
