"""Copy a model or processor that is already loaded into a temporary checkpoint, without changing it.

Files let `verify`, other ranks and Ray workers read the same weights, however the object is trained later.
"""

import copy
import json
import re
from typing import Any

from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor

from workbench.errors import InputError
from workbench.models.loading.adapter import check_kind
from workbench.models.loading.checkpoint import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint, TemporaryFolder

_SHARD_BYTES = 2**30  # held on the host at once


def save_model(model: Any) -> Checkpoint:
    """`model` is transformers' or PEFT's. Only the adapter that is switched on is kept."""
    model = getattr(model, "_orig_mod", model)  # under torch.compile
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(getattr(inner, "config", None), "model_type"):
        raise InputError(
            f"The model is a {type(model).__name__}: give a transformers or PEFT model, or a name."
        )
    name = f"{inner.name_or_path or inner.config.model_type} ({type(model).__name__} object)"
    if getattr(inner, "is_quantized", False) or any(parameter.is_meta for parameter in inner.parameters()):
        raise InputError(
            f"{name} is quantised or offloaded, so its weights cannot be copied. Give the base's name or "
            "folder, and save any adapter and give it as adapter=."
        )
    scratch = TemporaryFolder()
    if configs := getattr(model, "peft_config", None):
        _save_adapter(name, inner, configs, scratch)
    _save_weights(_base_weights(inner), scratch)
    config = copy.deepcopy(inner.config)
    config.architectures = [type(inner).__name__]
    config.dtype = config.get_text_config().dtype = inner.dtype
    config.to_json_file(scratch.path / "config.json")
    if getattr(inner, "generation_config", None) is not None:
        copy.deepcopy(inner.generation_config).to_json_file(scratch.path / "generation_config.json")
    return Checkpoint(name, scratch.path, scratch=scratch)


def save_processor(processor: Any) -> Checkpoint:
    scratch = TemporaryFolder()
    copy.deepcopy(processor).save_pretrained(scratch.path)
    return Checkpoint(f"{type(processor).__name__} object", scratch.path, scratch=scratch)


def _save_adapter(name: str, model: Any, configs: dict[str, Any], scratch: TemporaryFolder) -> None:
    for config in configs.values():
        # The object's base holds whatever its initialisation changed.
        settings = config.to_dict() | {"peft_type": config.peft_type.value, "init_lora_weights": True}
        check_kind(name, settings)
    tensors: dict[str, Tensor] = {}
    alphas = {}
    for path, layer in model.named_modules():
        if not hasattr(layer, "lora_A") or not hasattr(layer, "scaling"):
            continue
        if layer.merged and layer.disable_adapters:
            raise InputError(f"{name} has an adapter that is merged but disabled: call unmerge_adapter().")
        active = [one for one in layer.active_adapters if one in layer.scaling]
        if layer.merged or layer.disable_adapters or not active:
            continue
        if len(active) > 1:
            raise InputError(f"{name} has the adapters {active} switched on: choose one with set_adapter().")
        [one] = active
        if one in layer.lora_A:
            pair = {"lora_A.weight": layer.lora_A[one].weight, "lora_B.weight": layer.lora_B[one].weight}
        else:
            pair = {f"lora_embedding_{side}": getattr(layer, f"lora_embedding_{side}")[one] for side in "AB"}
        tensors |= {f"{path}.{key}": tensor.detach().cpu().clone() for key, tensor in pair.items()}
        alphas[f"^{re.escape(path)}"] = layer.scaling[one] * layer.r[one]
    if tensors:
        save_file(tensors, scratch.path / ADAPTER_WEIGHTS[0])
        (scratch.path / ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "alpha_pattern": alphas}))


def _base_weights(model: Any) -> dict[str, Tensor]:
    """Under their plain names, with the modules that PEFT trains whole in place of their originals."""
    chosen = {}
    for path, module in model.named_modules():
        if hasattr(module, "original_module") and hasattr(module, "modules_to_save"):
            active = [one for one in module.active_adapters if one in module.modules_to_save]
            is_on = active and not module.disable_adapters
            chosen[f"{path}."] = f"modules_to_save.{active[0]}." if is_on else "original_module."
    weights, seen = {}, set()
    for name, tensor in model.state_dict().items():
        if wrapper := next((path for path in chosen if name.startswith(path)), None):
            if not name.startswith(wrapper + chosen[wrapper]):
                continue
            name = wrapper + name.removeprefix(wrapper + chosen[wrapper])
        # A head that is tied to the embeddings comes after them, and is left out as in a saved model.
        place = tensor.device, tensor.data_ptr()
        if ".lora_" not in name and not (place in seen and name.endswith("lm_head.weight")):
            weights[name.replace(".base_layer.", ".")] = tensor
        seen.add(place)
    return weights


def _save_weights(weights: dict[str, Tensor], scratch: TemporaryFolder) -> None:
    split = split_torch_state_dict_into_shards(weights, max_shard_size=_SHARD_BYTES)
    for file, names in split.filename_to_tensors.items():
        tensors = {name: weights[name].to("cpu", copy=True).contiguous() for name in names}
        save_file(tensors, scratch.path / file, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (scratch.path / "model.safetensors.index.json").write_text(json.dumps(index))
