"""A whole model: a family's vision tower, the shared decoder and the output head."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from workbench.layers.linear import Linear
from workbench.models.decoder import Decoder
from workbench.models.shards import Shard, plan_shards
from workbench.models.spec import DecoderSpec
from workbench.models.tower import VisionTower
from workbench_kernels import Ops


class Model(nn.Module):
    def __init__(self, spec: DecoderSpec, visual: VisionTower, shard: Shard | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.shard = shard or plan_shards(spec, 1)[0]
        self.visual = visual
        self.model = Decoder(spec, self.shard)
        self.lm_head = None if spec.tied else Linear(spec.width, spec.vocab_size, bias=False)

    def held(self) -> dict[str, nn.Module]:
        """The modules that this rank needs, by path. The rest stay on the meta device."""
        if self.shard.rank == 0:
            return {"": self}
        return {"model.layers": self.model.layers, "model.norm": self.model.norm}

    @property
    def nbytes(self) -> int:
        return sum(parameter.nbytes for module in self.held().values() for parameter in module.parameters())

    def logits(self, hidden: Tensor, ops: Ops) -> Tensor:
        """Normed [rows, width] to float32 [rows, vocabulary].

        The sums are never rounded to half precision: bfloat16's steps between 16 and 32 are 0.125.
        """
        if self.lm_head is None:
            return ops.linear(hidden, self.model.embed_tokens.weight, None, torch.float32)
        return self.lm_head(hidden, ops, torch.float32)
