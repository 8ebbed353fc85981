"""Order a step's work on recurrent state, so that each snapshot is taken before it is resumed from."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

import numpy as np
import torch
from torch import Tensor

from workbench.engine.scheduling.scheduler import Chunk
from workbench.layers.recurrent.recurrence import Round
from workbench.layers.transfer import upload
from workbench_kernels import PagedBatch


@dataclass
class RoundPlan:
    """A `Round` on the host."""

    tokens: list[range] = field(default_factory=list)  # of the step's flat tokens, for each sequence
    context_lens: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    restored: list[tuple[int, int]] = field(default_factory=list)
    saved: list[tuple[int, int]] = field(default_factory=list)


def plan_rounds(chunks: Sequence[Chunk]) -> tuple[RoundPlan, ...]:
    """Each chunk is cut at its snapshots, and each piece goes into the earliest round that it can."""
    rounds: dict[int, RoundPlan] = defaultdict(RoundPlan)
    ready: dict[int, int] = {}  # by row: the first round that can read a snapshot of this step
    first = 0
    for sequence, start, stop, admitted in chunks:
        row, number = sequence.state_row, 0
        if admitted and sequence.resumed_from is not None:
            number = ready.get(sequence.resumed_from, 0)
            rounds[number].restored.append((sequence.resumed_from, row))
        for end in sorted({*sequence.snapshots, stop}):
            plan = rounds[number]
            plan.tokens.append(range(first, first + end - start))
            plan.context_lens.append(end)
            plan.rows.append(row)
            first, start, number = first + end - start, end, number + 1
            if end in sequence.snapshots:
                plan.saved.append((row, sequence.snapshots[end]))
                ready[sequence.snapshots[end]] = number
    return tuple(rounds[number] for number in range(len(rounds)))


def copies_nothing(plans: Sequence[RoundPlan]) -> bool:
    return not any(plan.restored or plan.saved for plan in plans)


def upload_rounds(plans: Sequence[RoundPlan], batch: PagedBatch) -> list[Round]:
    """`batch` is the whole step's."""
    device = batch.context_lens.device

    def indices(values: Sequence) -> Tensor | None:
        return upload(np.array(values).T, np.int64, device) if values else None

    return [
        Round(
            batch if len(plans) == 1 else _batch_of(plan, device),
            upload(plan.rows, np.int32, device),
            None if len(plans) == 1 else upload(np.concatenate(plan.tokens), np.int64, device),
            indices(plan.restored),
            indices(plan.saved),
        )
        for plan in plans
    ]


def _batch_of(plan: RoundPlan, device: torch.device) -> PagedBatch:
    count, starts = len(plan.rows), (0, *accumulate(map(len, plan.tokens)))
    on_device, lens = upload([*starts, *plan.context_lens], np.int32, device).split([count + 1, count])
    decodes = sum(1 for _ in takewhile(lambda tokens: len(tokens) == 1, plan.tokens))
    return PagedBatch(lens.new_empty(count, 0), on_device, lens, starts, tuple(plan.context_lens), decodes)
