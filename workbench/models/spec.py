"""The shape of a decoder, read from any of the spellings that checkpoints use."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workbench.checks import check_int, check_names, check_number
from workbench.errors import InputError
from workbench.layers.rotary import RopeSpec, Yarn

_YARN_KEYS = (
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    *("factor", "original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "truncate"),
)


@dataclass(frozen=True)
class DeltaSpec:
    """The shape of a gated delta net."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of its convolution


@dataclass(frozen=True)
class ExpertSpec:
    """The shape of a mixture of experts."""

    count: int
    per_token: int
    width: int  # the neurons of one expert
    shared: bool  # whether one more expert, of the decoder's `mlp_width`, serves every token

    @classmethod
    def from_config(cls, config: Mapping[str, Any], shared: bool) -> ExpertSpec:
        if config.get("norm_topk_prob") is False:
            raise InputError("config.json has norm_topk_prob=false; only true is supported.")
        count = config.get("num_local_experts") or config["num_experts"]  # transformers saves the first
        per_token = check_int("num_experts_per_tok", config["num_experts_per_tok"], 1, count)
        return cls(count, per_token, config["moe_intermediate_size"], shared)


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    rope: RopeSpec
    context: int
    tied: bool  # the embedding table doubles as the output head
    qkv_bias: bool = False
    qk_norm: bool = False
    deepstack: int = 0  # how many of the first layers are followed by more picture features
    zero_centred: bool = False  # its RMS norms multiply by 1 + weight
    rotary_share: float = 1.0  # of a head's channels, counted from the first
    delta: DeltaSpec | None = None  # if some layers are delta nets
    experts: ExpertSpec | None = None  # if some layers have them

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rotary_share)

    @property
    def most_heads(self) -> int:
        """Of any layer. What holds every layer's heads is padded with zeros to this many."""
        return max(self.heads, self.delta.value_heads if self.delta else 0)

    @classmethod
    def from_config(cls, config: Mapping[str, Any], **traits: Any) -> DecoderSpec:
        """Read a Llama-style text config. `traits` are what the family knows and the file does not say."""
        if config.get("hidden_act", "silu") != "silu":
            raise InputError(
                f"The decoder's hidden_act is {config['hidden_act']!r}; only 'silu' is supported."
            )
        if config.get("use_sliding_window"):
            raise InputError("config.json sets use_sliding_window, which is not supported: set it to false.")
        heads, rope = config["num_attention_heads"], _read_rope(config)
        stretched = int(rope.yarn.factor * rope.yarn.trained_length) if rope.yarn else 0
        return cls(
            vocab_size=config["vocab_size"],
            width=config["hidden_size"],
            mlp_width=config.get("shared_expert_intermediate_size") or config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            eps=config["rms_norm_eps"],
            rope=rope,
            context=max(config["max_position_embeddings"], stretched),
            tied=config.get("tie_word_embeddings", False),
            **traits,
        )


def _read_rope(config: Mapping[str, Any]) -> RopeSpec:
    spellings = [config[name] for name in ("rope_parameters", "rope_scaling") if config.get(name)]
    kinds = {rope.get(key) for rope in spellings for key in ("rope_type", "type")} - {None, "mrope"}
    for kind in kinds - {"default", "yarn"}:
        raise InputError(
            f"config.json asks for {kind!r} rotary scaling, which is not supported: use 'yarn', or remove it."
        )
    rope = spellings[0] if spellings else {}
    if "yarn" in kinds and ("default" in kinds or rope != spellings[-1]):
        raise InputError(
            "config.json asks for 'yarn' in one place and not in another: keep only one of rope_parameters "
            "and rope_scaling, with rope_type 'yarn' and no type."
        )
    sections = rope.get("mrope_section")
    return RopeSpec(
        theta=float(rope.get("rope_theta") or config["rope_theta"]),
        sections=tuple(sections) if sections else None,
        interleaved=rope.get("mrope_interleaved", False),
        yarn=_read_yarn(rope, config["max_position_embeddings"]) if "yarn" in kinds else None,
    )


def _read_yarn(rope: Mapping[str, Any], context: int) -> Yarn:
    check_names("yarn setting", rope, _YARN_KEYS)
    factor = check_number("yarn's factor", rope.get("factor"), 1)
    length = "original_max_position_embeddings"
    gain = rope.get("attention_factor")
    return Yarn(
        factor,
        check_int(f"yarn's {length}", rope.get(length, context), 1),
        1 + 0.1 * math.log(factor) if gain is None else check_number("yarn's attention_factor", gain, 0),
        check_number("yarn's beta_fast", rope.get("beta_fast") or 32, 0),
        check_number("yarn's beta_slow", rope.get("beta_slow") or 1, 0),
        bool(rope.get("truncate", True)),
    )
