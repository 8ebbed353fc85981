"""Which family serves a checkpoint."""

from workbench.errors import InputError
from workbench.models.family import Family
from workbench.models.idefics3.family import Idefics3
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.qwen2_5_vl.family import Qwen25VL
from workbench.models.qwen2_vl.family import Qwen2VL
from workbench.models.qwen3_5.family import Qwen35
from workbench.models.qwen3_vl.family import Qwen3VL
from workbench.models.qwen_vl.family import QwenVL

FAMILIES: dict[str, type[Family]] = {
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_5": Qwen35,
    "qwen": QwenVL,
    "idefics3": Idefics3,
}


def family_of(checkpoint: Checkpoint) -> Family:
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        architecture = ", ".join(checkpoint.config.get("architectures") or ["unnamed"])
        raise InputError(
            f"{checkpoint.name!r} has model_type {model_type!r} ({architecture}), which is not supported. "
            f"Supported: {', '.join(FAMILIES)}."
        )
    try:
        return FAMILIES[model_type](checkpoint)
    except KeyError as error:
        raise InputError(f"The config files of {checkpoint.name!r} lack the key {error}: add it.") from error
