"""Maps of what an answer depended on in its pictures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.checks import check_names
from workbench.errors import InputError
from workbench.inspect.attention.decoder import to_grids
from workbench.inspect.attention.picture_map import PictureMap
from workbench.inspect.gradients.backward import differentiate
from workbench.inspect.gradients.objective import Objective
from workbench.inspect.gradients.paths import path_grids
from workbench.inspect.gradients.probes import Probe
from workbench.inspect.selection import Selection, select
from workbench.inspect.selector import TextTokens
from workbench.layers.state import recurrent_layers
from workbench.runtime.run import Run

# Each method, with the words that a caption has for it.
METHODS = {
    "paths": "attention, directly and through earlier words",
    "gradient_activation": "gradient times activation",
    "gradient_attention": "gradient times attention",
}


@dataclass(frozen=True, eq=False, repr=False)
class Saliency(PictureMap):
    """A map of each picture, with no negative cell."""

    text: str
    grids: list[Tensor]  # per picture [rows, cols]; per video [time steps, rows, cols]
    method: str
    sinks: list[int]  # none is marked
    _run: Run
    _media: Sequence[int]
    _explains: Sequence[int]
    _caption: str


def saliency(
    run: Run, token: TextTokens, layers: Selection, method: str | None, against: str | None
) -> Saliency:
    if method is None:
        method = "paths" if against is None else "gradient_activation"
    check_names("saliency method", [method], METHODS)
    if not run.prompt.spans:
        raise InputError("The prompt has no picture, so there is no map: use r.gradients('embed').")
    objective = Objective.parse(run, token, None, against)
    explains = objective.terms[0].chosen
    queries = [len(run.prompt) - 1 + index for index in explains]
    chosen = sorted(set(select("layers", layers, run.runtime.family.spec.layers)))
    if method == "paths":
        if against is not None:
            raise InputError("against= has no effect with method='paths', which has no score: leave one out.")
        grids = path_grids(run, queries, chosen)
    elif method == "gradient_activation":
        grids = to_grids(run, _gradient_activation(run, objective, chosen))
    else:
        recurrent = recurrent_layers(layer.state for layer in run.runtime.family.layer_outlines())
        if layers is not None and (given := sorted(recurrent.intersection(chosen))):
            raise InputError(
                f"Layers {given} are delta nets, which have no softmax for {method!r}: leave them out."
            )
        chosen = [layer for layer in chosen if layer not in recurrent]
        grids = to_grids(run, _gradient_attention(run, objective, chosen, max(queries)))
    text, rival = objective.text, "" if against is None else f" against {against!r}"
    caption = f"Saliency for {text if len(text) <= 60 else text[:57] + '...'!r}{rival}: {METHODS[method]}"
    return Saliency(text, grids, method, [], run, range(len(grids)), explains, caption)


def _gradient_activation(run: Run, objective: Objective, layers: Sequence[int]) -> Tensor:
    """[picture tokens]: to first order, the score that is lost if a token's input to a layer is the mean's.

    The loss, where there is one, is summed over the layers. A token of zeros would be no neutral baseline.
    """
    rows = _picture_tokens(run)
    # A layer's input is the output of the layer before it.
    probes = [Probe("resid_post", [n - 1], rows) if n else Probe("embed", [0], rows) for n in layers]
    total = torch.zeros(len(rows))
    for found in differentiate(run, probes, objective)[1]:
        assert found.activations is not None
        [x], [gradient] = found.activations, found.gradients
        total += ((x - x.mean(0)) * gradient).sum(-1).relu()
    return total


def _gradient_attention(run: Run, objective: Objective, layers: Sequence[int], last: int) -> Tensor:
    """[picture tokens]: the gradient for raising a token's attention logits, in all the text that follows."""
    rows = np.arange(min(run.prompt.spans[-1].stop, last), last + 1)
    _, [found] = differentiate(run, [Probe("pattern", layers, rows)], objective)
    assert found.activations is not None
    total = torch.zeros(found.gradients.shape[-1])
    for probabilities, gradient in zip(found.activations, found.gradients):
        # The softmax's derivative. Without the second term, sinks would fill the map.
        total += (probabilities * (gradient - (probabilities * gradient).sum(-1, keepdim=True))).sum((0, 1))
    return total[_picture_tokens(run)].relu()


def _picture_tokens(run: Run) -> np.ndarray:
    return np.concatenate([span.indices for span in run.prompt.spans])
