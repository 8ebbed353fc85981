"""What is known of a class beyond its config. The check at load finds a class that needs an entry."""

from dataclasses import dataclass
from typing import Literal

from workbench.grounding import Coordinates
from workbench.models.qwen2_vl.family import Qwen2VL


@dataclass(frozen=True)
class Traits:
    # How tokens lie on the picture: row by row on each tile, as the class's `pack_image_features` says,
    # or as the processor's `image_grid_thw` says. None where that is not known, and maps are refused.
    grid: Literal["tiles", "packed", "thw"] | None = None
    two_way: Literal["picture", "prompt"] | None = None  # the tokens that also see later ones
    first_position: int = 0
    # The processor splits a picture into tiles only if it is the only one in its prompt.
    splits_only_alone: bool = False
    # The model has no chat format: it reads pictures, the opening token, and one line of text.
    one_line: bool = False
    coordinates: Coordinates | None = None
    grounding_prompt: str | None = None


_TILES, _PACKED, _THW = Traits(grid="tiles"), Traits(grid="packed"), Traits(grid="thw")

TRAITS: dict[str, Traits] = {
    **dict.fromkeys(("llava", "idefics3", "smolvlm"), _TILES),
    **dict.fromkeys(("cohere2_vision", "deepseek_vl"), _TILES),
    **dict.fromkeys(("llava_next", "llava_next_video"), _PACKED),
    **dict.fromkeys(("qwen2_5_vl", "paddleocr_vl", "exaone4_5", "video_llama_3"), _THW),
    **dict.fromkeys(("glm4v", "glm4v_moe", "glm46v", "glm_ocr", "glmga"), _THW),
    "qwen2_vl": Traits(
        grid="thw", coordinates=Qwen2VL.coordinates, grounding_prompt=Qwen2VL.grounding_prompt
    ),
    "llava_onevision": Traits(grid="packed", splits_only_alone=True),
    "gemma3": Traits(
        grid="tiles",
        two_way="picture",
        coordinates=Coordinates(1000, y_first=True),
        grounding_prompt='Detect {}. Answer with a JSON list of objects that have "box_2d" and "label".',
    ),
    "paligemma": Traits(
        grid="tiles",
        two_way="prompt",
        first_position=1,
        one_line=True,
        coordinates=Coordinates(1024, y_first=True, location_tokens=True),
        grounding_prompt="detect {}",
    ),
    "internvl": Traits(
        grid="tiles",
        coordinates=Coordinates(1000),
        grounding_prompt="Please provide the bounding box coordinate of the region this sentence describes: "
        "<ref>{}</ref>",
    ),
}

# For the layer classes whose forward pass is known, the module whose output ("out") or input ("in") is
# each site. Any other layer offers the sites inside attention, and resid_post.
_PLAIN = {
    "attn_out": ("self_attn", "out"),
    "resid_mid": ("post_attention_layernorm", "in"),
    "mlp_act": ("mlp.down_proj", "in"),
    "mlp_out": ("mlp", "out"),
}
_NORMED_TWICE = _PLAIN | {
    "attn_out": ("post_attention_layernorm", "out"),
    "resid_mid": ("pre_feedforward_layernorm", "in"),
    "mlp_out": ("post_feedforward_layernorm", "out"),
}
LAYER_SITES: dict[str, dict[str, tuple[str, str]]] = {
    **{f"{name}DecoderLayer": _PLAIN for name in ("Llama", "Mistral", "Qwen2", "Qwen3", "Gemma")},
    **{f"{name}DecoderLayer": _PLAIN for name in ("Qwen2VL", "Qwen2_5_VL")},
    **{f"{name}DecoderLayer": _NORMED_TWICE for name in ("Gemma2", "Gemma3")},
}
