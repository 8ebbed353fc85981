"""Which family serves a checkpoint."""

from workbench.errors import InputError
from workbench.models.family import Family
from workbench.models.idefics3.family import Idefics3
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.qwen2_5_vl.family import Qwen25VL
from workbench.models.qwen2_vl.family import Qwen2VL
from workbench.models.qwen3_5.family import Qwen35
from workbench.models.qwen3_vl.family import Qwen3VL
from workbench.models.qwen_moe.family import Qwen3VLMoe, Qwen35Moe
from workbench.models.qwen_vl.family import QwenVL
from workbench.models.smolvlm.family import SmolVLM2
from workbench.models.transformers.family import TransformersFamily, has_class

FAMILIES: dict[str, type[Family]] = {
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VLMoe,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35Moe,
    "qwen": QwenVL,
    "idefics3": Idefics3,
    "smolvlm": SmolVLM2,
}


def family_of(checkpoint: Checkpoint, model_impl: str = "auto") -> Family:
    model_type = checkpoint.config.get("model_type")
    is_ours = isinstance(model_type, str) and model_type in FAMILIES
    if model_impl == "transformers" or not is_ours:
        is_theirs = isinstance(model_type, str) and has_class(model_type)
        if is_theirs and model_impl != "native":
            return TransformersFamily(checkpoint)
        if is_ours or is_theirs:
            raise InputError(
                f"model_impl={model_impl!r} has no code for {checkpoint.name!r} (model_type {model_type!r}): "
                "leave model_impl out."
            )
        architecture = ", ".join(checkpoint.config.get("architectures") or ["unnamed"])
        raise InputError(
            f"{checkpoint.name!r} has model_type {model_type!r} ({architecture}), which is not supported. "
            f"Supported: {', '.join(FAMILIES)}, and the image-text classes of transformers. No code from "
            "a checkpoint is run, so look for a release in transformers' own format, often named '-hf'."
        )
    try:
        return FAMILIES[str(model_type)](checkpoint)
    except KeyError as error:
        raise InputError(f"The config files of {checkpoint.name!r} lack the key {error}: add it.") from error
