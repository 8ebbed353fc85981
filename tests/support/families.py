"""A tiny checkpoint of every family, by model_type."""

from tests.support import checkpoints
from tests.support.qwen3_5 import build_qwen3_5
from tests.support.qwen_moe import build_qwen3_5_moe, build_qwen3_vl_moe
from tests.support.qwen_vl_chat import build_qwen_vl

BUILDERS = {
    "qwen2_vl": checkpoints.build_qwen2_vl,
    "qwen2_5_vl": checkpoints.build_qwen2_5_vl,
    "qwen3_vl": checkpoints.build_qwen3_vl,
    "qwen3_vl_moe": build_qwen3_vl_moe,
    "qwen3_5": build_qwen3_5,
    "qwen3_5_moe": build_qwen3_5_moe,
    "qwen": build_qwen_vl,
    "idefics3": checkpoints.build_idefics3,
    "smolvlm": checkpoints.build_smolvlm,
}
