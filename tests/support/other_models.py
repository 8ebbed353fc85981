"""Small random checkpoints of models that run through transformers' classes, saved by transformers itself."""

import re

import torch
import transformers as tf
from tokenizers import pre_tokenizers

WORDS = ("the", "red", "What", "is", "in", "picture", "USER", "ASSISTANT", "circle", "detect")
TEXT = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
}
VISION = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
SQUARE = {"height": 32, "width": 32}
PINPOINTS = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]
WINDOW = 12  # of the Gemmas: shorter than a picture


def template(picture, opening="", start="", end=" ", reply="ASSISTANT:"):
    return (
        opening + "{% for m in messages %}" + start + "{{ m.role | upper }}:\n{% for p in m.content %}"
        "{% if p.type == 'image' %}{{ '" + picture + "' }}{% else %}{{ p.text }}{% endif %}{% endfor %}"
        "{{ '" + end + "' }}{% endfor %}{% if add_generation_prompt %}" + start + reply + "{% endif %}"
    )


def _with_words(pieces, words):
    vocab, merges = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}, []
    for word in words:
        for length in range(2, len(word) + 1):
            if word[:length] not in vocab:
                vocab[word[:length]] = len(vocab)
                merges.append((word[: length - 1], word[length - 1]))
    return {"vocab": vocab, "merges": merges}


def sentencepiece(kind, first, **named):
    """With byte fallback. The runs of newlines merge across the edges of Gemma's pictures."""
    pieces = [*first, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "\n", *map(chr, range(33, 127))]
    words = [*(f"▁{word}" for word in WORDS), "\n\n\n\n"]
    return kind(**_with_words(pieces, words), extra_special_tokens=named, add_bos_token=True)


def llama_tokenizer(**named):
    return sentencepiece(tf.LlamaTokenizer, ["<unk>", "<s>", "</s>"], **named)


def gemma_tokenizer(**named):
    return sentencepiece(tf.GemmaTokenizer, ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"], **named)


def qwen_tokenizer(**named):
    pieces = _with_words(sorted(pre_tokenizers.ByteLevel.alphabet()), [f"Ġ{word}" for word in WORDS])
    return tf.Qwen2Tokenizer(**pieces, extra_special_tokens=named)


def text_config(model_type, tokenizer, **settings):
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    return {"model_type": model_type, "vocab_size": len(tokenizer), **TEXT, **ids, **settings}


def llava(text="llama", **settings):
    tokenizer = llama_tokenizer(image_token="<image>")
    processor = tf.LlavaProcessor(
        tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>\n"),
    )
    return processor, tf.LlavaConfig(
        vision_config={"model_type": "clip_vision_model", **VISION},
        text_config=text_config(text, tokenizer, **settings),
        image_token_index=tokenizer.image_token_id,
    )


def llava_next():
    tokenizer = llama_tokenizer(image_token="<image>")
    processor = tf.LlavaNextProcessor(
        tf.LlavaNextImageProcessor(
            size={"shortest_edge": 32}, crop_size=SQUARE, image_grid_pinpoints=PINPOINTS
        ),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>\n"),
    )
    return processor, tf.LlavaNextConfig(
        vision_config={"model_type": "clip_vision_model", **VISION},
        text_config=text_config("mistral", tokenizer, sliding_window=40),
        image_token_index=tokenizer.image_token_id,
        image_grid_pinpoints=PINPOINTS,
    )


def llava_onevision():
    tokenizer = qwen_tokenizer(image_token="<image>", video_token="<video>")
    processor = tf.LlavaOnevisionProcessor(
        tf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=PINPOINTS),
        tokenizer,
        tf.LlavaOnevisionVideoProcessor(size=SQUARE),
        num_image_tokens=16,
        vision_feature_select_strategy="full",
        vision_aspect_ratio="anyres_max_2",
        chat_template=template("<image>"),
    )
    return processor, tf.LlavaOnevisionConfig(
        vision_config={"model_type": "siglip_vision_model", "vision_use_head": False, **VISION},
        text_config=text_config("qwen2", tokenizer),
        image_token_index=tokenizer.image_token_id,
        video_token_index=tokenizer.video_token_id,
        image_grid_pinpoints=PINPOINTS,
        vision_aspect_ratio="anyres_max_2",
    )


def gemma3():
    tokenizer = gemma_tokenizer(
        image_token="<image_soft_token>", boi_token="<start_of_image>", eoi_token="<end_of_image>"
    )
    processor = tf.Gemma3Processor(
        tf.Gemma3ImageProcessor(size={"height": 64, "width": 64}),
        tokenizer,
        chat_template=template("<start_of_image>", opening="{{ bos_token }}"),
        image_seq_length=16,
    )
    layers = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
    return processor, tf.Gemma3Config(
        vision_config={**VISION, "image_size": 64, "vision_use_head": False},
        text_config=text_config("gemma3_text", tokenizer, query_pre_attn_scalar=24, **layers),
        mm_tokens_per_image=16,
        image_token_index=tokenizer.image_token_id,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
    )


def paligemma(text="gemma", **settings):
    pictures = tf.SiglipImageProcessor(size=SQUARE)
    pictures.image_seq_length = 16
    processor = tf.PaliGemmaProcessor(pictures, gemma_tokenizer())
    return processor, tf.PaliGemmaConfig(
        vision_config={"model_type": "siglip_vision_model", "vision_use_head": False, **VISION},
        text_config=text_config(text, processor.tokenizer, num_key_value_heads=1, **settings),
        image_token_index=processor.image_token_id,
        projection_dim=64,
        hidden_size=64,
    )


def paligemma2():
    caps = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
    return paligemma("gemma2", sliding_window=WINDOW, query_pre_attn_scalar=16, **caps)


def internvl():
    tokenizer = qwen_tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    tokenizer.add_tokens(["<ref>", "</ref>", "<box>", "</box>"], special_tokens=True)
    processor = tf.InternVLProcessor(
        tf.GotOcr2ImageProcessor(size=SQUARE, max_patches=6),
        tokenizer,
        tf.InternVLVideoProcessor(size=SQUARE),
        image_seq_length=4,
        chat_template=template("<IMG_CONTEXT>\n"),
    )
    return processor, tf.InternVLConfig(
        vision_config=VISION,
        text_config=text_config("qwen2", tokenizer),
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )


MODELS = {
    recipe.__name__: recipe
    for recipe in (llava, llava_next, llava_onevision, gemma3, paligemma, paligemma2, internvl)
}


def save(folder, processor, config, dtype=torch.float32):
    """The weights are large enough for every mask, position and picture to move the logits."""
    model = tf.AutoModelForImageTextToText.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            # A tower whose attention adds little keeps each token about its own pixels.
            mixes = re.search(r"vis.*att.*\.(out_proj|o_proj|proj|projection_layer)\.", name)
            parameter.data = noise * parameter[0].numel() ** -0.5 * (0.1 if mixes else 1)
        else:
            parameter.data = parameter.data + noise * (0.5 if "newline" in name else 0.1)
    model.to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
