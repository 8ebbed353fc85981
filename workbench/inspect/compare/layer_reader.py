"""Read a run's layers within a memory budget, and measure how far two of them are apart."""

import math
from collections.abc import Sequence

import numpy as np
import psutil
import torch
from torch import Tensor

from workbench.runtime.run import Run
from workbench.taps import LAYERLESS_SITES, Capture

_MOST_BYTES = 2 * 2**30
_NAMES = {
    "vision.block": "vision block {}",
    "vision.out": "vision output",
    "embed": "embeddings",
    "resid_post": "decoder layer {}",
    "logits": "logits",
}


def stage_name(site: str, layer: int = 0) -> str:
    return _NAMES[site].format(layer)


def memory_budget() -> int:
    """How many bytes of activations may be held at once."""
    return min(_MOST_BYTES, psutil.virtual_memory().available // 8)


def rounding_unit(run: Run) -> float:
    """The relative error of one operation: a unit in the last place, plus a float32 sum's random walk."""
    family = run.runtime.family
    patches = (family.tower_spec.patches_per_step(span.visual) for span in run.prompt.spans)
    terms = max(family.spec.mlp_width, family.tower_spec.mlp_width, len(run.prompt), *patches)
    return torch.finfo(run.runtime.precision.compute).eps + torch.finfo(torch.float32).eps * math.sqrt(terms)


def row_error(rows: Tensor, reference: Tensor) -> float:
    """The worst row's distance from its reference, over that reference's length. NaN counts as infinite.

    A mean over rows would let one wrong token among thousands pass.
    """
    distance, length = (rows - reference).norm(dim=-1), reference.norm(dim=-1)
    worst = float((distance / length.clamp(min=torch.finfo(torch.float32).tiny)).max())
    return math.inf if math.isnan(worst) else worst


def first_difference(a: Sequence[object], b: Sequence[object]) -> int | None:
    """The first index at which two sequences differ, or at which only one has ended."""
    ends = None if len(a) == len(b) else min(len(a), len(b))
    return next((index for index, (x, y) in enumerate(zip(a, b)) if x != y), ends)


class LayerReader:
    """Some rows of one site, to be read in ascending order of layer.

    Each replay fetches as many layers as fit the budget, and at least one.
    """

    def __init__(
        self,
        run: Run,
        site: str,
        rows: np.ndarray,
        budget: int,
        media: int = 0,
        answer: Sequence[int] | None = None,
    ) -> None:
        family, in_vision = run.runtime.family, site.startswith("vision.")
        spec = family.tower_spec if in_vision else family.spec
        depth = family.tower_spec.depth if in_vision else family.spec.layers
        self.site, self.depth = site, 1 if site in LAYERLESS_SITES else depth
        self._run, self._rows, self._media, self._answer = run, rows, media, answer
        self._at_once = max(1, budget // (4 * len(rows) * spec.width))
        # A picture is encoded whole as soon as its first token is read.
        self._until = (run.prompt.spans[media].start if in_vision else int(rows[-1])) + 1
        self._held: dict[int, Tensor] = {}

    def read(self, layer: int = 0) -> Tensor:
        """float32 [rows, width]. The reader lets go of what it returns."""
        if layer not in self._held:
            self._held = {}
            layers = frozenset(range(layer, min(layer + self._at_once, self.depth)))
            capture = Capture(site=self.site, layers=layers, tokens=self._rows, media=self._media)
            request = self._run.replay([capture], answer=self._answer, read_until=self._until)
            [done] = self._run.runtime.engine.run([request])
            self._held = done.recordings[capture].values
        return self._held.pop(layer)
