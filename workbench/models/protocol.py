"""All that the engine asks of a model."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from workbench.layers.rotary import Angles
from workbench.layers.state import LayerState
from workbench.layers.step import Step
from workbench.models.spec import DecoderSpec
from workbench.models.tower import VisionTower
from workbench_kernels import Ops


class EngineModel(Protocol):
    """Tokens are flat: a step's sequences follow one another along the first axis."""

    spec: DecoderSpec
    visual: VisionTower

    @property
    def states(self) -> Sequence[LayerState]:
        """What each layer keeps between steps. The engine allocates it, and passes it as `Step.cache`."""

    def embed(self, token_ids: Tensor) -> Tensor:
        """int64 [tokens] to [tokens, width]."""

    def angles(self, positions: Tensor, ntk_levels: Tensor) -> Angles:
        """From int64 [3, tokens] and [tokens], what the layers get as `Step.angles`."""

    def run_layers(self, embeddings: Tensor, step: Step) -> Tensor:
        """[tokens, width] in, and the same out, after the final norm."""

    def final_norm(self, residual: Tensor, ops: Ops) -> Tensor:
        """The last part of `run_layers` by itself, for the logit lens."""

    def logits(self, hidden: Tensor, ops: Ops) -> Tensor:
        """Normed [rows, width] to float32 [rows, vocabulary]."""
