"""From a checkpoint to a model on its device, in the right dtypes."""

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch

from workbench.errors import InputError, unknown_name
from workbench.layers.quantized.linear_fp8 import SCALES, Fp8Scheme
from workbench.layers.quantized.linear_integer import Rounding
from workbench.layers.weights.loading import WeightLoader, weight_loaders_of
from workbench.layers.weights.parameter import allocate
from workbench.models.family import Family
from workbench.models.loading.adapting import attach_updates, take_apart
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.loading.quantization import Quantization, read_scheme, use_quantized, use_rounded
from workbench.models.loading.weights import Stored, check_weights, fill_weights, list_weights
from workbench.models.model import Model
from workbench.models.shards import Shard
from workbench.models.transformers.family import TransformersFamily, refusing
from workbench.models.transformers.model import ClassModel
from workbench.models.transformers.own_pass import load_whole
from workbench_kernels import Ops, select_ops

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


def settle_dtype(
    checkpoint: Checkpoint, dtype: torch.dtype | None, devices: Sequence[torch.device]
) -> torch.dtype | None:
    """The dtype that all these devices load with. It needs only the config, and none of the weights."""
    card = next((device for device in devices if lacks_bfloat16(device)), None)
    if card is None:
        return dtype
    if dtype == torch.bfloat16:
        raise InputError(
            f"dtype='bfloat16' needs a card of compute capability 8.0 or more, and {card} is older: "
            "use dtype='float16', or leave dtype out."
        )
    if dtype is None and _stated_dtype(checkpoint) == torch.bfloat16:
        return _float16_instead(card)
    return dtype


def lacks_bfloat16(device: torch.device) -> bool:
    """True of cards before Ampere, such as the T4 and the V100."""
    is_card = device.type == "cuda" and torch.cuda.is_available()
    return is_card and torch.cuda.get_device_capability(device) < (8, 0)


def load_model(
    family: Family,
    dtype: torch.dtype | None,
    device: torch.device,
    shard: Shard | None = None,
    rounding: Rounding | None = None,
) -> tuple[Model, Precision]:
    """The whole model, or one rank's part of it. Only that part of each stored tensor is read."""
    scheme = read_scheme(family.checkpoint)
    dtype = settle_dtype(family.checkpoint, dtype, [device])
    family.checkpoint.fetch_weights()
    stored = family.stored_tensors()
    model = build_model(family, stored, scheme, shard)
    if rounding is not None:
        use_rounded(model, rounding, device)
    loaders = weight_loaders_of(model)
    fillers = _filler_biases(stored, loaders)
    stored = {name: tensor for name, tensor in stored.items() if name not in fillers}
    check_weights(stored, loaders)
    for tensor in fillers.values():
        if tensor.read().any():
            raise InputError(f"{tensor.name} is not zero, but the model has no such bias: download it again.")
    for name, tensor in stored.items():
        if tensor.dtype == torch.float8_e4m3fn and name.removesuffix("weight") + SCALES not in stored:
            raise InputError(f"{tensor.name} is stored in FP8, but has no {SCALES}: download it again.")

    floats = [tensor for name, tensor in stored.items() if not name.endswith((".scales", SCALES))]
    precision = Precision(dtype, dtype) if dtype else _automatic_precision(floats, device)
    precision = _for_adapter(family.checkpoint, precision)
    for module in model.held().values():
        allocate(module, device, precision.weights, precision.compute)
    held, loaders = tuple(model.held()), weight_loaders_of(model)
    wanted = {name: tensor for name, tensor in stored.items() if name.startswith(held)}
    wanted, apart = take_apart(model, wanted, precision.weights)
    for name in [name for name in wanted if name.endswith(".g_idx")]:
        loaders[name].fill(wanted.pop(name).read())  # first, as it says how its qweight is to be repacked
    fill_weights(wanted, loaders)
    if model.tied_head is not None and model.shard.rank == 0:
        model.tied_head.fill(model.model.embed_tokens.weight)
    if family.lora is not None:
        attach_updates(model, family.lora, apart)
    return model, precision


def load_class(
    family: TransformersFamily, dtype: torch.dtype | None, device: torch.device
) -> tuple[ClassModel, Precision]:
    """The class is built in the compute dtype, since it rounds some constants to the one it is given."""
    checkpoint = family.checkpoint
    checkpoint.fetch_weights()
    precision = Precision(dtype, dtype) if dtype else _automatic_precision(list_weights(checkpoint), device)
    precision = _for_adapter(checkpoint, precision)
    with refusing(checkpoint.name, "loading its weights"):
        whole = load_whole(checkpoint, family.lora, precision.compute)
    model = ClassModel(family, whole.to(device))
    if precision.weights != precision.compute:
        model.narrow(precision.weights)
    model.fuse()
    return model, precision


def build_model(
    family: Family, stored: Collection[str], scheme: Quantization | None, shard: Shard | None = None
) -> Model:
    """On the meta device, in the form that the stored tensors' names call for."""
    model = family.build_model(shard, stored_head="lm_head.weight" in stored or "lm_head.qweight" in stored)
    if scheme is not None:
        # Configs do not reliably say what was left in float.
        mark = SCALES if isinstance(scheme, Fp8Scheme) else "qweight"
        use_quantized(model, scheme, lambda stem: f"{stem}.{mark}" in stored)
    return model


def load_ops(
    model: Model | ClassModel,
    dtype: torch.dtype,
    device: torch.device,
    kernels: str,
    batch_invariant: bool | None = False,
) -> Ops:
    """The kernels, checked at the head counts that this rank will give them."""
    heads, kv_heads = model.shard.heads.size, model.shard.kv_heads.size
    extra = {name for module in model.modules() for name in getattr(module, "extra_ops", ())}
    try:
        return select_ops(
            device,
            dtype,
            kernels,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=model.spec.head_dim,
            extra_ops=extra,
            batch_invariant=batch_invariant,
        )
    except ValueError as error:
        raise InputError(str(error)) from error


def expected_precision(checkpoint: Checkpoint, dtype: torch.dtype | None, device: torch.device) -> Precision:
    """What `load_model` will come to, if the config is right about how the weights are stored."""
    if dtype is not None:
        return Precision(dtype, dtype)
    weights = _stated_dtype(checkpoint) or torch.bfloat16
    if weights == torch.bfloat16 and lacks_bfloat16(device):
        weights = torch.float16
    return _for_adapter(checkpoint, Precision(weights, torch.float32 if device.type == "cpu" else weights))


def _for_adapter(checkpoint: Checkpoint, precision: Precision) -> Precision:
    """An update that is merged for float32 arithmetic would be rounded away in narrower matrices."""
    return precision if checkpoint.adapter is None else Precision(precision.compute, precision.compute)


def _stated_dtype(checkpoint: Checkpoint) -> torch.dtype | None:
    config = checkpoint.text_config
    return DTYPES.get(config.get("dtype") or config.get("torch_dtype") or "")


def _float16_instead(card: torch.device) -> torch.dtype:
    warnings.warn(
        f"The checkpoint is bfloat16, which {card} lacks (its compute capability is below 8.0), so the model "
        "runs in float16. Pass dtype='float16' to choose that yourself, or dtype='float32' for more range.",
        stacklevel=3,
    )
    return torch.float16


def _filler_biases(stored: Mapping[str, Stored], loaders: Mapping[str, WeightLoader]) -> dict[str, Stored]:
    """AutoGPTQ saves a bias of zeros for each projection that has none."""
    biases = (name.removesuffix("qweight") + "bias" for name in loaders if name.endswith(".qweight"))
    return {name: stored[name] for name in biases if name in stored and name not in loaders}


def _automatic_precision(stored: Iterable[Stored], device: torch.device) -> Precision:
    """Weights stay as stored. A CPU computes in float32, which it does far faster than half precision."""
    matrices = {tensor.dtype for tensor in stored if len(tensor.shape) > 1 and tensor.dtype.is_floating_point}
    weights = reduce(torch.promote_types, matrices - {torch.float8_e4m3fn})
    if device.type == "cpu":
        return Precision(weights, torch.float32)
    if weights == torch.bfloat16 and lacks_bfloat16(device):
        weights = _float16_instead(device)  # the config did not say how the weights are stored
    return Precision(weights, weights)
