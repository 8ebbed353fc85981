"""Qwen-VL-Chat's tensors, under the names and in the layouts that the shared modules take."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from workbench.errors import InputError
from workbench.models.loading.weights import Stored

RENAMES = {
    r"^transformer\.visual\.": "visual.",
    r"transformer\.resblocks": "blocks",
    r"(blocks\.\d+)\.ln_([12])\.": r"\1.norm\2.",
    r"(blocks\.\d+\.attn)\.in_proj": r"\1.qkv",
    r"(blocks\.\d+\.attn)\.out_proj": r"\1.proj",
    r"mlp\.c_fc": "mlp.fc1",
    r"(blocks\.\d+\.mlp)\.c_proj": r"\1.fc2",
    r"in_proj_(weight|bias)$": r"qkv_proj.\1",
    r"^visual\.proj$": "visual.proj.weight",
    # The decoder's patterns come last, since some would also match the tower's stored names.
    r"^transformer\.wte": "model.embed_tokens",
    r"^transformer\.ln_f": "model.norm",
    r"^transformer\.h\.": "model.layers.",
    r"\.ln_1\.": ".input_layernorm.",
    r"\.ln_2\.": ".post_attention_layernorm.",
    r"\.attn\.c_attn": ".self_attn.qkv_proj",
    r"\.attn\.c_proj": ".self_attn.o_proj",
    r"mlp\.w1": "mlp.up_proj",
    r"mlp\.w2": "mlp.gate_proj",
    r"mlp\.c_proj": "mlp.down_proj",
}


def rearranged(name: str, stored: Stored, tower_heads: int) -> Iterator[tuple[str, Stored]]:
    """What one renamed tensor becomes. Nothing is read yet."""
    if re.search(r"qkv_proj\.(weight|bias)$", name):
        for index, part in enumerate(("q_proj", "k_proj", "v_proj")):
            yield name.replace("qkv_proj", part), _changed(stored, partial(_third, index))
    elif ".attn.qkv." in name:
        yield name, _changed(stored, partial(_thirds_first, tower_heads))
    elif name == "visual.proj.weight":
        yield name, _changed(stored, torch.t)
    else:
        yield name, stored


def _third(index: int, fused: Tensor) -> Tensor:
    return fused.unflatten(0, (3, -1))[index]


def _thirds_first(heads: int, packed: Tensor) -> Tensor:
    """Rows from [head, (q, k, v), channel] to [(q, k, v), head, channel]."""
    return packed.unflatten(0, (heads, 3, -1)).transpose(0, 1).flatten(0, 2)


def _changed(stored: Stored, change: Callable[[Tensor], Tensor]) -> Stored:
    try:
        shape = change(torch.empty(stored.shape, device="meta")).shape
    except (RuntimeError, IndexError) as error:
        raise InputError(
            f"{stored.name} has the wrong shape, {list(stored.shape)}. The weights must match config.json."
        ) from error
    return replace(stored, shape=shape, read=lambda: change(stored.read()))
