"""Read a class's decoder from its modules and config, and refuse one that the engine cannot serve."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from workbench.errors import InputError
from workbench.layers.attention_rule import AttentionRule
from workbench.layers.rotary import RopeSpec
from workbench.layers.state import PagedState
from workbench.models.spec import DecoderSpec
from workbench.models.transformers.traits import LAYER_SITES, Traits


class UnservedError(InputError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(
            f"{name!r} cannot run in this engine through transformers' class: {cause}. "
            "Choose a model from docs/other-models.md, or use transformers itself."
        )

    def __reduce__(self) -> tuple[type[InputError], tuple[Any, ...]]:
        return InputError, self.args


@dataclass(frozen=True)
class LayerOutline:
    sites: dict[str, tuple[int, ...]]
    state: PagedState
    rule: AttentionRule


def read_decoder(name: str, whole: Any, traits: Traits) -> tuple[DecoderSpec, list[LayerOutline]]:
    """`whole` may be on the meta device."""
    decoder = whole.get_decoder()
    config, layers = decoder.config, getattr(decoder, "layers", None)
    if whole.config.is_encoder_decoder:
        raise UnservedError(name, "it is an encoder-decoder model")
    for kind in sorted(
        set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    ):
        raise UnservedError(name, f"it has {kind} layers")
    if not isinstance(layers, nn.ModuleList) or not hasattr(decoder, "norm"):
        raise UnservedError(name, f"its {type(decoder).__name__} is not a list of layers and a final norm")
    for layer in layers:
        if not hasattr(layer, "self_attn"):
            raise UnservedError(name, f"its {type(layer).__name__} has no self-attention")
    if not isinstance(head := whole.get_output_embeddings(), nn.Linear):
        raise UnservedError(name, "it has no linear output head")

    heads, neurons = config.num_attention_heads, getattr(config, "intermediate_size", None)
    spec = DecoderSpec(
        vocab_size=head.out_features,
        width=config.hidden_size,
        mlp_width=neurons if isinstance(neurons, int) else 4 * config.hidden_size,
        layers=len(layers),
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        eps=0.0,  # the class applies its own norms and rotary angles
        rope=RopeSpec(theta=0.0),
        context=_context(config),
        tied=head.weight is whole.get_input_embeddings().weight,
    )
    return spec, [_outline(layer, _rule(config, index, traits), spec) for index, layer in enumerate(layers)]


def _context(config: Any) -> int:
    """LongRoPE changes every angle once a sequence passes its trained length, which cached keys cannot."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return config.max_position_embeddings


def _rule(config: Any, index: int, traits: Traits) -> AttentionRule:
    kinds = getattr(config, "layer_types", None)
    slides = kinds[index] == "sliding_attention" if kinds else True
    return AttentionRule(
        window=getattr(config, "sliding_window", None) if slides else None,
        window_cuts_stretches=traits.two_way == "picture",
        softcap=getattr(config, "attn_logit_softcapping", None),
    )


def _outline(layer: nn.Module, rule: AttentionRule, spec: DecoderSpec) -> LayerOutline:
    heads, kv_heads = (spec.heads, spec.head_dim), (spec.kv_heads, spec.head_dim)
    sites: dict[str, tuple[int, ...]] = {"q": heads, "k": kv_heads, "v": kv_heads, "head_out": heads}
    sites |= {"pattern": (spec.heads,), "resid_post": (spec.width,)}
    for site in LAYER_SITES.get(type(layer).__name__, ()):
        sites[site] = (spec.mlp_width if site == "mlp_act" else spec.width,)
    return LayerOutline(sites, PagedState(spec.kv_heads, spec.head_dim), rule)
