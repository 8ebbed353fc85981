"""Tiny mixtures of experts in the published layouts, and FP8 checkpoints with their dequantised twins."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support import checkpoints as base
from tests.support import qwen3_5

# Two ranks cannot share an expert's neurons evenly.
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
# What Qwen's FP8 releases quantise.
QUANTIZED = r"language_model.*(_proj|_qkv|_z)(\.weight)?$"


def build_qwen3_vl_moe(
    folder, *, tied=False, dtype=torch.bfloat16, experts=None, vision=None, **sizes
) -> Path:
    """As Qwen3-VL-30B-A3B: fused and transposed experts, and an intermediate_size that no layer uses."""
    folder = base.build_qwen3_vl(folder, tied=tied, dtype=dtype, vision=vision, **sizes)
    config = json.loads((folder / "config.json").read_text().replace('"qwen3_vl', '"qwen3_vl_moe'))
    config["architectures"] = ["Qwen3VLMoeForConditionalGeneration"]
    layers = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}
    config["text_config"] |= EXPERTS | layers | (experts or {})
    base._write_json(folder / "config.json", config)
    weights = _with_strong_experts(base._random_weights(folder, tied, dtype, 0))
    write(folder, {name: weight.mT if ".experts." in name else weight for name, weight in weights.items()})
    return folder


def build_qwen3_5_moe(folder, *, tied=False, dtype=torch.bfloat16, vision=None, **sizes) -> Path:
    """As Qwen3.5-35B-A3B: fused experts and a shared one, and no intermediate_size or norm_topk_prob."""
    folder = Path(folder)
    text = base._override(qwen3_5.TEXT | EXPERTS | {"shared_expert_intermediate_size": 64}, sizes)
    del text["intermediate_size"]
    qwen3_5.write_metadata(folder, text, tied, dtype, vision, "qwen3_5_moe", "Qwen3_5Moe")
    qwen3_5.write_weights(folder, _with_strong_experts(qwen3_5.random_weights(folder, tied, dtype, 0)))
    return folder


def read(folder):
    weights = {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
    return {name: weight for name, weight in weights.items() if not name.startswith("mtp.")}


def write(folder, weights, source=None):
    """Beside the metadata of `source`, if that is given."""
    if source is not None:
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    weights = {name: weight.clone(memory_format=torch.contiguous_format) for name, weight in weights.items()}
    base.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def one_by_one(weights):
    """From fused experts that are not transposed."""
    found = {}
    for name, weight in weights.items():
        stem, _, last = name.rpartition(".")
        if not stem.endswith(".experts"):
            found[name] = weight
            continue
        parts = (
            {last: weight} if last == "down_proj" else dict(zip(("gate_proj", "up_proj"), weight.chunk(2, 1)))
        )
        found |= {
            f"{stem}.{e}.{part}.weight": own for part, all_ in parts.items() for e, own in enumerate(all_)
        }
    return found


def to_fp8(source, folder, weights, block, which=QUANTIZED):
    """The folder and its float32 twin. Neighbouring blocks get scales that differ by up to four times."""
    generator, packed, plain = torch.Generator().manual_seed(0), {}, {}
    for name, weight in weights.items():
        packed[name], plain[name] = weight, weight.float()
        if re.search(which, name):
            *experts, rows, columns = weight.shape
            shape = (*experts, -(-rows // block[0]), -(-columns // block[1]))
            scales = weight.abs().max() / 400 * (1 + 3 * torch.rand(shape, generator=generator))
            packed[f"{name}_scale_inv"] = scales = scales.bfloat16()
            each = torch.kron(scales.float(), torch.ones(block))[..., :rows, :columns]
            packed[name] = (weight / each).to(torch.float8_e4m3fn)
            plain[name] = packed[name].float() * each
    twin = write(folder.with_name(f"{folder.name}-twin"), plain, source)
    config = json.loads((write(folder, packed, source) / "config.json").read_text())
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    base._write_json(folder / "config.json", config | {"quantization_config": settings})
    return folder, twin


def _with_strong_experts(weights):
    """Each expert keeps its input's variance, so that choosing a wrong one shows."""
    return {name: w * w.shape[1] ** 0.5 if ".experts." in name else w for name, w in weights.items()}
