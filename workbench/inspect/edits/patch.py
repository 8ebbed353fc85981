"""The edit that takes activations from another result."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from workbench.errors import InputError
from workbench.inspect.edits.heads import heads_at
from workbench.inspect.edits.interventions import (
    Answered,
    EditContext,
    Intervention,
    edit_tap,
    editable,
    run_of,
    token_context,
    written_call,
)
from workbench.inspect.edits.targets import EditTarget, Where
from workbench.inspect.selection import Selection, layer_or_layers, snapshot
from workbench.inspect.selector import Tokens
from workbench.inspect.sites import corner, in_tower, layers_at, row_shape
from workbench.taps import Tap


@layer_or_layers
def patch(
    donor: Answered,
    site: str,
    layer: Selection = None,
    where: Where = None,
    *,
    heads: Selection = None,
    tokens: Tokens = None,
    of: str | None = None,
    media: int | None = None,
    frames: Selection = None,
) -> Intervention:
    """Replace activations by those of another result, at the same tokens. The default is the whole prompt."""
    source, layer, heads = run_of(donor, "The donor"), snapshot(layer), snapshot(heads)
    target = EditTarget.read(where, tokens, of, media, frames)
    if not in_tower(editable(site, heads)) and target.is_everything:
        target = EditTarget(name="prompt")

    def taps(target: EditTarget, context: EditContext) -> Iterable[Tap]:
        mine = target.rows(context, site)
        theirs = target.rows(token_context(source.runtime, source.prompt, source.answer_ids), site)
        written = len(source.prompt) + len(source.answer_ids)
        if not in_tower(site) and theirs.max() >= written:
            if target.name is None and not isinstance(target.indices, slice):
                raise InputError(
                    f"The donor has {written} tokens, so no token {theirs.max()}: choose others."
                )
            # An open end stops where the donor's answer does.
            mine, theirs = mine[: (theirs < written).sum()], theirs[theirs < written]
        shapes = [
            [len(rows), *row_shape(family, site, 0)]
            for rows, family in ((theirs, source.runtime.family), (mine, context.family))
        ]
        if shapes[0] != shapes[1] or not len(mine):
            raise InputError(
                f"At {site!r} the donor has {shapes[0]} where this run has {shapes[1]}: use the same model, "
                "and pictures and prompts of one size, or choose tokens that both have."
            )
        layers = layers_at(context.family, site, layer)
        if layers != layers_at(source.runtime.family, site, layer):
            raise InputError("The donor's model has another number of layers: count the layer from 0.")
        patched, order = np.unique(mine, return_index=True)
        values = context.donors.read(source, site, layers, theirs[order], target.media)
        chosen = None if heads is None else torch.tensor(heads_at(context.family, site, layer, heads))

        def swap(x: Tensor, at: int, indices: np.ndarray) -> Tensor:
            new = values[at][torch.from_numpy(np.searchsorted(patched, indices))][corner(x.shape)]
            if chosen is None:
                return new
            own = chosen[chosen < x.shape[1]]
            return x.index_copy(1, own.to(x.device), new[:, own].to(x))

        yield edit_tap(site, layer, EditTarget(indices=patched.tolist(), media=target.media), context, swap)

    call = written_call("patch", f"<result {source.id[:6]}>", repr(site), layer=layer, heads=heads)
    return Intervention(call, target, taps, donor=source, arguments=(site, layer, heads))
