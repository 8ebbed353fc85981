"""Qwen-VL-Chat for the tests. transformers lacks it, so the reference is a file of recorded values.

tests/data/qwen-vl-chat has random weights under the published names, and what the makers' 2023 code gave for
them in float32. Their config and vocabulary are not ours to pass on, so small ones are written here.
"""

import base64
import json
import shutil
from pathlib import Path

import torch

from tests.support.checkpoints import WORDS

DATA = Path(__file__).parent.parent / "data" / "qwen-vl-chat"
RECORDED_SIZES = {"vocab_size": 151936, "image_start_id": 151857, "seq_length": 576}


def recorded_cases():
    """By name: `messages`, `prompt_token_ids`, `steps`, and the `pictures` that the messages name."""
    cases = {case["name"]: case for case in json.loads((DATA / "expected.json").read_bytes())["cases"]}
    for case in cases.values():
        urls = [p["image_url"] for turn in case["messages"] for p in turn["content"] if "image_url" in p]
        for url in urls:
            url["url"] = str(DATA / url["url"])
        case["pictures"] = [url["url"] for url in urls]
    return cases


def build_recorded(folder, vocabulary=None) -> Path:
    """The checkpoint behind `recorded_cases`. Text gets the recorded ids only with Qwen's `vocabulary`."""
    folder = _write_metadata(Path(folder), **RECORDED_SIZES)
    for file in DATA.glob("pytorch_model*"):
        shutil.copyfile(file, folder / file.name)
    if vocabulary is not None:
        shutil.copyfile(vocabulary, folder / "qwen.tiktoken")
    return folder


def build_qwen_vl(folder, *, image_size=448, seq_length=2048) -> Path:
    """The same weights in one file, with a vocabulary of 768, which makes every step far cheaper."""
    folder = _write_metadata(
        Path(folder), vocab_size=768, image_start_id=760, seq_length=seq_length, image_size=image_size
    )
    weights = {}
    for file in DATA.glob("*.bin"):
        weights |= torch.load(file, weights_only=True)
    for name in "transformer.wte.weight", "lm_head.weight":
        weights[name] = weights[name][:768].contiguous()
    torch.save(weights, folder / "pytorch_model.bin")
    return folder


def _write_metadata(folder, vocab_size, image_start_id, seq_length, image_size=448):
    folder.mkdir(parents=True, exist_ok=True)
    tower = {"layers": 2, "width": 48, "heads": 3, "mlp_ratio": 4.9231, "patch_size": 14}
    config = {
        "model_type": "qwen",
        "num_hidden_layers": 2,
        "hidden_size": 256,
        "intermediate_size": 192,
        "num_attention_heads": 4,
        "kv_channels": 64,
        "layer_norm_epsilon": 1e-6,
        "rotary_emb_base": 10000,
        "use_dynamic_ntk": True,
        "use_logn_attn": True,
        "seq_length": seq_length,
        "max_position_embeddings": 8192,
        "vocab_size": vocab_size,
        "visual": tower | {"image_size": image_size, "output_dim": 256, "image_start_id": image_start_id},
    }
    (folder / "config.json").write_text(json.dumps(config))
    words = [*(f" {word}" for word in WORDS), "system", "user", "assistant", "Picture", "\n\n"]
    pieces = [word[:length].encode() for word in words for length in range(2, len(word) + 1)]
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *pieces])
    rows = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "qwen.tiktoken").write_text("".join(rows))
    return folder
