"""A whole model: a family's vision tower, the shared decoder and the output head."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

from workbench.layers.linear import Linear
from workbench.layers.quantized.linear_integer import TiedHead
from workbench.layers.rotary import Angles, Rotary
from workbench.layers.state import LayerState
from workbench.layers.step import Step
from workbench.models.decoder import Decoder, LayerKind
from workbench.models.shards import Shard
from workbench.models.spec import DecoderSpec
from workbench.models.tower import VisionTower
from workbench_kernels import Ops


class Model(nn.Module):
    """The `EngineModel` of our own families."""

    def __init__(
        self, spec: DecoderSpec, visual: VisionTower, kinds: Sequence[LayerKind], shard: Shard
    ) -> None:
        super().__init__()
        self.spec = spec
        self.shard = shard
        self.visual = visual
        self.model = Decoder(kinds, spec, shard)
        self.lm_head = None if spec.tied else Linear(spec.width, spec.vocab_size, bias=False)
        self.tied_head: TiedHead | None = None

    def held(self) -> dict[str, nn.Module]:
        """The modules that this rank needs, by path. The rest stay on the meta device."""
        if self.shard.rank == 0:
            return {"": self}
        return {"model.layers": self.model.layers, "model.norm": self.model.norm}

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for module in self.held().values() for parameter in module.parameters())

    @property
    def states(self) -> Sequence[LayerState]:
        return self.model.states

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.model.embed_tokens(token_ids)

    def angles(self, positions: Tensor, ntk_levels: Tensor) -> Angles:
        return self._rotary(positions, ntk_levels)

    def run_layers(self, embeddings: Tensor, step: Step) -> Tensor:
        return self.model(embeddings, step)

    def final_norm(self, residual: Tensor, ops: Ops) -> Tensor:
        return self.model.norm(residual, ops)

    def logits(self, hidden: Tensor, ops: Ops) -> Tensor:
        # The sums are never rounded to half precision: bfloat16's steps between 16 and 32 are 0.125.
        if self.tied_head is not None:
            return self.tied_head(hidden, ops, self.model.embed_tokens.weight)
        if self.lm_head is None:
            return ops.linear(hidden, self.model.embed_tokens.weight, None, torch.float32)
        return self.lm_head(hidden, ops, torch.float32)

    @cached_property
    def _rotary(self) -> Rotary:
        """Made at the first step, once the weights are on their device."""
        spec = self.spec
        return Rotary(spec.rope, spec.rotary_dim, spec.context, self.model.norm.weight.device)
