"""An instance of transformers' class as an `EngineModel`.

Its decoder is given a step's tokens as one sequence with no cache. Attention, the only place where tokens
meet, is ours, and keeps the sequences apart. The projections and plain norms compute through our kernels.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from workbench.layers.attention import attend
from workbench.layers.rotary import Angles
from workbench.layers.state import PagedState
from workbench.layers.step import Step
from workbench.models.shards import plan_shards
from workbench.models.tower import VisionTower
from workbench.models.transformers.fused import fuse
from workbench.models.transformers.outline import UnservedError
from workbench.models.transformers.tower import ClassTower
from workbench.models.transformers.traits import LAYER_SITES
from workbench_kernels import Ops, reference

if TYPE_CHECKING:
    from workbench.models.transformers.family import TransformersFamily

_ATTENTION = "workbench"
# These compute what our rms_norm does, rounding included.
_PLAIN_NORMS = ("LlamaRMSNorm", "MistralRMSNorm", "Qwen2RMSNorm", "Qwen3RMSNorm")


class ClassModel(nn.Module):
    def __init__(self, family: "TransformersFamily", whole: Any) -> None:
        """Takes `whole` over: from here on its decoder runs only through `run_layers`."""
        from transformers import AttentionInterface

        super().__init__()
        self.spec, self.shard = family.spec, plan_shards(family.spec, 1)[0]
        self.visual: VisionTower = ClassTower(family.tower_spec, whole, family.pictures, family.feature_token)
        self.whole = whole
        self.decoder, self.head = whole.get_decoder(), whole.get_output_embeddings()
        self._embedding = whole.get_input_embeddings()
        self._name, self._outlines = family.checkpoint.name, family.outlines
        self._first_position, self._multi_axis = family.traits.first_position, family.multi_axis
        self._feature_token = family.feature_token
        self._step: Step | None = None  # while the decoder runs, since its modules take no such argument

        AttentionInterface.register(_ATTENTION, _attention)
        _use_attention(whole, _ATTENTION)
        for index, layer in enumerate(self.decoder.layers):
            layer.self_attn.attend_in_engine = partial(self._attend, index)
        for module in (*self.decoder.layers.modules(), self.head):
            if type(module) is nn.Linear:
                module.forward = partial(self._linear, module)  # type: ignore[method-assign]
            elif type(module).__name__ in _PLAIN_NORMS:
                module.forward = partial(self._rms_norm, module)

    def narrow(self, dtype: torch.dtype) -> None:
        """Hold the decoder's matrices as they were stored, where that changes no value."""
        for module in (*self.decoder.layers.modules(), self.head):
            if type(module) is nn.Linear and torch.equal(narrow := module.weight.to(dtype), module.weight):
                module.weight = nn.Parameter(narrow, requires_grad=False)

    def fuse(self) -> None:
        """Call it last, since it joins the weights as they stand."""
        for index, (layer, outline) in enumerate(zip(self.decoder.layers, self._outlines)):
            fuse(layer, index, outline.rule, lambda: self._step)

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.parameters())

    @property
    def states(self) -> Sequence[PagedState]:
        return [outline.state for outline in self._outlines]

    def embed(self, token_ids: Tensor) -> Tensor:
        if self._feature_token >= self._embedding.weight.shape[0]:  # its rows are about to be replaced
            token_ids = token_ids.masked_fill(token_ids == self._feature_token, 0)
        return self._embedding(token_ids)

    def angles(self, positions: Tensor, ntk_levels: Tensor) -> Angles:
        """The class makes its own angles, so these carry only its `position_ids`."""
        ids = (positions[:, None] if self._multi_axis else positions[:1]) + self._first_position
        return Angles(ids, ids)

    def run_layers(self, embeddings: Tensor, step: Step) -> Tensor:
        x = step.tap("embed", 0, embeddings)[None]
        with self.during(step):
            output = self.decoder(inputs_embeds=x, position_ids=step.angles.cos, use_cache=False)
        return output.last_hidden_state[0]

    def final_norm(self, residual: Tensor, ops: Ops) -> Tensor:
        return self.decoder.norm(residual)

    def logits(self, hidden: Tensor, ops: Ops) -> Tensor:
        return capped(
            ops.linear(hidden, self.head.weight, self.head.bias, torch.float32), self.decoder.config
        )

    @contextmanager
    def during(self, step: Step) -> Iterator[None]:
        """Hooks slow every call, so they exist only for the sites that this step taps."""
        sites = {site for entry in step.tapped for site in entry.tapper.sites}
        with ExitStack() as hooks:
            hooks.callback(setattr, self, "_step", None)
            self._step = step
            for index, layer in enumerate(self.decoder.layers if sites else ()):
                places = {"resid_post": ("", "out"), **LAYER_SITES.get(type(layer).__name__, {})}
                for site in sites & places.keys():
                    module, side = layer.get_submodule(places[site][0]), places[site][1]
                    if side == "out":
                        hook = module.register_forward_hook(partial(_tap_output, step, site, index))
                    else:
                        hook = module.register_forward_pre_hook(partial(_tap_input, step, site, index))
                    hooks.enter_context(hook)
            yield

    def _linear(self, module: nn.Linear, x: Tensor) -> Tensor:
        linear = reference.linear if self._step is None else self._step.ops.linear
        return linear(x.reshape(-1, x.shape[-1]), module.weight, module.bias).view(*x.shape[:-1], -1)

    def _rms_norm(self, module: Any, x: Tensor) -> Tensor:
        norm = reference.rms_norm if self._step is None else self._step.ops.rms_norm
        return norm(x.reshape(-1, x.shape[-1]), module.weight, module.variance_epsilon).view(x.shape)

    def _attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        """[1, heads, tokens, head_dim] in, and [1, tokens, heads, head_dim] out."""
        step, spec, rule = self._step, self.spec, self._outlines[index].rule
        assert step is not None
        if (q.shape[1::2], k.shape[1::2], v.shape) != (
            (spec.heads, spec.head_dim),
            (spec.kv_heads, spec.head_dim),
            k.shape,
        ):
            raise UnservedError(
                self._name, f"the heads of layer {index} are not of the size that its config gives"
            )
        for name, ours in ("s_aux", None), ("position_bias", None), ("softcap", rule.softcap):
            if (theirs := options.get(name)) is not ours and (torch.is_tensor(theirs) or theirs != ours):
                raise UnservedError(self._name, f"its attention uses {name}")
        if options.get("sliding_window", rule.window) != rule.window:
            raise UnservedError(
                self._name, f"the window of layer {index} is not the one that its config gives"
            )
        q, k, v = (
            step.tap(site, index, x[0].transpose(0, 1).contiguous()) for site, x in zip("qkv", (q, k, v))
        )
        out = attend(q, k, v, index, step, replace(rule, scale=options.get("scaling")))
        return step.tap("head_out", index, out)[None]


def capped(logits: Tensor, config: Any) -> Tensor:
    cap = getattr(config, "final_logit_softcapping", None)
    return logits if cap is None else (logits / cap).tanh() * cap


@contextmanager
def attending_by(whole: Any, name: str) -> Iterator[None]:
    before = whole.get_decoder().config._attn_implementation
    _use_attention(whole, name)
    try:
        yield
    finally:
        _use_attention(whole, before)


def _use_attention(whole: Any, name: str) -> None:
    """In the decoder alone. The class makes its masks by one of these configs, and attends by the other."""
    whole.config.get_text_config()._attn_implementation = name
    whole.get_decoder().config._attn_implementation = name


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    return module.attend_in_engine(query, key, value, options), None


def _tap_output(step: Step, site: str, layer: int, module: nn.Module, args: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return step.tap(site, layer, output[0][0])[None], *output[1:]
    return step.tap(site, layer, output[0])[None]


def _tap_input(step: Step, site: str, layer: int, module: nn.Module, args: tuple[Tensor, ...]) -> None:
    """An edit is made in place, because the layer holds the same tensor as its residual."""
    rows = args[0][0]
    if (edited := step.tap(site, layer, rows)) is not rows:
        rows.copy_(edited)
