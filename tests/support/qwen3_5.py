"""A tiny Qwen3.5 in the published layout."""

import json
import re
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer

from tests.support import checkpoints as base

TEMPLATE = base.QWEN3_TEMPLATE + (
    "{% if add_generation_prompt %}<think>\n"
    "{% if not enable_thinking %}{{ '\n</think>\n\n' }}{% endif %}{% endif %}"
)
# The two kinds of layer differ in their numbers of heads, and no two sizes of a head are alike.
TEXT = base.TEXT_SIZES | {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 32768,
}
VISION = base.QWEN3_VL_VISION | {"depth": 2, "deepstack_visual_indexes": []}
ROPE = {
    "rope_type": "default",
    "rope_theta": 10000000,
    "partial_rotary_factor": 0.25,
    "mrope_interleaved": True,
    "mrope_section": [3, 3, 2],
}


def build_qwen3_5(folder, *, tied=True, dtype=torch.bfloat16, seed=0, vision=None, **sizes) -> Path:
    """As Qwen3.5-0.8B: no generation config, a draft head, and a stop id that does not end a turn.

    `sizes` overrides keys of TEXT, and `vision` those of VISION.
    """
    folder = Path(folder)
    write_metadata(folder, base._override(TEXT, sizes), tied, dtype, vision)
    write_weights(folder, random_weights(folder, tied, dtype, seed))
    return folder


def write_metadata(folder, text, tied, dtype, vision=None, model_type="qwen3_5", prefix="Qwen3_5"):
    """`prefix` starts the names of transformers' classes."""
    ids = _write_tokenizer(folder)
    every, layers = text["full_attention_interval"], range(1, text["num_hidden_layers"] + 1)
    text = text | {
        "model_type": f"{model_type}_text",
        "dtype": str(dtype).removeprefix("torch."),
        "layer_types": ["linear_attention" if layer % every else "full_attention" for layer in layers],
        "attention_bias": False,
        "attn_output_gate": True,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_parameters": ROPE,
        "tie_word_embeddings": tied,
        "eos_token_id": ids["<|endoftext|>"],
    }
    vision = base._override(VISION, vision or {}) | {
        "model_type": model_type,
        "hidden_act": "gelu_pytorch_tanh",
        "out_hidden_size": text["hidden_size"],
        "in_channels": 3,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    roles = {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }
    config = {f"{role}_token_id": ids[f"<|{name}|>"] for role, name in roles.items()} | {
        "architectures": [f"{prefix}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": tied,
        "text_config": text,
        "vision_config": vision,
    }
    base._write_json(folder / "config.json", config)
    pixels = base.QWEN3_PIXELS | {"processor_class": "Qwen3VLProcessor"}
    pictures = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}
    videos = {"size": {"shortest_edge": 4096, "longest_edge": 25165824}}
    pictures["image_processor_type"] = "Qwen2VLImageProcessorFast"
    videos["video_processor_type"] = "Qwen3VLVideoProcessor"
    base._write_json(folder / "preprocessor_config.json", pixels | pictures)
    base._write_json(folder / "video_preprocessor_config.json", pixels | videos)
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def random_weights(folder, tied, dtype, seed):
    """Some heads of a delta net forget within a token, and others remember hundreds."""
    weights = base._random_weights(folder, tied, torch.float32, seed)
    for name, weight in weights.items():
        if re.search(r"language_model\.(.*layernorm|.*[qk]_norm|norm)\.weight", name):
            weight -= 1
        elif name.endswith("A_log"):
            weight += torch.linspace(1, -6, len(weight))
    in_float32 = ("A_log", "linear_attn.norm.weight")
    return {
        name: weight if name.endswith(in_float32) else weight.to(dtype) for name, weight in weights.items()
    }


def write_weights(folder, weights):
    """One shard behind an index, with a draft head whose layer could be taken for the first."""
    first = "model.language_model.layers.0."
    draft = {
        f"mtp.layers.0.{n.removeprefix(first)}": -w.float() for n, w in weights.items() if n.startswith(first)
    }
    file, tensors = "model.safetensors-00001-of-00001.safetensors", weights | draft
    base.save_file(tensors, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, file)}
    base._write_json(folder / "model.safetensors.index.json", index)


def _write_tokenizer(folder):
    """The config names Qwen2's class, as the releases do. The tags of reasoning are not special."""
    roles = {"eos_token": "<|im_end|>", "unk_token": None}
    ids = base._write_tokenizer(folder, hf.Qwen3_5Tokenizer, base.QWEN_SPECIALS, **roles)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    flags = dict.fromkeys(("special", "lstrip", "rstrip", "normalized", "single_word"), False)
    for tag in "<think>", "</think>":
        tokenizer.add_tokens([hf.AddedToken(tag, **flags)])
        config["added_tokens_decoder"][tokenizer.token_to_id(tag)] = {"content": tag} | flags
    tokenizer.save(str(folder / "tokenizer.json"))
    base._write_json(folder / "tokenizer_config.json", config | {"tokenizer_class": "Qwen2Tokenizer"})
    return ids
