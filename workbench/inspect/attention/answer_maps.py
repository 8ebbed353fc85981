"""Maps for many answer tokens at once, by layer and head, for front ends that let a user browse them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from workbench.inspect.attention import combine as maps
from workbench.inspect.attention.rows import generic_row
from workbench.inspect.layout import to_grid, token_map
from workbench.inspect.selection import Selection, select, select_media
from workbench.inspect.sites import check_fits, stack_layers
from workbench.prompt import View
from workbench.runtime.run import Run
from workbench.taps import Capture


@dataclass(frozen=True, eq=False, repr=False)
class AnswerMaps:
    """A grid is [rows, cols], or [time steps, rows, cols], over the visual's `extent`."""

    tokens: list[int]  # ascending indices into the answer
    heads: Tensor  # float32 [tokens, layers, heads, *grid]: raw attention, or a delta net's magnitudes
    contrast: Tensor  # [tokens, *grid]: the default method, over this picture alone
    image_share: Tensor  # [tokens, layers, heads]: the attention that went to this picture
    sinks: list[list[int]]  # for each of `tokens`, this picture's part of its `Attention.sinks`


def answer_maps(
    run: Run, tokens: Selection = None, media: int = 0, max_bytes: int = 64 * 2**20
) -> AnswerMaps:
    """From one replay of the answer. Cells are merged, as the rows are made, until `heads` fits `max_bytes`.

    The coarsest grid is one cell for each time step or tile, and a resampler's tokens are never merged.
    """
    spec, span = run.runtime.family.spec, run.prompt.spans[select_media(run.prompt, media)]
    chosen = sorted(set(select("tokens", tokens, len(run.answer_ids))))
    cell_bytes = 4 * len(chosen) * spec.layers * spec.most_heads
    carried, views = token_map(run.runtime, span.visual), span.visual.views
    by_token = carried is not None or span.visual.cells is not None
    if not by_token:
        views = _coarsened(views, max_bytes // cell_bytes)
    coarse = span.visual if views == span.visual.views else replace(span.visual, views=views)
    cells = coarse.num_tokens if carried is None else carried[0].size
    check_fits(f"Maps for {len(chosen)} tokens", cell_bytes * cells, "choose fewer tokens")

    merged = np.arange(span.visual.num_tokens) if by_token else _merging(span.visual.views, views)
    usual = [row[:, span.indices] for row in generic_row(run)]
    # Only a sink of the generic prompt can be a sink. Each has a bin of its own, until it has been judged.
    suspects = np.flatnonzero(maps.find_sinks(torch.stack([row.mean(0) for row in usual])))
    bins, count = np.full(span.stop, -1), int(merged.max()) + 1
    bins[span.indices] = merged
    bins[span.indices[suspects]] = count + np.arange(len(suspects))
    queries = np.array(chosen) + len(run.prompt) - 1
    capture = Capture(site="pattern", tokens=queries, bins=bins)
    [replayed] = run.runtime.engine.run([run.replay([capture], read_until=int(queries[-1]) + 1)])
    by_layer = replayed.recordings[capture].values
    asked = stack_layers([by_layer.pop(layer) for layer in range(spec.layers)], 1)
    found = (maps.find_sinks(row.mean(1), span.visual.num_tokens)[count:] for row in asked)
    sinks = [span.indices[suspects[own]].tolist() for own in found]
    asked, apart = asked[..., :count], asked[..., count:].clone()
    asked.index_add_(-1, torch.from_numpy(merged[suspects]), apart)
    generic = torch.zeros(asked.shape[1:])
    for sums, row in zip(generic, usual):
        sums.index_add_(-1, torch.from_numpy(merged), row)
    contrast = torch.stack([maps.contrast(row, generic)[0] for row in asked])
    image_share = asked.sum(-1)
    # Merged cells hold unequal numbers of tokens, which would show as stripes.
    sizes = torch.from_numpy(np.bincount(merged)).float()
    heads, contrast = (
        torch.from_numpy(to_grid(coarse, values.mul_(sizes.mean() / sizes).numpy(), carried))
        for values in (asked, contrast)
    )
    return AnswerMaps(chosen, heads, contrast, image_share, sinks)


def _coarsened(views: tuple[View, ...], most: int) -> tuple[View, ...]:
    coarse, factor = views, 1.0
    while sum(view.num_tokens for view in coarse) > most and coarse[0].rows * coarse[0].cols > 1:
        factor *= 1.1
        coarse = tuple(
            replace(v, rows=math.ceil(v.rows / factor), cols=math.ceil(v.cols / factor)) for v in views
        )
    return coarse


def _merging(fine: Sequence[View], coarse: Sequence[View]) -> np.ndarray:
    """For each token, the coarse cell that holds its centre."""
    cells, first = [], 0
    for old, new in zip(fine, coarse):
        step, row, col = np.indices((old.frames, old.rows, old.cols)).reshape(3, -1)
        row, col = (2 * row + 1) * new.rows // (2 * old.rows), (2 * col + 1) * new.cols // (2 * old.cols)
        cells.append(first + (step * new.rows + row) * new.cols + col)
        first += new.num_tokens
    return np.concatenate(cells)
