"""The shape of a decoder, read from any of the spellings that checkpoints use."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workbench.errors import InputError
from workbench.layers.rotary import RopeSpec


@dataclass(frozen=True)
class DeltaSpec:
    """The shape of a gated delta net."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of its convolution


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
        heads = config["num_attention_heads"]
        return cls(
            vocab_size=config["vocab_size"],
            width=config["hidden_size"],
            mlp_width=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            eps=config["rms_norm_eps"],
            rope=_read_rope(config),
            context=config["max_position_embeddings"],
            tied=config.get("tie_word_embeddings", False),
            **traits,
        )


def _read_rope(config: Mapping[str, Any]) -> RopeSpec:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    for kind in rope.get("rope_type"), rope.get("type"):
        if kind not in (None, "default", "mrope"):
            raise InputError(
                f"config.json asks for {kind!r} rotary scaling, which is not supported: remove it."
            )
    sections = rope.get("mrope_section")
    return RopeSpec(
        theta=float(rope.get("rope_theta") or config["rope_theta"]),
        sections=tuple(sections) if sections else None,
        interleaved=rope.get("mrope_interleaved", False),
    )
