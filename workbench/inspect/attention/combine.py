"""From the heads' attention to one map, and how well a map finds a box. Nothing here runs a model.

`asked` and `generic` are float32 [layers, heads, picture tokens]: the pictures' part of the row in question,
and of the generic prompt's. They may come a layer at a time, so that neither is ever copied whole.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.inspect.layout import cell_boxes

METHODS = ("contrast", "raw", "relative", "heads")
TINY = 1e-20
# A sink takes this many times an even share of a picture's attention, and at least this part of it.
_SINK_TIMES, _SINK_SHARE = 5, 0.005


def contrast(asked: Iterable[Tensor], generic: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """A map [picture tokens] that sums to 1, and each head's weight in it, [layers, heads].

    For each head, gain = asked * max(0, log(p / q)), where p and q are `asked` and `generic` scaled to sum
    to 1. A sink is as large in both, so it drops out. Each head's gain is then weighted by its own sum,
    which favours the few heads that both look at the picture and follow the question.
    """
    total, weights = torch.zeros(()), []
    for ours, theirs in zip(asked, generic):
        gains = gain(ours, theirs)
        weight = gains.sum(-1)
        total = total + weight @ gains
        weights.append(weight.tolist())  # small tensors kept between large ones would fragment the heap
    return shares(total), torch.tensor(weights)


def gain(ours: Tensor, theirs: Tensor) -> Tensor:
    """[heads, picture tokens]: one layer's part of `contrast`, before the heads are weighted."""
    return ours * (shares(ours) / shares(theirs).clamp_min(TINY)).clamp_min(1).log()


def mean(asked: Iterable[Tensor]) -> Tensor:
    """[picture tokens]: the mean over layers and heads."""
    total, count = torch.zeros(()), 0
    for layer in asked:
        total, count = total + layer.sum(0), count + len(layer)
    return total / count


def shares(values: Tensor) -> Tensor:
    return values / values.sum(-1, keepdim=True).clamp_min(TINY)


def best_heads(scores: Tensor, count: int) -> list[tuple[int, int]]:
    """The places of the highest of [layers, heads], best first."""
    best = scores.flatten().argsort(descending=True, stable=True)[:count]
    return [divmod(index, scores.shape[1]) for index in best.tolist()]


def find_sinks(asked: Tensor, tokens: int | None = None) -> np.ndarray:
    """bool [tokens], from the mean of each layer's heads over one picture, [layers, tokens].

    The first half of the layers follows the question least, so a sink stands out there.
    Where some columns of `asked` are sums of several tokens, `tokens` is how many the picture has.
    """
    early = shares(asked[: max(1, len(asked) // 2)].mean(0))
    return (early > max(_SINK_TIMES / (tokens or len(early)), _SINK_SHARE)).numpy()


class OnBox(NamedTuple):
    hit: np.ndarray  # whether the centre of the highest cell is in the box
    share: np.ndarray  # of the map, counting each cell by how much of it is in the box
    chance_hit: float  # the same two for a random peak and an even map
    chance_share: float


def on_box(grids: np.ndarray, extent: Sequence[float], box: Sequence[float]) -> OnBox:
    """Judge maps [..., rows, cols] that cover `extent` against a box in the same pixels."""
    cells = cell_boxes(grids.shape[-2:], (0, 0, *extent))
    low, high, corners = cells[:, :2], cells[:, 2:], np.array(box)
    centred = ((corners[:2] <= (low + high) / 2) & ((low + high) / 2 <= corners[2:])).all(1)
    inside = ((np.minimum(high, corners[2:]) - np.maximum(low, corners[:2])).clip(0) / (high - low)).prod(1)
    flat = grids.reshape(*grids.shape[:-2], -1)
    share = flat @ inside / np.maximum(flat.sum(-1), TINY)
    return OnBox(centred[flat.argmax(-1)], share, float(centred.mean()), float(inside.mean()))
