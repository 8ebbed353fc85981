"""A request as transformers alone would run it, for the check at load and for `verify`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL.Image import Image

from workbench.errors import InputError
from workbench.models.loading.adapter import Lora
from workbench.models.loading.adapting import adapt_transformers
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.loading.weights import NESTED_NAMES, list_weights, unnested
from workbench.models.template import Turn
from workbench.models.transformers.traits import Traits
from workbench.progress import transformers_bars


def load_whole(checkpoint: Checkpoint, lora: Lora | None, dtype: torch.dtype) -> Any:
    """The class with its weights and its adapter, on the CPU."""
    from transformers import AutoModelForImageTextToText

    is_nested = any(unnested(tensor.name) != tensor.name for tensor in list_weights(checkpoint))
    with transformers_bars():
        whole, report = AutoModelForImageTextToText.from_pretrained(
            checkpoint.folder,
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            key_mapping=NESTED_NAMES if is_nested else None,
            ignore_mismatched_sizes=bool(lora and lora.vocab_size),  # the adapter then brings the table
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{checkpoint.name!r} lacks {len(missing)} of its tensors, such as {missing[0]}, which "
            "transformers would make up. Its weights must match config.json."
        )
    if lora is not None:
        if dtype != torch.float32 and any(name.endswith("lm_head.weight") for name in lora.updates):
            raise InputError(
                f"The adapter's update of lm_head would be lost in {dtype}: use dtype='float32'."
            )
        adapt_transformers(whole, lora, _plain_name, dtype)
    return whole.requires_grad_(False).eval()


def _plain_name(name: str) -> str:
    """Without the prefixes that releases of transformers have moved."""
    name = re.sub(r"^(model\.|language_model\.)+", "", name)
    return name.replace("vision_tower.vision_model.", "vision_tower.")


def render(processor: Any, traits: Traits, turns: Sequence[Turn], **variables: Any) -> str:
    if traits.one_line:
        parts = turns[0].parts
        return str(processor.image_token) * sum(p.kind == "image" for p in parts) + "".join(
            p.text for p in parts
        )
    messages = [
        {
            "role": turn.role,
            "content": [
                {"type": "image"} if part.kind == "image" else {"type": "text", "text": part.text}
                for part in turn.parts
            ],
        }
        for turn in turns
    ]
    return processor.apply_chat_template(messages, tokenize=False, **variables)


def process(processor: Any, text: str, images: Sequence[Image], **options: Any) -> dict[str, Any]:
    """As `apply_chat_template` calls the processor."""
    if (bos := processor.tokenizer.bos_token) and text.startswith(bos):
        options["add_special_tokens"] = False
    batch = processor(text=[text], images=[list(images)] if images else None, return_tensors="pt", **options)
    return {name: value for name, value in batch.items() if name != "labels"}


def with_answer(inputs: Mapping[str, Any], answer: Sequence[int], traits: Traits) -> dict[str, Any]:
    """The inputs of one pass over the prompt and then these tokens."""
    longer = dict(inputs)
    longer["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([answer])], 1)
    # Where the prompt sees both ways, its type is 0 and the answer's is 1. Elsewhere all text is 0.
    fills = {"attention_mask": 1, "mm_token_type_ids": 0, "token_type_ids": int(traits.two_way == "prompt")}
    for name in fills.keys() & inputs.keys():
        longer[name] = F.pad(inputs[name], (0, len(answer)), value=fills[name])
    return longer
