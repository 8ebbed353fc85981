"""Lay a step's chunks out as flat arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

import numpy as np
import torch
from torch import Tensor

from workbench.engine.scheduler import Chunk
from workbench.engine.transfer import upload
from workbench_kernels import PAGE_SIZE, PagedBatch


@dataclass(frozen=True)
class StepInputs:
    """One step, on the host."""

    tokens: np.ndarray  # int64 [6, tokens]: id, cache slot, NTK level, and the three positions
    block_table: np.ndarray  # int32 [sequences, pages]
    query_starts: tuple[int, ...]
    context_lens: tuple[int, ...]

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> StepInputs:
        starts = (0, *accumulate(chunk.stop - chunk.start for chunk in chunks))
        tokens = np.empty((6, starts[-1]), dtype=np.int64)
        table = np.zeros((len(chunks), max(len(chunk.sequence.pages) for chunk in chunks)), dtype=np.int32)
        for row, chunk in enumerate(chunks):
            sequence, own = chunk.sequence, tokens[:, starts[row] : starts[row + 1]]
            table[row, : len(sequence.pages)] = sequence.pages
            page, offset = np.divmod(np.arange(chunk.start, chunk.stop), PAGE_SIZE)
            own[0] = sequence.token_ids[chunk.start : chunk.stop]
            own[1] = table[row, page] * PAGE_SIZE + offset
            own[2] = sequence.request.prompt.ntk_level
            own[3:] = sequence.request.prompt.positions_of(chunk.start, chunk.stop)
        return cls(tokens, table, starts, tuple(chunk.stop for chunk in chunks))

    def to(self, device: torch.device) -> tuple[Tensor, PagedBatch]:
        """`tokens` and the batch, in two transfers."""
        count = len(self.context_lens)
        packed = np.concatenate([self.block_table.ravel(), self.query_starts, self.context_lens])
        table, starts, lens = upload(packed, np.int32, device).split(
            [self.block_table.size, count + 1, count]
        )
        decodes = sum(1 for _ in takewhile(lambda row: self.query_starts[row + 1] == row + 1, range(count)))
        batch = PagedBatch(table.view(count, -1), starts, lens, self.query_starts, self.context_lens, decodes)
        return upload(self.tokens, np.int64, device), batch
