"""Lay a step's chunks out as flat arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, takewhile

import numpy as np
import torch
from torch import Tensor

from workbench.engine.scheduler import Chunk
from workbench.engine.sequence import Sequence as TokenSequence
from workbench.layers.transfer import upload
from workbench_kernels import PAGE_SIZE, PagedBatch


@dataclass(frozen=True)
class StepInputs:
    """One step, on the host."""

    tokens: np.ndarray  # int64 [6, tokens]: id, cache slot, NTK level, and the three positions
    block_table: np.ndarray  # int32 [sequences, pages]
    query_starts: tuple[int, ...]
    context_lens: tuple[int, ...]

    @property
    def has_unread_ids(self) -> bool:
        return bool(self.tokens[0].min() < 0)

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


class InputTables:
    """The running sequences' block tables, by slot. A decode step writes one entry for each sequence."""

    def __init__(self) -> None:
        self._pages = np.zeros((0, 0), dtype=np.int32)  # entries past a sequence's end are 0
        self._ntk_levels = np.zeros(0, dtype=np.int64)
        self._prompt_lengths = np.zeros(0, dtype=np.int64)
        self._answer_shifts = np.zeros(0, dtype=np.int64)  # an answer token's position, less its index

    def lay_out(self, chunks: Sequence[Chunk]) -> StepInputs:
        sequences, starts, stops, admitted = zip(*chunks)
        width = max([len(sequence.pages) for sequence in sequences])
        slots = np.array([sequence.slot for sequence in sequences])
        self._reserve(int(slots.max()) + 1, width)
        for sequence in compress(sequences, admitted):
            self._admit(sequence)
        first, lengths = np.array(starts), np.subtract(stops, starts)
        # A running sequence gains a page only to hold a chunk's first token.
        self._pages[slots, first // PAGE_SIZE] = [c.sequence.pages[c.start // PAGE_SIZE] for c in chunks]

        query_starts = (0, *accumulate(lengths.tolist()))
        owners = slots.repeat(lengths)
        indices = np.arange(len(owners)) + (first - query_starts[:-1]).repeat(lengths)
        tokens = np.empty((6, len(owners)), dtype=np.int64)
        tokens[0] = [token for sequence, start, stop, _ in chunks for token in sequence.token_ids[start:stop]]
        tokens[1] = self._pages[owners, indices // PAGE_SIZE] * PAGE_SIZE + indices % PAGE_SIZE
        tokens[2] = self._ntk_levels[owners]
        tokens[3:] = indices + self._answer_shifts[owners]
        for row in np.flatnonzero(first < self._prompt_lengths[slots]):
            positions = sequences[row].request.prompt.positions_of(starts[row], stops[row])
            tokens[3:, query_starts[row] : query_starts[row + 1]] = positions
        return StepInputs(tokens, self._pages[slots, :width], query_starts, stops)

    def _admit(self, sequence: TokenSequence) -> None:
        slot, prompt = sequence.slot, sequence.request.prompt
        self._pages[slot] = 0
        self._pages[slot, : len(sequence.pages)] = sequence.pages
        self._ntk_levels[slot] = prompt.ntk_level
        self._prompt_lengths[slot] = len(prompt)
        self._answer_shifts[slot] = prompt.next_position - len(prompt)

    def _reserve(self, slots: int, width: int) -> None:
        if slots > len(self._pages) or width > self._pages.shape[1]:
            more = [(0, max(0, 2 * wanted - held)) for wanted, held in zip((slots, width), self._pages.shape)]
            self._pages = np.pad(self._pages, more)
            self._ntk_levels, self._prompt_lengths, self._answer_shifts = (
                np.pad(column, more[0])
                for column in (self._ntk_levels, self._prompt_lengths, self._answer_shifts)
            )


def fill_unread_ids(tokens: Tensor, sampled: Tensor) -> None:
    """Put the ids that the last step sampled in place of their stand-ins, without leaving the device."""
    ids = tokens[0]
    torch.where(ids < 0, sampled.index_select(0, (~ids).clamp_(min=0)), ids, out=ids)
