"""How one step advances the recurrent states of its sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from workbench_kernels import PagedBatch


@dataclass(frozen=True)
class Round:
    """One launch of a recurrent kernel, over at most one run of tokens from each sequence."""

    batch: PagedBatch
    rows: Tensor  # int32 [sequences]: where each one's state is
    tokens: Tensor | None = None  # int64: which of the step's flat tokens. None is all
    restored: Tensor | None = None  # int64 [2, count]: rows to copy from and to, before the launch
    saved: Tensor | None = None  # the same, after it


def advance(
    rounds: Sequence[Round],
    kernel: Callable[..., Tensor],
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    state: Tensor,
) -> Tensor:
    """Call `kernel(*inputs, *weights, state, rows, batch)` in each round. Inputs and result: [tokens, ...].

    Most steps have one round. There are more when a snapshot is taken inside a chunk, or is resumed from in
    the step that takes it. The projections, which cost far more, still run once for the whole step.
    """
    whole = None
    for each in rounds:
        _copy_rows(state, each.restored)
        own = inputs if each.tokens is None else [x.index_select(0, each.tokens) for x in inputs]
        out = kernel(*own, *weights, state, each.rows, each.batch)
        _copy_rows(state, each.saved)
        if each.tokens is None:
            return out
        whole = out.new_empty(len(inputs[0]), *out.shape[1:]) if whole is None else whole
        whole.index_copy_(0, each.tokens, out)
    assert whole is not None
    return whole


def _copy_rows(state: Tensor, pairs: Tensor | None) -> None:
    if pairs is not None:
        state.index_copy_(0, pairs[1], state.index_select(0, pairs[0]))
