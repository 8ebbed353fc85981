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
PACKED = "-awq"  # after the name of a shape, gives its decoder 4-bit weights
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


def write_random_weights(folder: Path) -> None:
    """Shard by shard. The values repeat with a prime period, which is far quicker than drawing them all."""
    import torch
    from safetensors.torch import save_file

    from workbench.layers.weight_loading import weight_loaders_of
    from workbench.models.loading.checkpoint import Checkpoint
    from workbench.models.loading.quantization import read_scheme, use_int4
    from workbench.models.registry import family_of

    family = family_of(Checkpoint.find(folder))
    model, generator = family.build_model(), torch.Generator().manual_seed(0)
    noise = (0.02 * torch.randn(1_000_003, generator=generator)).bfloat16()
    codes = torch.randint(-(2**31), 2**31, noise.shape, generator=generator).int()
    sources = {"qweight": codes, "qzeros": codes, "scales": noise.abs().half() / 5}
    if scheme := read_scheme(family.checkpoint):
        use_int4(model, scheme, lambda stem: stem.startswith("model.layers."))
        noise = noise.half()  # as in the releases
    loaders = weight_loaders_of(model)
    shard: dict[str, torch.Tensor] = {}
    files: dict[str, str] = {}
    for index, (name, loader) in enumerate(loaders.items(), 1):
        count = torch.Size(loader.shape).numel()
        source = sources.get(name.rpartition(".")[2], noise)
        values = source.roll(index * 1009).repeat(count // len(source) + 1)[:count].view(loader.shape)
        shard[name] = values + 1 if len(loader.shape) == 1 and name.endswith("weight") else values
        if index == len(loaders) or sum(tensor.nbytes for tensor in shard.values()) > _SHARD_BYTES:
            file = f"model-{index:05}.safetensors"
            save_file(shard, folder / file, {"format": "pt"})
            files |= dict.fromkeys(shard, file)
            shard = {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
