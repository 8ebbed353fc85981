"""Intermediate tensors of a finished run."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.checks import check_bool, check_names
from workbench.errors import InputError
from workbench.grounding import Box
from workbench.inspect.layout import layout_of, token_map, token_order
from workbench.inspect.selection import Selection, is_several, plain, select, select_media
from workbench.inspect.sites import check_fits, in_tower, layers_at, row_shape, rows_in_tower
from workbench.prompt import Visual
from workbench.runtime.answer import TokenOffsets
from workbench.runtime.run import Run
from workbench.taps import LAYERLESS_SITES, SITES, Capture

Tokens = Selection | str | Box


def activations(
    run: Run, site: str, layer: Selection = None, tokens: Tokens = None, media: int = 0, spatial: bool = False
) -> Tensor:
    """float32 [tokens, ...] on the host, after an axis of layers unless `layer` is one number.

    With `spatial`, the token axis is replaced by the axes of one picture's grid.
    """
    check_names("site", [site], SITES)
    layers = layers_at(run.runtime.family, site, layer)
    media = select_media(run.prompt, media) if media else 0
    if check_bool("spatial", spatial):
        if plain(tokens) not in (None, "picture"):
            raise InputError(f"spatial=True takes a whole picture, not tokens={tokens!r}: leave one out.")
        rows = _spatial_rows(run, site, select_media(run.prompt, media))
    else:
        rows = np.array(_tower_rows(run, site, tokens, media) if in_tower(site) else find(run, tokens, media))
    values = read(run, site, layers, rows.ravel(), media).unflatten(1, rows.shape)
    return values if is_several(layer) and site not in LAYERLESS_SITES else values[0]


def find(run: Run, tokens: Tokens, media: int = 0) -> list[int]:
    """Indices into prompt + answer, from indices, a named part, a Box or a word."""
    prompt, length = len(run.prompt), len(run.prompt) + len(run.answer_ids)
    if isinstance(tokens, Box):
        return select("tokens", layout_of(run).tokens(tokens, media), length)
    if isinstance(tokens, tuple) and len(tokens) == 4:
        raise InputError(
            f"tokens={tokens} could be a box or four tokens: give r.layout.tokens(box), or a list of indices."
        )
    if not isinstance(tokens, str):
        return select("tokens", tokens, length)
    if tokens == "picture":
        return run.prompt.spans[select_media(run.prompt, media)].indices.tolist()
    parts = {"all": slice(None), "prompt": slice(prompt), "answer": slice(prompt, None), "last": prompt - 1}
    if tokens in parts:
        return select("tokens", parts[tokens], length)  # type: ignore[arg-type]
    try:
        return [
            prompt + index for index in TokenOffsets(run.runtime.tokenizer, run.answer_ids).select(tokens)
        ]
    except InputError:
        pass
    try:
        return list(TokenOffsets(run.runtime.tokenizer, run.prompt.token_ids).select(tokens, "prompt"))
    except InputError:
        raise InputError(
            f"tokens={tokens!r} is in neither the answer nor the prompt: give one of their words, indices, "
            f"a Box, or one of picture, {', '.join(parts)}."
        ) from None


def read(run: Run, site: str, layers: Sequence[int], rows: np.ndarray, media: int = 0) -> Tensor:
    """[layers, rows, ...] in the order given, from one replay."""
    family = run.runtime.family
    if in_tower(site):
        media = select_media(run.prompt, media)
        span = run.prompt.spans[media]
        keys, until = rows_in_tower(family, site, span.visual), span.start + 1
    else:
        keys, until = len(run.prompt) + len(run.answer_ids), int(rows.max()) + 1
    shape = (len(layers), len(rows), *row_shape(family, site, keys))
    check_fits(f"{site!r} as {list(shape)}", 4 * math.prod(shape), "choose fewer layers or tokens")
    capture = Capture(site=site, layers=frozenset(layers), tokens=np.unique(rows), media=media)
    [replayed] = run.runtime.engine.run([run.replay([capture], read_until=until)])
    recording = replayed.recordings[capture]
    order = torch.from_numpy(np.searchsorted(recording.tokens, rows))
    whole = torch.zeros(shape)
    for layer in set(layers):
        values = recording.values.pop(layer)
        for place in np.flatnonzero(np.array(layers) == layer):
            whole[place, ..., : values.shape[-1]] = values[order]
    return whole


def patch_order(run: Run, visual: Visual) -> np.ndarray:
    """[frames or tiles, rows, cols]: the tower's row for each patch."""
    tower = run.runtime.family.tower_spec
    rows, cols = (side // tower.patch for side in visual.pixels.shape[1:3])
    cells = run.runtime.engine.call(lambda runner: runner.model.visual.patch_cells(rows, cols))
    order = np.empty((rows, cols), np.int64)
    order[cells[:, 0], cells[:, 1]] = np.arange(rows * cols)
    return order + rows * cols * np.arange(-(-len(visual.pixels) // tower.frames))[:, None, None]


def stitch(visual: Visual, steps: np.ndarray) -> np.ndarray:
    """[frames or tiles, rows, cols] as one picture, without the overview of tiles. A video stays as it is."""
    if visual.kind == "video":
        return steps
    (down, across), (_, rows, cols) = visual.tiling, steps.shape
    tiles = steps[: down * across].reshape(down, across, rows, cols)
    return tiles.swapaxes(1, 2).reshape(down * rows, across * cols)


def _spatial_rows(run: Run, site: str, media: int) -> np.ndarray:
    span = run.prompt.spans[media]
    if SITES[site][0] == "patch":
        return stitch(span.visual, patch_order(run, span.visual))
    if token_map(run.runtime, span.visual) is not None:
        raise InputError(
            f"This model's picture tokens are not patches, so {site!r} has no spatial order: "
            "use tokens='picture', or the site 'vision.block'."
        )
    order = token_order(span.visual)
    return order if in_tower(site) else span.indices[order]


def _tower_rows(run: Run, site: str, tokens: Tokens, media: int) -> list[int]:
    visual = run.prompt.spans[select_media(run.prompt, media)].visual
    count = rows_in_tower(run.runtime.family, site, visual)
    if isinstance(tokens, str | Box):
        if tokens not in ("picture", "all"):
            raise InputError(
                f"tokens={tokens!r}, but {site!r} counts one picture's own rows: give indices below {count}, "
                "or slice the result of spatial=True."
            )
        tokens = None
    return select("tokens", tokens, count)
