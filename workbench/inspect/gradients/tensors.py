"""The gradient at one site, in the shape of its activations."""

import numpy as np
from torch import Tensor

from workbench.checks import check_bool, check_names
from workbench.errors import InputError
from workbench.inspect.gradients.backward import differentiate
from workbench.inspect.gradients.objective import Objective
from workbench.inspect.gradients.probes import PIXELS, Probe
from workbench.inspect.selection import Selection, is_several, select_media
from workbench.inspect.selector import Tokens
from workbench.inspect.sites import in_tower, layers_at
from workbench.inspect.tensors.activations import choose_rows
from workbench.runtime.run import Run
from workbench.taps import LAYERLESS_SITES, SITES


def gradients(
    run: Run,
    site: str,
    layer: Selection,
    tokens: Tokens,
    objective: Objective,
    of: str | None,
    media: int,
    spatial: bool,
) -> Tensor:
    """float32 on the host, shaped as `activations` shapes it, or at PIXELS as the visual's pixels."""
    check_names("site", [site], [PIXELS, *SITES])
    media = select_media(run.prompt, media) if media or site == PIXELS or in_tower(site) else 0
    if site == PIXELS:
        given = {
            "layer": layer,
            "tokens": tokens,
            "of": of,
            "spatial": check_bool("spatial", spatial) or None,
        }
        for name in (name for name, value in given.items() if value is not None):
            raise InputError(f"{name}={given[name]!r} has no effect at 'pixels': index the result instead.")
        layers, rows = [0], np.arange(len(run.prompt.spans[media].visual.pixels))
    else:
        layers = layers_at(run.runtime.family, site, layer)
        rows = choose_rows(run, site, tokens, of, media, spatial)
    _, [found] = differentiate(run, [Probe(site, layers, rows.ravel(), media)], objective, activations=False)
    values = found.gradients.unflatten(1, rows.shape)
    return values if is_several(layer) and site not in (PIXELS, *LAYERLESS_SITES) else values[0]
