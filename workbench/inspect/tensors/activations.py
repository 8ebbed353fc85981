"""Intermediate tensors of a finished run."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.checks import check_bool, check_names
from workbench.errors import InputError
from workbench.inspect.layout import token_map, token_order
from workbench.inspect.selection import Selection, is_several, plain, select_media
from workbench.inspect.selector import TokenContext, Tokens, TokenSelector
from workbench.inspect.sites import check_fits, corner, in_tower, layers_at, row_shape, rows_in_tower
from workbench.prompt import Visual
from workbench.runtime.run import Run
from workbench.taps import LAYERLESS_SITES, SITES, Capture


def activations(
    run: Run, site: str, layer: Selection, tokens: Tokens, of: str | None, media: int, spatial: bool
) -> Tensor:
    """float32 [tokens, ...] on the host, after an axis of layers unless `layer` is one number.

    With `spatial`, the token axis is replaced by the axes of one picture's grid.
    """
    check_names("site", [site], SITES)
    layers = layers_at(run.runtime.family, site, layer)
    media = select_media(run.prompt, media) if media else 0
    rows = choose_rows(run, site, tokens, of, media, spatial)
    values = read(run, site, layers, rows.ravel(), media).unflatten(1, rows.shape)
    return values if is_several(layer) and site not in LAYERLESS_SITES else values[0]


def choose_rows(run: Run, site: str, tokens: Tokens, of: str | None, media: int, spatial: bool) -> np.ndarray:
    """The rows that `tokens` names, or with `spatial` one picture's, in the shape of its grid."""
    if not check_bool("spatial", spatial):
        return find_rows(run, site, tokens, of, media)
    if plain(tokens) not in (None, "picture") or of not in (None, "prompt"):
        given = f"of={of!r}" if tokens is None else f"tokens={tokens!r}"
        raise InputError(f"spatial=True takes a whole picture, not {given}: leave one out.")
    return _spatial_rows(run, site, select_media(run.prompt, media))


def find_rows(run: Run, site: str, tokens: Tokens, of: str | None, media: int) -> np.ndarray:
    if isinstance(tokens, tuple) and len(tokens) == 4 and not in_tower(site):
        raise InputError(
            f"tokens={tokens} could be a box or four tokens: give r.layout.tokens(box), or a list of indices."
        )
    return TokenSelector.parse(tokens, of, media).rows(TokenContext.after(run), site)


def read(run: Run, site: str, layers: Sequence[int], rows: np.ndarray, media: int = 0) -> Tensor:
    """[layers, rows, ...] in the order given, from one replay."""
    family = run.runtime.family
    if in_tower(site):
        media = select_media(run.prompt, media)
        span = run.prompt.spans[media]
        keys, until = rows_in_tower(family, site, span.visual), span.start + 1
    else:
        keys, until = len(run.prompt) + len(run.answer_ids), int(rows.max()) + 1
    shape = (len(layers), len(rows), *row_shape(family, site, keys, layers))
    check_fits(f"{site!r} as {list(shape)}", 4 * math.prod(shape), "choose fewer layers or tokens")
    capture = Capture(site=site, layers=frozenset(layers), tokens=np.unique(rows), media=media)
    [replayed] = run.runtime.engine.run([run.replay([capture], read_until=until)])
    recording = replayed.recordings[capture]
    order = torch.from_numpy(np.searchsorted(recording.tokens, rows))
    whole = torch.zeros(shape)
    for layer in set(layers):
        values = recording.values.pop(layer)
        for position in np.flatnonzero(np.array(layers) == layer):
            whole[position][corner((len(rows), *values.shape[1:]))] = values[order]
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
