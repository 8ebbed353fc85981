"""Narrow an edit to some of a site's heads."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.errors import InputError
from workbench.inspect.selection import Selection, select
from workbench.inspect.sites import layers_at, row_shape
from workbench.models.family import Family

RowFunction = Callable[[Tensor, int, np.ndarray], Tensor | None]


def heads_at(family: Family, site: str, layer: Selection, heads: Selection) -> list[int]:
    """In the order given. They count among the most that any of the layers has."""
    count, _ = row_shape(family, site, 0, layers_at(family, site, layer))
    return list(dict.fromkeys(select(f"heads at {site!r}", heads, count)))


def on_heads(function: RowFunction, heads: Sequence[int]) -> RowFunction:
    """`function` sees and changes only these heads of [tokens, heads, channels]."""

    def call(x: Tensor, layer: int, indices: np.ndarray) -> Tensor:
        own = torch.tensor([head for head in heads if head < x.shape[1]], dtype=torch.int64, device=x.device)
        part = x[:, own]
        new = function(part, layer, indices)
        new = part if new is None else new
        if not isinstance(new, Tensor) or new.shape != part.shape:
            got = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
            raise InputError(
                f"A hook on the heads {list(heads)} returned {got}: return a tensor of shape "
                f"{tuple(part.shape)}, or None after changing its argument in place."
            )
        return x.index_copy(1, own, new.to(x))

    return call


def vector_on_heads(vector: Tensor, shape: Sequence[int], heads: list[int]) -> Tensor:
    """[heads, channels], zero in other heads. `vector` has a row for every head, for each chosen, or one."""
    (count, channels), whole = shape, vector.new_zeros(*shape)
    rows = vector[0] if vector.ndim == 3 and len(vector) == 1 else vector
    if rows.shape not in ((channels,), (1, channels), (len(heads), channels), (count, channels)):
        raise InputError(
            f"The vector is {list(vector.shape)}: give [{channels}] for all the chosen heads alike, "
            f"[{len(heads)}, {channels}] with a row for each, or a whole token's [{count}, {channels}]."
        )
    whole[heads] = rows[heads] if rows.shape == whole.shape else rows
    return whole
