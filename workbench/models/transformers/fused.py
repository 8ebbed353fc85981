"""Faster forward passes for the attention and MLP classes that are known to be Llama's.

Each replaces several small products and elementwise passes by one kernel call. Outside a step the class's
own forward pass runs, so the check at load compares the two.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from workbench.layers.attention import attend
from workbench.layers.attention_rule import AttentionRule
from workbench.layers.step import Step

_LAYERS = ("LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer")
CurrentStep = Callable[[], Step | None]


def fuse(layer: Any, index: int, rule: AttentionRule, current: CurrentStep) -> None:
    if type(layer).__name__ not in _LAYERS:
        return
    attention, mlp = layer.self_attn, layer.mlp
    is_plain = rule.window is None and rule.softcap is None
    if is_plain and (joined := _join(attention.q_proj, attention.k_proj, attention.v_proj)):
        attention.forward = _attention(attention, *joined, index, current)
    if attention.config.hidden_act == "silu" and (joined := _join(mlp.gate_proj, mlp.up_proj)):
        mlp.forward = _mlp(mlp, *joined, current)


def _join(*parts: nn.Linear) -> tuple[Tensor, Tensor | None] | None:
    """One weight and bias for all parts, whose own weights become views of it. None if they are unalike."""
    if any(hasattr(part, "low_rank") for part in parts) or len({part.weight.dtype for part in parts}) > 1:
        return None
    weight = torch.cat([part.weight for part in parts])
    for part, rows in zip(parts, weight.split([part.out_features for part in parts])):
        part.weight = nn.Parameter(rows, requires_grad=False)
    return weight, None if parts[0].bias is None else torch.cat([part.bias for part in parts])


def _attention(
    module: Any, weight: Tensor, bias: Tensor | None, index: int, current: CurrentStep
) -> Callable[..., Any]:
    own, project, size = module.forward, module.o_proj, module.head_dim
    counts = [part.out_features // size for part in (module.q_proj, module.k_proj, module.v_proj)]
    rule = AttentionRule(scale=module.scaling)

    def forward(hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], **options: Any) -> Any:
        if (step := current()) is None:
            return own(hidden_states=hidden_states, position_embeddings=position_embeddings, **options)
        x = hidden_states[0]
        q, k, v = step.ops.linear(x, weight, bias).view(len(x), -1, size).split_with_sizes(counts, 1)
        # The class repeats each angle in both halves of a head.
        cos, sin = (table[0, :, : size // 2].float().contiguous() for table in position_embeddings)
        q, k = step.ops.rotary(q, k, cos, sin)
        q, k, v = step.tap("q", index, q), step.tap("k", index, k), step.tap("v", index, v)
        out = step.tap("head_out", index, attend(q, k, v, index, step, rule))
        return project(out.reshape(1, len(x), -1)), None

    return forward


def _mlp(module: Any, weight: Tensor, bias: Tensor | None, current: CurrentStep) -> Callable[..., Any]:
    own, project = module.forward, module.down_proj

    def forward(x: Tensor) -> Tensor:
        if (step := current()) is None:
            return own(x)
        return project(step.ops.silu_and_mul(step.ops.linear(x[0], weight, bias))[None])

    return forward
