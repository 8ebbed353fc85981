"""Where Qwen3.5 differs from Qwen3-VL. Qwen3.6 has the same architecture and model type."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, ClassVar

import torch

from workbench.errors import InputError
from workbench.models.decoder import Block, GatedMLP, LayerKind, Mixer
from workbench.models.loading.adapter import Merged
from workbench.models.loading.weights import Stored
from workbench.models.qwen3_5.mixers import GatedAttention, GatedDeltaNet
from workbench.models.qwen3_vl.family import Qwen3VL
from workbench.models.spec import DecoderSpec, DeltaSpec
from workbench.models.tokenizer import Tokenizer

_MIXERS: dict[str, type[Mixer]] = {"linear_attention": GatedDeltaNet, "full_attention": GatedAttention}
# The values that a config may state. `output_gate_type` is the delta net's gate, not the attention's.
_IMPLEMENTED = {
    "attention_bias": (False,),
    "attn_output_gate": (True,),
    "output_gate_type": ("swish", "silu"),
}


class Qwen35(Qwen3VL):
    feed_forward: ClassVar[type[Block]] = GatedMLP
    default_sections = (11, 11, 10)
    vision_defaults: ClassVar[Mapping[str, Any]] = {**Qwen3VL.vision_defaults, "deepstack_visual_indexes": []}

    def read_spec(self) -> DecoderSpec:
        config = self.checkpoint.text_config
        for key, allowed in _IMPLEMENTED.items():
            if config.get(key) not in (None, *allowed):
                raise InputError(f"config.json has {key}={config[key]!r}; only {allowed[0]!r} is supported.")
        sizes = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
        delta = DeltaSpec(*(config[f"linear_{size}"] for size in sizes))
        if delta.value_heads % delta.key_heads:
            raise InputError(
                f"config.json has {delta.value_heads} linear_num_value_heads and {delta.key_heads} "
                "linear_num_key_heads: give a multiple of the second as the first."
            )
        levels = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
        share = levels.get("partial_rotary_factor", 0.25)
        return DecoderSpec.from_config(config, zero_centred=True, rotary_share=share, delta=delta)

    @cached_property
    def layer_kinds(self) -> Sequence[LayerKind]:
        config, count = self.checkpoint.text_config, self.spec.layers
        every = config.get("full_attention_interval", 4)
        usual = ["linear_attention" if (layer + 1) % every else "full_attention" for layer in range(count)]
        types = config.get("layer_types") or usual
        if len(types) != count or not set(types) <= _MIXERS.keys() or "full_attention" not in types:
            raise InputError(
                f"config.json has {len(types)} layer_types, of the kinds {sorted(set(types))}: give one of "
                f"{list(_MIXERS)} for each of its {count} layers, and at least one 'full_attention'."
            )
        return [LayerKind(_MIXERS[kind], self.feed_forward) for kind in types]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        # From vocab.json and merges.txt alone, transformers makes an empty tokenizer and says nothing.
        if not (self.checkpoint.folder / "tokenizer.json").is_file():
            raise InputError(f"{self.checkpoint.name!r} has no tokenizer.json: copy it from the release.")
        return Tokenizer.load(self.checkpoint)

    def stored_tensors(self) -> dict[str, Stored]:
        """Without `mtp`, a draft head for speculative decoding."""
        found: dict[str, Stored] = {}
        for name, stored in super().stored_tensors().items():
            if not name.startswith("mtp."):
                found.update(self._split_qkv(name, stored) if ".in_proj_qkv." in name else [(name, stored)])
        return found

    def _split_qkv(self, name: str, stored: Stored) -> Iterator[tuple[str, Stored]]:
        """Ranks divide each of its three blocks by head. Scales and packed weights split in proportion."""
        delta, kind = self.spec.delta, name.rpartition(".")[2]
        assert delta is not None
        keys = delta.key_heads * delta.key_dim
        edges = [0, *accumulate((keys, keys, delta.value_heads * delta.value_dim))]
        axis = 1 if kind in ("qweight", "qzeros", "scales") else 0
        for part, (start, stop) in zip("qkv", pairwise(edges)):
            piece = stored if kind == "g_idx" else _part(stored, axis, start, stop, edges[-1])
            yield name.replace("in_proj_qkv", f"in_proj_{part}"), piece


def _part(stored: Stored, axis: int, start: int, stop: int, outputs: int) -> Stored:
    """What belongs to the outputs from `start` to `stop`, with an adapter's update of them."""
    if isinstance(merged := stored.read, Merged):
        base = _part(merged.base, axis, start, stop, outputs)
        update = replace(merged.update, b=_part(merged.update.b, 0, start, stop, outputs))
        return replace(base, read=Merged(base, update))
    first, last = (edge * stored.shape[axis] // outputs for edge in (start, stop))
    shape = torch.Size([*stored.shape[:axis], last - first, *stored.shape[axis + 1 :]])
    return replace(stored, shape=shape, read=lambda: stored.read().narrow(axis, first, last - first))
