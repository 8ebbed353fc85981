"""The default saliency map: what reached an answer from the pictures, directly or by way of earlier words.

A model often reads the object while it reads the question's noun, and the answer then reads the noun. The
answer's own attention misses that path.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.inspect.attention import combine as maps
from workbench.inspect.attention.decoder import possible_sinks, to_grids
from workbench.inspect.attention.rows import as_shares, generic_row, mean_row
from workbench.inspect.tensors.activations import read
from workbench.runtime.run import Run

_MOST_WORDS = 48  # the text tokens that are followed: those that the answer attends to most
_BYTES_AT_ONCE = 2**27  # of their attention rows
# These three were chosen on the first half of the photos in benchmarks/saliency.py.
_EARLY = 0.4  # the fraction of the layers that counts as early
_BLUR = 0.7  # a Gaussian's standard deviation, in cells
_FLOOR = 0.3  # of an even map. It is added to both factors, so that neither alone can rule a cell out


def path_grids(run: Run, queries: Sequence[int], layers: Sequence[int]) -> list[Tensor]:
    """A grid for each picture, which together sum to 1. docs/gradients.md has the formula."""
    keys = torch.from_numpy(np.concatenate([span.indices for span in run.prompt.spans]))
    asked, generic = as_shares(run, mean_row(run, queries)), generic_row(run)
    sinks = possible_sinks(run, asked) & possible_sinks(run, generic)
    counted = torch.from_numpy(np.isin(keys, list(sinks), invert=True))
    usual = [generic[layer].index_select(1, keys) * counted for layer in layers]

    def gains(rows: Tensor) -> Tensor:
        """[chosen layers, heads, keys] to [chosen layers, picture tokens]."""
        pairs = (maps.gain(row.index_select(1, keys) * counted, theirs) for row, theirs in zip(rows, usual))
        return torch.stack([gain.sum(-1) @ gain for gain in pairs])

    own = asked[list(layers)]
    direct, by_words = gains(own).sum(0), torch.zeros(len(layers), len(keys))
    for weight, rows in _words(run, queries, layers, own.mean((0, 1))):
        by_words += weight * gains(rows)
    cut = math.ceil(_EARLY * len(layers))
    early, late = maps.shares(by_words[:cut].sum(0)), maps.shares(by_words[cut:].sum(0))
    first, second = (to_grids(run, one) for one in (early, maps.shares(late + maps.shares(direct))))
    floor = _FLOOR / sum(grid.numel() for grid in first)
    grids = [(_blurred(a) + floor) * (_blurred(b) + floor) for a, b in zip(first, second)]
    total = sum(grid.sum() for grid in grids)
    return [grid / total for grid in grids]


def _words(
    run: Run, queries: Sequence[int], layers: Sequence[int], attention: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each text token between the pictures and the queries: the attention that it gets, and its rows."""
    words = np.setdiff1d(np.arange(run.prompt.spans[-1].stop, max(queries)), queries)
    words = np.sort(words[np.argsort(-attention.numpy()[words])[:_MOST_WORDS]])
    at_once = max(
        1, _BYTES_AT_ONCE // (4 * len(layers) * run.runtime.family.spec.most_heads * len(attention))
    )
    for start in range(0, len(words), at_once):
        some = words[start : start + at_once]
        yield from zip(attention[some], as_shares(run, read(run, "pattern", layers, some)).unbind(1))


def _blurred(grid: Tensor) -> Tensor:
    """Over the last two axes. The weights sum to 1 at the edges too."""

    def weights(count: int) -> Tensor:
        places = torch.arange(count, dtype=torch.float32)
        return (-((places[:, None] - places) ** 2) / (2 * _BLUR**2)).softmax(-1)

    return weights(grid.shape[-2]) @ grid @ weights(grid.shape[-1]).T
