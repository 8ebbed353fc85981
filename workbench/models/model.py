"""A whole model: a family's vision tower, the shared decoder and the output head."""

from __future__ import annotations

from torch import Tensor, nn

from workbench.layers.linear import Linear
from workbench.models.decoder import Decoder
from workbench.models.spec import DecoderSpec
from workbench.models.tower import VisionTower
from workbench_kernels import Ops


class Model(nn.Module):
    def __init__(self, spec: DecoderSpec, visual: VisionTower) -> None:
        super().__init__()
        self.spec = spec
        self.visual = visual
        self.model = Decoder(spec)
        self.lm_head = None if spec.tied else Linear(spec.width, spec.vocab_size, bias=False)

    def logits(self, hidden: Tensor, ops: Ops) -> Tensor:
        """Normed [rows, width] to float32 [rows, vocabulary]."""
        head = self.model.embed_tokens if self.lm_head is None else self.lm_head
        return ops.linear(hidden, head.weight, None).float()
