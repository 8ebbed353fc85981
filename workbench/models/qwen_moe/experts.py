"""A feed-forward block that sends each token to a few of many small MLPs."""

import torch
from torch import Tensor, nn

from workbench.layers.linear import GroupedLinear, Linear
from workbench.layers.step import Step
from workbench.models.decoder import Block, GatedMLP
from workbench.models.shards import Shard
from workbench.models.spec import DecoderSpec


class MixtureOfExperts(Block):
    """Every rank routes alike, and holds some neurons of each expert. So the ranks' loads are always even."""

    name = "mlp"
    extra_ops = ("route", "sum_experts")

    def __init__(self, spec: DecoderSpec, shard: Shard) -> None:
        super().__init__()
        assert spec.experts is not None
        count, neurons, shared = spec.experts.count, shard.expert_neurons, spec.experts.shared
        self.sites = {"router": (count,)}
        self.per_token = spec.experts.per_token
        self.gate = Linear(spec.width, count, bias=False)
        gate_up = GroupedLinear(count, spec.width, {"gate_proj": neurons, "up_proj": neurons})
        down = GroupedLinear(count, neurons, {"": spec.width})
        self.experts = nn.ModuleDict({"gate_up_proj": gate_up, "down_proj": down})
        self.shared_expert = GatedMLP(spec, shard) if shared else None
        self.shared_expert_gate = Linear(spec.width, 1, bias=False) if shared else None

    def forward(self, x: Tensor, layer: int, step: Step) -> Tensor:
        ops = step.ops
        logits = self.gate(x, ops, torch.float32)  # in half precision, many experts would tie
        if step.watches("router", layer):
            logits = _tap_router(logits, layer, step)
        weights, chosen = ops.route(logits, self.per_token)
        hidden = ops.silu_and_mul(self.experts["gate_up_proj"](x, ops, chosen))
        results = self.experts["down_proj"](hidden, ops, chosen)
        shared = gate = None
        if self.shared_expert is not None and self.shared_expert_gate is not None:
            hidden = ops.silu_and_mul(self.shared_expert.gate_up_proj(x, ops))
            shared, gate = self.shared_expert.down_proj(hidden, ops), self.shared_expert_gate(x, ops)
        return step.sum_over_ranks(ops.sum_experts(results, weights, shared, gate))


def _tap_router(logits: Tensor, layer: int, step: Step) -> Tensor:
    """Taps see probabilities. Rows that they leave alone keep their logits, and so their exact results."""
    probabilities = logits.softmax(-1)
    tapped = step.tap("router", layer, probabilities)
    if tapped is probabilities:
        return logits
    # A gradient has to flow through the tap, although no value changes there.
    through_tap = (tapped != probabilities).any(-1, keepdim=True) | tapped.requires_grad
    return torch.where(through_tap, tapped.clamp_min(torch.finfo(tapped.dtype).tiny).log(), logits)
