"""Tiny checkpoints with seeded random weights, in the file layouts of the real ones.

The builders need torch and transformers only: no network, torchvision or video reader. A new family
needs a function that writes its configs; the tokenizer and the weights follow from those.
"""

import json
import re
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# After a space, each is one token both here and in Qwen's vocabulary, so texts are as long under either.
WORDS = re.findall(
    r"\w+",
    """the a an of and in on is are it this that what which where how you one two red green blue black white
    left right up down over under near picture video frame box shape circle square color move find describe
    river stone cloud tree house road light water field bird window table small large old new helpful
    assistant""",
)
QWEN_SPECIALS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|object_ref_start|>", "<|object_ref_end|>"),
    *("<|box_start|>", "<|box_end|>", "<|quad_start|>", "<|quad_end|>"),
    *("<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"),
]
IDEFICS3_SPECIALS = [
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<global-img>"),
    *(f"<row_{row}_col_{col}>" for row in range(1, 7) for col in range(1, 7)),
    *("<fake_token_around_image>", "<image>", "<end_of_utterance>"),
]
QWEN3_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n"
    "{% if turn.content is string %}{{ turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type in ('image', 'image_url') %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% elif part.type == 'video' %}<|vision_start|><|video_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN_TEMPLATE = (
    "{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "{% endif %}"
) + QWEN3_TEMPLATE
IDEFICS3_TEMPLATE = (
    "<|im_start|>{% for turn in messages %}{{ turn.role | capitalize }}:"
    "{% if turn.content is string %}{{ ' ' + turn.content }}{% else %}{% for part in turn.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ (' ' if loop.first else '') + part.text }}{% endif %}"
    "{% endfor %}{% endif %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
TEXT_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 288,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 640,  # More than the tokenizers hold: as in the real tables, some ids have no text.
}
# Heads of 40 are no power of two, like the real 80, at half the cost on a large picture.
QWEN2_VL_VISION_SIZES = {"depth": 2, "embed_dim": 80, "num_heads": 2, "mlp_ratio": 2}
# The MLP's width is no multiple of 8, like the real 3420.
QWEN2_5_VL_VISION = {
    "depth": 3,
    "hidden_size": 80,
    "intermediate_size": 108,
    "num_heads": 2,
    "fullatt_block_indexes": [1],
    "window_size": 112,
    "tokens_per_second": 2,
}
QWEN3_VL_VISION = {
    "depth": 3,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 2,
    "deepstack_visual_indexes": [0, 1],
    "num_position_embeddings": 144,
}
IDEFICS3_VISION_SIZES = {
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 8,
}
QWEN_PIXELS = {
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
QWEN3_PIXELS = QWEN_PIXELS | {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
MIN_PIXELS, MAX_PIXELS = 3136, 12845056


def build_qwen2_vl(folder, *, layout="published", tied=True, dtype=torch.bfloat16, seed=0, **sizes) -> Path:
    """A Qwen2-VL. One seed gives the same weights in both layouts.

    "published" has a flat config, the old tensor names, two shards and chat_template.json. "current" has
    a nested config, transformers' module names, one file, processor_config.json and chat_template.jinja.
    `sizes` overrides max_position_embeddings and any key of TEXT_SIZES or QWEN2_VL_VISION_SIZES.
    """
    vision = {name: sizes.pop(name, default) for name, default in QWEN2_VL_VISION_SIZES.items()}
    text = _qwen_text(sizes)
    vision |= {"hidden_size": text["hidden_size"]}
    return _build_qwen2(Path(folder), "qwen2_vl", "Qwen2VL", text, vision, layout, tied, dtype, seed)


def build_qwen2_5_vl(
    folder, *, layout="published", tied=True, dtype=torch.bfloat16, seed=0, vision=None, **sizes
) -> Path:
    """A Qwen2.5-VL, as `build_qwen2_vl`. `vision` overrides keys of QWEN2_5_VL_VISION."""
    text = _qwen_text(sizes)
    vision = _override(QWEN2_5_VL_VISION, vision or {})
    vision |= {"hidden_act": "silu", "out_hidden_size": text["hidden_size"]}
    return _build_qwen2(Path(folder), "qwen2_5_vl", "Qwen2_5_VL", text, vision, layout, tied, dtype, seed)


def build_qwen3_vl(folder, *, tied=True, dtype=torch.bfloat16, seed=0, vision=None, **sizes) -> Path:
    """A Qwen3-VL as published, with three layers. `vision` overrides keys of QWEN3_VL_VISION.

    As in the 4B release, head_dim is not hidden_size / heads.
    """
    folder = Path(folder)
    ids = _write_qwen_tokenizer(folder)
    text = _qwen_text({"num_hidden_layers": 3} | sizes) | {
        "model_type": "qwen3_vl_text",
        "dtype": str(dtype).removeprefix("torch."),
        "attention_bias": False,
        "head_dim": 64,
        "rope_theta": 5000000,
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [12, 10, 10]},
        "tie_word_embeddings": tied,
        "bos_token_id": ids.pop("bos_token_id"),
        "eos_token_id": ids.pop("eos_token_id"),
    }
    vision = _override(QWEN3_VL_VISION, vision or {}) | {
        "model_type": "qwen3_vl",
        "hidden_act": "gelu_pytorch_tanh",
        "out_hidden_size": text["hidden_size"],
        "in_channels": 3,
        "patch_size": 16,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
    }
    config = ids | {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "tie_word_embeddings": tied,
        "text_config": text,
        "vision_config": vision,
    }
    _write_json(folder / "config.json", config)
    _write_qwen_generation(folder, text, temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=1.0)
    pixels = QWEN3_PIXELS | {"processor_class": "Qwen3VLProcessor"}
    pictures = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}}
    videos = {"size": {"shortest_edge": 4096, "longest_edge": 25165824}}
    pictures["image_processor_type"] = "Qwen2VLImageProcessorFast"
    videos["video_processor_type"] = "Qwen3VLVideoProcessor"
    _write_json(folder / "preprocessor_config.json", pixels | pictures)
    _write_json(folder / "video_preprocessor_config.json", pixels | videos)
    _write_json(folder / "chat_template.json", {"chat_template": QWEN3_TEMPLATE})
    _write_weights(folder, _random_weights(folder, tied, dtype, seed), shards=1)
    return folder


def build_idefics3(folder, *, dtype=torch.bfloat16, seed=0, **sizes) -> Path:
    """An Idefics3 laid out as SmolVLM is, with up to 4x4 tiles of 64 pixels and 16 tokens.

    `sizes` overrides max_position_embeddings and any key of TEXT_SIZES.
    """
    text = _override(TEXT_SIZES | {"max_position_embeddings": 8192}, sizes)
    folder, tile, scale_factor = Path(folder), IDEFICS3_VISION_SIZES["image_size"], 2
    roles = {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"}
    ids = _write_tokenizer(folder, hf.GPT2Tokenizer, IDEFICS3_SPECIALS, **roles)
    role_ids = {f"{role}_id": ids[token] for role, token in roles.items()}
    llama = {
        "model_type": "llama",
        "head_dim": text["hidden_size"] // text["num_attention_heads"],
        "hidden_act": "silu",
        "rms_norm_eps": 1e-5,
        "rope_theta": 100000,
    }
    siglip = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "num_channels": 3}
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "torch_dtype": str(dtype).removeprefix("torch."),
        "tie_word_embeddings": False,
        "image_token_id": ids["<image>"],
        "pad_token_id": role_ids["pad_token_id"],
        "scale_factor": scale_factor,
        "vocab_size": text["vocab_size"],
        "text_config": text | llama | role_ids,
        "vision_config": IDEFICS3_VISION_SIZES | siglip,
    }
    preprocessor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "do_image_splitting": True,
        "size": {"longest_edge": 4 * tile},
        "max_image_size": {"longest_edge": tile},
        "resample": 1,
        "rescale_factor": 1 / 255,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    tokens = (tile // IDEFICS3_VISION_SIZES["patch_size"] // scale_factor) ** 2
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", role_ids)
    _write_json(folder / "preprocessor_config.json", preprocessor)
    _write_json(
        folder / "processor_config.json", {"processor_class": "Idefics3Processor", "image_seq_len": tokens}
    )
    _write_json(folder / "chat_template.json", {"chat_template": IDEFICS3_TEMPLATE})
    _write_weights(folder, _random_weights(folder, False, dtype, seed), shards=1)
    return folder


def build_smolvlm(folder, **options) -> Path:
    """A SmolVLM2: `build_idefics3` with its own classes, and at most six frames of a video."""
    folder = build_idefics3(folder, **options)
    for name in "config.json", "preprocessor_config.json", "processor_config.json":
        text = (folder / name).read_text().replace("Idefics3", "SmolVLM").replace("idefics3", "smolvlm")
        video = {"video_sampling": {"fps": 1, "max_frames": 6, "video_size": {"longest_edge": 64}}}
        _write_json(folder / name, json.loads(text) | (video if name.startswith("pre") else {}))
    return folder


def _qwen_text(sizes):
    text = _override(TEXT_SIZES | {"max_position_embeddings": 32768}, sizes)
    return text | {"hidden_act": "silu", "rms_norm_eps": 1e-6}


def _build_qwen2(folder, model_type, prefix, text, vision, layout, tied, dtype, seed):
    """What Qwen2-VL and Qwen2.5-VL share. `prefix` starts the names of transformers' classes."""
    if layout not in ("published", "current"):
        raise ValueError(f"layout={layout!r}: give 'published' or 'current'")
    frequencies = text["hidden_size"] // text["num_attention_heads"] // 2
    spatial = frequencies * 3 // 8
    patches = {"patch_size": 14, "spatial_patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2}
    config = text | _write_qwen_tokenizer(folder)
    config |= {
        "architectures": [f"{prefix}ForConditionalGeneration"],
        "model_type": model_type,
        "torch_dtype": str(dtype).removeprefix("torch."),
        "tie_word_embeddings": tied,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [frequencies - 2 * spatial, spatial, spatial]},
        "sliding_window": 32768,
        "use_sliding_window": False,
        "vision_config": vision | patches | {"in_chans": 3},
    }
    _write_json(folder / "config.json", config)
    if model_type == "qwen2_vl":
        _write_qwen_generation(folder, config, temperature=0.01, top_k=1, top_p=0.001, repetition_penalty=1.0)
    else:
        _write_qwen_generation(folder, config, temperature=1e-6, repetition_penalty=1.05)
    write = _write_qwen_published if layout == "published" else _write_qwen_current
    write(folder, _random_weights(folder, tied, dtype, seed), f"{prefix}Processor")
    return folder


def _write_qwen_tokenizer(folder):
    """Returns the ids that config.json states."""
    ids = _write_tokenizer(folder, hf.Qwen2Tokenizer, QWEN_SPECIALS, eos_token="<|im_end|>", unk_token=None)
    roles = {
        "bos": "endoftext",
        "eos": "im_end",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
        "vision": "vision_pad",
        "image": "image_pad",
        "video": "video_pad",
    }
    return {f"{role}_token_id": ids[f"<|{name}|>"] for role, name in roles.items()}


def _write_qwen_generation(folder, config, **sampling):
    bos, eos = config["bos_token_id"], config["eos_token_id"]
    ids = {"bos_token_id": bos, "pad_token_id": bos, "eos_token_id": [eos, bos]}
    _write_json(folder / "generation_config.json", ids | {"do_sample": True} | sampling)


def _write_qwen_published(folder, weights, processor_class):
    classes = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": processor_class}
    limits = {"min_pixels": MIN_PIXELS, "max_pixels": MAX_PIXELS}
    _write_json(folder / "preprocessor_config.json", QWEN_PIXELS | limits | classes)
    _write_json(folder / "chat_template.json", {"chat_template": QWEN_TEMPLATE})
    renamed = {
        name.replace("model.visual.", "visual.").replace("model.language_model.", "model."): weight
        for name, weight in weights.items()
    }
    _write_weights(folder, renamed, shards=2)


def _write_qwen_current(folder, weights, processor_class):
    hf.AutoConfig.from_pretrained(folder).save_pretrained(folder)
    # Written out here because transformers cannot build, and so cannot save, a processor without torchvision.
    pixels = QWEN_PIXELS | {
        "size": {"shortest_edge": MIN_PIXELS, "longest_edge": MAX_PIXELS},
        "resample": 3,
        "rescale_factor": 1 / 255,
        **dict.fromkeys(("do_convert_rgb", "do_normalize", "do_rescale", "do_resize"), True),
    }
    processor = {
        "processor_class": processor_class,
        "image_processor": pixels | {"image_processor_type": "Qwen2VLImageProcessor"},
        "video_processor": pixels | {"video_processor_type": "Qwen2VLVideoProcessor"},
    }
    _write_json(folder / "processor_config.json", processor)
    (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE)
    _write_weights(folder, weights, shards=1)


def _write_tokenizer(folder, tokenizer_class, specials, **roles):
    """Write a byte-level BPE whose special tokens come last, and return their ids."""
    vocab = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    merges = []
    # Byte-level BPE spells a space Ġ and a newline Ċ. The last few merge across the seams of a template,
    # so a prompt that is tokenized piece by piece gets other ids than the whole.
    for word in [*(f"Ġ{word}" for word in WORDS), "system", "user", "assistant", "),(", "ĊĊ", ".Ċ", "Ġ<"]:
        for length in range(2, len(word) + 1):
            if word[:length] not in vocab:
                vocab[word[:length]] = len(vocab)
                merges.append((word[: length - 1], word[length - 1]))
    # The class supplies its own normalizer and pre-tokenizer, as it does when a real checkpoint loads.
    pipeline = tokenizer_class().backend_tokenizer
    tokenizer = Tokenizer(models.BPE(vocab, merges))
    tokenizer.normalizer, tokenizer.pre_tokenizer = pipeline.normalizer, pipeline.pre_tokenizer
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = {token: tokenizer.token_to_id(token) for token in specials}
    flags = {"special": True} | dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word"), False)
    config = {
        "tokenizer_class": tokenizer_class.__name__,
        "added_tokens_decoder": {index: {"content": token} | flags for token, index in ids.items()},
        "additional_special_tokens": specials[1:],
        "clean_up_tokenization_spaces": False,
        "pad_token": specials[0],
    }
    _write_json(folder / "tokenizer_config.json", config | roles)
    return ids


def _random_weights(folder, tied, dtype, seed):
    """Weights for the folder's config, under transformers' module names.

    With the usual small initialisation attention is nearly uniform, and a wrong position or mask hardly
    moves the logits. Here matrices keep their input's variance, and queries and logits are sharper still.
    No bias is zero and no norm is one, so leaving either out shows too.
    """
    with torch.device("meta"):
        model = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.from_pretrained(folder))
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, blank in sorted(model.state_dict().items()):
        noise = torch.randn(blank.shape, generator=generator)
        if blank.ndim == 1:
            weight = noise / 10 + name.endswith("weight")
        else:
            weight = noise / blank[0].numel() ** 0.5
            if re.search("q_proj|embed_tokens|lm_head|position_embedding|pos_embed", name):
                weight *= 2.5
            elif name.endswith("qkv.weight"):
                weight[: len(weight) // 3] *= 2.5
        if "q_norm" in name:
            weight *= 2.5
        weights[name] = weight.to(dtype)
    if tied:
        del weights["lm_head.weight"]
        # Through a tied table each token votes for itself, and greedy decoding sticks. Mixed signs undo that.
        weights["model.language_model.norm.weight"][::2] *= -1
    return weights


def _write_weights(folder, weights, shards):
    if shards == 1:
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        return
    # Dealt out in turn, so that the parts of a fused layer lie in different files.
    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    names = sorted(weights, key=lambda name: (name.endswith("bias"), name))
    homes = {name: files[index % shards] for index, name in enumerate(names)}
    for file in files:
        save_file({n: weights[n] for n in names if homes[n] == file}, folder / file, {"format": "pt"})
    metadata = {"total_size": sum(weight.nbytes for weight in weights.values())}
    _write_json(folder / "model.safetensors.index.json", {"metadata": metadata, "weight_map": homes})


def _override(defaults, given):
    if unknown := given.keys() - defaults.keys():
        raise TypeError(f"Unknown sizes {sorted(unknown)}")
    return defaults | given


def _write_json(path, value):
    path.write_text(json.dumps(value, indent=2))
