"""Checkpoints with the shapes of real models and random weights, so that a benchmark needs no download."""

import json
from pathlib import Path
from typing import Any

# Width, MLP width, layers, heads, KV heads, vocabulary, and whether the head is tied.
SHAPES = {
    "qwen2-vl-2b": (1536, 8960, 28, 12, 2, 151936, True),
    "qwen2-vl-7b": (3584, 18944, 28, 28, 4, 152064, False),
    "qwen2-vl-72b": (8192, 29568, 80, 64, 8, 152064, False),
    "tiny": (256, 384, 2, 2, 1, 512, True),  # for trying the benchmark itself
}
TOWER = {"depth": 32, "embed_dim": 1280, "mlp_ratio": 4, "num_heads": 16}
_TINY_TOWER = {"depth": 1, "embed_dim": 64, "mlp_ratio": 2, "num_heads": 2}
HYBRID = "qwen3.5-0.8b"
_HYBRID_TEXT = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "vocab_size": 248320,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]},
}
_HYBRID_TOWER = {
    "depth": 12,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_heads": 12,
    "out_hidden_size": 1024,
}
PACKED = "-awq"  # after a name in SHAPES, gives its decoder 4-bit weights
_SHARD_BYTES = 2**30


def write_checkpoint(name: str, parent: Path) -> Path:
    folder = parent / name
    folder.mkdir()
    write_metadata(name, folder)
    write_random_weights(folder)
    return folder


def write_metadata(name: str, folder: Path) -> None:
    """Everything but the weights. The tokenizer and template are the shapes model's."""
    from workbench import samples

    toy = samples.shapes_model()
    for file in "tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json":
        (folder / file).write_bytes((toy / file).read_bytes())
    if name == HYBRID:
        _write_hybrid_configs(toy, folder)
        return
    width, mlp_width, layers, heads, kv_heads, vocabulary, tied = SHAPES[name.removesuffix(PACKED)]
    config: dict[str, Any] = json.loads((toy / "config.json").read_bytes())
    config |= {"dtype": "bfloat16", "tie_word_embeddings": tied}
    config["vision_config"] |= {**(_TINY_TOWER if name.startswith("tiny") else TOWER), "hidden_size": width}
    config["text_config"] |= {
        "hidden_size": width,
        "intermediate_size": mlp_width,
        "num_hidden_layers": layers,
        "layer_types": ["full_attention"] * layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "rope_parameters": {"mrope_section": [16, 24, 24], "rope_theta": 1e6, "rope_type": "default"},
    }
    if name.endswith(PACKED):
        config["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": 128}
    (folder / "config.json").write_text(json.dumps(config))
    processor = json.loads((toy / "preprocessor_config.json").read_bytes())
    processor |= {"min_pixels": 4 * 28 * 28, "max_pixels": 16384 * 28 * 28}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def _write_hybrid_configs(toy: Path, folder: Path) -> None:
    config = json.loads((toy / "config.json").read_bytes()) | {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "dtype": "bfloat16",
        "text_config": _HYBRID_TEXT,
        "vision_config": _HYBRID_TOWER,
    }
    (folder / "config.json").write_text(json.dumps(config))
    processor = json.loads((toy / "preprocessor_config.json").read_bytes())
    processor |= {"processor_class": "Qwen3VLProcessor", "patch_size": 16}
    processor |= {"min_pixels": 64 * 32 * 32, "max_pixels": 16384 * 32 * 32}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def _shapes_in_transformers(folder: Path) -> dict[str, tuple[int, ...]]:
    """For a family whose tensors we rename or split, so that both engines can load what is written."""
    import torch
    import transformers

    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    return {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}


def write_random_weights(folder: Path) -> None:
    """Shard by shard. The values repeat with a prime period, which is far quicker than drawing them all."""
    import torch
    from safetensors.torch import save_file

    from workbench.layers.weights.loading import weight_loaders_of
    from workbench.models.loading.checkpoint import Checkpoint
    from workbench.models.loading.quantization import read_scheme, use_quantized
    from workbench.models.registry import family_of

    family = family_of(Checkpoint.find(folder))
    model, generator = family.build_model(), torch.Generator().manual_seed(0)
    noise = (0.02 * torch.randn(1_000_003, generator=generator)).bfloat16()
    codes = torch.randint(-(2**31), 2**31, noise.shape, generator=generator).int()
    sources = {"qweight": codes, "qzeros": codes, "scales": noise.abs().half() / 5}
    if scheme := read_scheme(family.checkpoint):
        use_quantized(model, scheme, lambda stem: stem.startswith("model.layers."))
        noise = noise.half()  # as in the releases
    shapes = {name: loader.shape for name, loader in weight_loaders_of(model).items()}
    if family.spec.delta:
        shapes = _shapes_in_transformers(folder)
    shard: dict[str, torch.Tensor] = {}
    files: dict[str, str] = {}
    for index, (name, shape) in enumerate(shapes.items(), 1):
        count = torch.Size(shape).numel()
        source = sources.get(name.rpartition(".")[2], noise)
        values = source.roll(index * 1009).repeat(count // len(source) + 1)[:count].view(shape)
        shard[name] = values + 1 if len(shape) == 1 and name.endswith("weight") else values
        if index == len(shapes) or sum(tensor.nbytes for tensor in shard.values()) > _SHARD_BYTES:
            file = f"model-{index:05}.safetensors"
            save_file(shard, folder / file, {"format": "pt"})
            files |= dict.fromkeys(shard, file)
            shard = {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
