"""Try every image-text class of transformers inside the engine, on a small random checkpoint.

    python benchmarks/other_models.py [MODEL_TYPE ...]

Each class is built from its default config, shrunk, with its default processor. A line says whether it
agrees with `generate`, is refused, or could not be built that way. The exit status is 1 if any is wrong.
For a class with no entry in TRAITS, the likeliest token grid is tried, and the line says if it holds.
"""

import inspect
import re
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from PIL import Image
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1]))
import workbench as wb
from tests.support import other_models
from tests.support.cases import texture
from workbench.models.transformers.outline import read_decoder
from workbench.models.transformers.traits import TRAITS, Traits

PICTURE, QUESTION, STEPS = texture(150, 110), "What is in the picture?", 4
MOST_PARAMETERS = 30_000_000
SMALL = {
    **dict.fromkeys(
        ("num_hidden_layers", "depth", "num_layers", "num_experts_per_tok", "moe_k", "moe_topk"), 2
    ),
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "intermediate_size_mlp", "mlp_dim"), 64),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), 4),
    **dict.fromkeys(("num_attention_heads", "num_heads", "num_key_value_heads"), 2),
    **dict.fromkeys(("n_group", "topk_group"), 1),
}
# Where a class's defaults do not fit each other, or those of its processor.
_GLM = {"text_config": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [16, 24, 24]}}}
_TILES_364 = {"vision_config": {"image_size": 364, "patch_size": 14}}
CHANGES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("glm4v", "glm46v", "glmga", "glm_ocr"), _GLM),
    **dict.fromkeys(("idefics3", "smolvlm", "aya_vision"), _TILES_364),
    "qwen2_vl": {"vision_config": {"hidden_size": 256}},
    "mistral3": {"vision_config": {"head_dim": 32}},
    "aria": {"vision_config": {"image_size": 980, "patch_size": 14}},
    "deepseek_vl": {"vision_config": {"image_size": 384}},
    "mllama": {"text_config": {"cross_attention_layers": [1]}},
}
# Classes that borrow another's processor.
PROCESSORS = {"glm4v_moe": "glm4v", "glm_ocr": "glm46v", "glmga": "glm46v", "qwen3_vl_moe": "qwen3_vl"}


def merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return settings | {
        name: merged(settings.get(name) or {}, new) if isinstance(new, dict) else new
        for name, new in changes.items()
    }


def shrunk(settings: dict[str, Any], widths: dict[int, int], is_text: bool) -> dict[str, Any]:
    """A decoder keeps heads of 128 channels, which default rotary sections add up to."""
    small, layers = dict(settings), settings.get("num_hidden_layers")
    for name, value in settings.items():
        if name == "per_layer_config" and value:
            small[name] = {1: shrunk(next(iter(value.values())), widths, is_text)}
        elif isinstance(value, dict) and name.endswith("config"):
            small[name] = shrunk(value, widths, name == "text_config")
        elif isinstance(value, list) and len(value) == layers:
            small[name] = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        elif type(value) is not int:
            continue
        elif name == "out_hidden_size" or (name in ("hidden_size", "embed_dim") and is_text):
            small[name] = 256
        elif name == "head_dim":
            small[name] = 128 if is_text else 32
        elif name in SMALL:
            small[name] = SMALL[name]
        elif re.search("hidden|dim|channels", name):
            small[name] = widths.get(value, value)
        elif name == "max_position_embeddings" and is_text:
            small[name] = max(value, 8192)
        elif name == "vocab_size":
            small[name] = 1024
        elif re.search(r"token_(id|index)$", name):
            small[name] = 1000
    return small


def small_config(model_type: str) -> Any:
    default = tf.AutoConfig.for_model(model_type)
    vision = getattr(default, "vision_config", None)
    widths = {getattr(vision, name, 0): 64 for name in ("hidden_size", "embed_dim")}
    widths[getattr(default.get_text_config(), "hidden_size", 0)] = 256
    settings = shrunk(default.to_dict(), widths, default.get_text_config() is default)
    return type(default).from_dict(merged(settings, CHANGES.get(model_type, {})))


def default_processor(config: Any) -> Any:
    """Its tokenizer has every special token that the processor's source names."""
    key = tf.CONFIG_MAPPING[PROCESSORS.get(config.model_type, config.model_type)]
    kind, vision = tf.PROCESSOR_MAPPING[key], getattr(config, "vision_config", None)
    source = inspect.getsource(sys.modules[kind.__module__])
    names = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source)) - {
        "bos_token",
        "eos_token",
        "pad_token",
    }
    tokenizer = other_models.qwen_tokenizer(**{name: f"<{name}>" for name in sorted(names)})
    tokenizer.add_tokens(
        sorted(set(re.findall(r'"(<[^<>{} "]+>|\[[A-Z_]+\])"', source))), special_tokens=True
    )
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    backends = tf.IMAGE_PROCESSOR_MAPPING[key]
    pictures, sizes = (backends.get("torchvision") or backends["pil"]), {}
    usual, side = pictures(), getattr(vision, "image_size", None)
    if isinstance(side, int) and getattr(usual, "do_center_crop", False):
        sizes = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
    elif isinstance(side, int) and "height" in dict(usual.size or {}):
        sizes = {"size": {"height": side, "width": side}}
    if getattr(usual, "patch_size", None) and isinstance(getattr(vision, "patch_size", None), int):
        sizes["patch_size"] = vision.patch_size
    given = {
        "tokenizer": tokenizer,
        "image_processor": pictures(**sizes),
        "spatial_merge_size": getattr(config, "spatial_merge_size", 1),
        "image_token": getattr(tokenizer, "image_token", None),
        "img_size": side,
        "downsample_factor": getattr(config, "downsample_factor", None),
        "vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", None),
        "num_additional_image_tokens": 1,
    }
    takes = inspect.signature(kind.__init__).parameters
    if "patch_size" in takes:
        given["patch_size"] = config.vision_config.patch_size
    if "video_processor" in takes:
        videos = tf.VIDEO_PROCESSOR_MAPPING[key]
        given["video_processor"] = (videos["torchvision"] if isinstance(videos, dict) else videos)()
    processor = kind(**{name: value for name, value in given.items() if name in takes and value})
    processor.chat_template = other_models.template(str(processor.image_token))
    return processor


def inputs_of(processor: Any) -> Any:
    content = [{"type": "image", "image": PICTURE}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": content}]
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def build(config: Any, folder: Path) -> tuple[Any, Any]:
    """Save a checkpoint, and return its inputs and what `generate` makes of them."""
    processor = default_processor(config)
    inputs = inputs_of(processor)
    for name in list(vars(config)):
        if re.search(r"token_(id|index)$", name):
            own = name.replace("_index", "_id")
            value = getattr(processor, own, None) or getattr(processor.tokenizer, own, None)
            setattr(config, name, value if isinstance(value, int) else 1000)
    config.image_token_id = Counter(inputs["input_ids"][0].tolist()).most_common(1)[0][0]
    other_models.save(folder, processor, config)
    model = tf.AutoModelForImageTextToText.from_pretrained(folder)
    options = {
        "eos_token_id": None,
        "output_logits": True,
        "return_dict_in_generate": True,
        "do_sample": False,
    }
    return inputs, model.generate(**inputs, max_new_tokens=STEPS, **options)


def grid_holds(llm: wb.LLM, result: Any) -> bool:
    """A mark on the picture must change most the token whose box it lies in."""
    tokens = result.layout.tokens((0, 0, *PICTURE.size))
    clean = result.activations("embed", tokens=tokens)
    for x, y in (50, 80), (105, 30):
        box = tuple(map(round, result.layout.box(result.layout.tokens((x, y, x, y))[0])))
        marked = PICTURE.copy()
        marked.paste(
            Image.effect_noise((box[2] - box[0], box[3] - box[1]), 200).point(lambda v: 255 * (v > 128)),
            box[:2],
        )
        changed = llm.ask(marked, QUESTION, max_tokens=1).activations("embed", tokens=tokens)
        if tokens[int((changed - clean).norm(dim=-1).argmax())] not in result.layout.tokens(box):
            return False
    return True


def survey(model_type: str, folder: Path) -> str:
    try:
        config = small_config(model_type)
        with torch.device("meta"):
            outline = tf.AutoModelForImageTextToText.from_config(config)
        read_decoder(model_type, outline, Traits())
        if outline.num_parameters() > MOST_PARAMETERS:
            return "not built: it does not shrink"
        inputs, theirs = build(config, folder)
    except wb.InputError as error:
        return f"refused: {cause(error)}"
    except Exception as error:
        return f"not built: {type(error).__name__}: {' '.join(str(error).split())[:90]}"
    guess = TRAITS.setdefault(model_type, Traits(grid="thw" if "image_grid_thw" in inputs else "tiles"))
    try:
        llm = wb.LLM(folder, model_impl="transformers", max_num_batched_tokens=200)
    except wb.InputError as error:
        return f"refused: {cause(error)}"
    with llm:
        result = llm.ask(PICTURE, QUESTION, max_tokens=STEPS, temperature=0, ignore_eos=True, logprobs=0)
        [ours], logprobs = result.outputs, torch.cat(theirs.logits).log_softmax(-1)
        ids = [*result.prompt_token_ids, *ours.token_ids]
        gap = max(
            abs(row[t].logprob - float(own[t]))
            for row, t, own in zip(ours.logprobs, ours.token_ids, logprobs)
        )
        if ids != theirs.sequences[0].tolist() or gap > 1e-3:
            return f"WRONG: logprobs differ by {gap:.1e}"
        try:
            grid = f"the grid {guess.grid!r} {'holds' if grid_holds(llm, result) else 'does not hold'}"
        except wb.InputError:
            grid = "no grid"
        return f"agrees: logprobs within {gap:.0e}, {grid}"


def cause(error: Exception) -> str:
    return str(error).split("class: ")[-1].split(". Choose")[0][:150]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity(tf.logging.CRITICAL)
    tf.logging.disable_progress_bar()
    verdicts = []
    for name in sys.argv[1:] or MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            verdicts.append(survey(name, Path(scratch)))
        print(f"{name:<26}{verdicts[-1]}", flush=True)
    print(dict(Counter(verdict.split(":")[0] for verdict in verdicts)))
    sys.exit(any(verdict.startswith("WRONG") for verdict in verdicts))
