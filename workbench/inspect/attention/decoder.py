"""Where the model looked when it wrote part of its answer, or read part of its prompt."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.checks import check_names
from workbench.errors import InputError
from workbench.grounding import Box, Point
from workbench.inspect.attention import combine as maps
from workbench.inspect.attention.calibration import DEFAULT_TOP, calibration_of
from workbench.inspect.attention.picture_map import PictureMap
from workbench.inspect.attention.rows import as_shares, generic_row, mean_row
from workbench.inspect.layout import to_grid, token_map
from workbench.inspect.selection import Selection, select
from workbench.inspect.selector import TextTokens, select_in_text
from workbench.inspect.sites import heads_by_layer, row_shape
from workbench.layers.state import recurrent_layers
from workbench.runtime.answer import TokenOffsets, regions_of
from workbench.runtime.run import Run

LayersAndHeads = tuple[list[int], list[int]]  # layers and heads


@dataclass(frozen=True, eq=False, repr=False)
class Attention(PictureMap):
    """The weights of one query, or the mean of several, and a map of each picture made from them."""

    text: str
    weights: Tensor  # float32 [layers, heads, keys]
    grids: list[Tensor]  # per picture [rows, cols]; per video [time steps, rows, cols]
    image_share: float
    method: str
    sinks: list[int]  # picture tokens that draw attention whatever is asked
    _run: Run
    _media: Sequence[int]  # of each grid
    _explains: Sequence[int]  # the answer tokens that `faithfulness` scores
    _caption: str


def attention(
    run: Run, which: TextTokens, layers: Selection, heads: Selection, method: str, of: str
) -> Attention:
    check_names("attention method", [method], maps.METHODS)
    check_names("value of `of`:", [of], ("answer", "prompt"))
    spec, spans = run.runtime.family.spec, run.prompt.spans
    chosen_layers = select("layers", layers, spec.layers)
    most_heads, _ = row_shape(run.runtime.family, "pattern", 0, chosen_layers)
    chosen = chosen_layers, select("heads", heads, most_heads)
    text, tokens = _find(run, which, of)
    queries = tokens if of == "prompt" else [len(run.prompt) - 1 + token for token in tokens]
    explains = tokens if of == "answer" else range(len(run.answer_ids))
    row = mean_row(run, queries)
    weights = row if layers is None and heads is None else row[_index_of(chosen)]
    title = f"Attention for {text if len(text) <= 60 else text[:57] + '...'!r}"
    if not spans:
        return Attention(text, weights, [], 0.0, method, [], run, (), explains, f"{title}: no picture")

    row = as_shares(run, row)
    # A token of the prompt may come before a picture, which it then cannot see.
    row = F.pad(row, (0, spans[-1].stop - row.shape[-1])) if row.shape[-1] < spans[-1].stop else row
    generic = cache(partial(generic_row, run))
    suspects = possible_sinks(run, row)
    sinks = sorted(suspects and suspects & possible_sinks(run, generic()))
    share = float(_mean(run, row, chosen).sum())
    grids, how = _make_grids(run, row, generic, chosen, method)
    notes = [f"{share:.0%} on pictures", how]
    if recurrent_layers(layer.state for layer in run.runtime.family.layer_outlines()) & set(chosen_layers):
        notes.append("delta nets count by the size of their signed weights")
    if sinks:
        notes.append(f"{len(sinks)} sink{'s' * (len(sinks) > 1)} crossed")
    if token_map(run.runtime, spans[0].visual) is not None:
        notes.append("carried to the patches through the resampler's own attention")
    caption = f"{title}: {'; '.join(notes)}"
    return Attention(text, weights, grids, share, method, sinks, run, range(len(spans)), explains, caption)


def _find(run: Run, which: TextTokens, of: str) -> tuple[str, Sequence[int]]:
    offsets = TokenOffsets(run.runtime.tokenizer, run.answer_ids if of == "answer" else run.prompt.token_ids)
    if isinstance(which, Box | Point) and (of == "prompt" or which not in regions_of(run)):
        raise InputError(
            f"That {type(which).__name__} is not written in this {of}, so it has no query: give one of this "
            "result's boxes or points. For a region of the picture, use r.patch_attention(box)."
        )
    if of == "prompt" and which is None and run.prompt.spans:
        which = slice(min(run.prompt.spans[-1].stop, len(run.prompt) - 1), None)
    tokens = select_in_text(offsets, which, of)
    return "".join(offsets.pieces[token] for token in tokens), tokens


def _index_of(chosen: LayersAndHeads) -> tuple[Tensor, Tensor]:
    """What indexes [layers, heads, ...] by a choice of both."""
    return torch.tensor(chosen[0])[:, None], torch.tensor(chosen[1])


def possible_sinks(run: Run, row: Tensor) -> set[int]:
    """The picture tokens that look like sinks in one row. The object that was asked about may be one."""
    means = row.mean(1)
    found = (span.indices[maps.find_sinks(means[:, span.indices])] for span in run.prompt.spans)
    return {token for tokens in found for token in tokens.tolist()}


def _on_pictures(run: Run, row: Tensor, chosen: LayersAndHeads) -> Iterator[Tensor]:
    """[chosen heads, picture tokens] for each chosen layer in turn."""
    keys = torch.from_numpy(np.concatenate([span.indices for span in run.prompt.spans]))
    return (row[layer][chosen[1]].index_select(1, keys) for layer in chosen[0])


def _mean(run: Run, row: Tensor, chosen: LayersAndHeads) -> Tensor:
    """[picture tokens]: over the chosen heads that each layer has, and not the zeros that pad it."""
    own = heads_by_layer(run.runtime.family, *chosen)
    kept = (layer for layer in chosen[0] if layer in own)
    return maps.mean(one for layer in kept for one in _on_pictures(run, row, ([layer], own[layer])))


def _make_grids(
    run: Run, row: Tensor, generic: Callable[[], Tensor], chosen: LayersAndHeads, method: str
) -> tuple[list[Tensor], str]:
    """Each picture's map, and how it was made."""
    asked = _on_pictures(run, row, chosen)
    if method == "raw":
        return to_grids(run, _mean(run, row, chosen)), "raw mean"
    calibration = calibration_of(run.runtime)
    if method == "heads" and calibration is not None:
        scores, count, source = calibration.shares[_index_of(chosen)], len(calibration.heads), "calibrated"
    else:
        usual = _on_pictures(run, generic(), chosen)
        if method == "relative":
            pairs = zip(*(to_grids(run, _mean(run, one, chosen)) for one in (row, generic())))
            ratios = [ours / theirs.clamp_min(maps.TINY) for ours, theirs in pairs]
            return ratios, "relative to a generic prompt"
        values, scores = maps.contrast(asked, usual)
        if method == "contrast":
            return to_grids(run, values), "contrast with a generic prompt"
        count, source = DEFAULT_TOP, "uncalibrated"
    ranked = [(chosen[0][layer], chosen[1][head]) for layer, head in maps.best_heads(scores, scores.numel())]
    own = heads_by_layer(run.runtime.family, *chosen)
    best = [(layer, head) for layer, head in ranked if head in own.get(layer, ())][:count]
    values = maps.mean(one for layer, head in best for one in _on_pictures(run, row, ([layer], [head])))
    return to_grids(run, values), f"{source} heads {', '.join(f'{layer}.{head}' for layer, head in best)}"


def to_grids(run: Run, values: Tensor) -> list[Tensor]:
    visuals = [span.visual for span in run.prompt.spans]
    parts = values.split([visual.num_tokens for visual in visuals])
    return [
        torch.from_numpy(to_grid(visual, part.numpy(), token_map(run.runtime, visual)))
        for visual, part in zip(visuals, parts)
    ]
