"""Lay a step's chunks out as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from workbench.engine.rounds import RoundPlan, plan_rounds
from workbench.engine.scheduling.scheduler import Chunk
from workbench.engine.scheduling.sequence import Sequence as TokenSequence
from workbench.layers.transfer import upload
from workbench_kernels import PAGE_SIZE, PagedBatch


@dataclass(frozen=True)
class StepInputs:
    """One step, on the host."""

    tokens: np.ndarray  # int64 [6, tokens]: id, cache slot, NTK level, and the three positions
    block_table: np.ndarray  # int32 [sequences, pages]
    query_starts: tuple[int, ...]
    context_lens: tuple[int, ...]
    rounds: tuple[RoundPlan, ...] = ()  # if the model has recurrent layers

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
    """The running sequences' block tables, by slot. A decode step writes only the entries that are new."""

    def __init__(self) -> None:
        self._pages = np.zeros((0, 0), dtype=np.int32)  # entries past a sequence's end are 0

    def lay_out(self, chunks: Sequence[Chunk]) -> StepInputs:
        columns: list[int] = []  # six numbers for each token
        slots, query_starts, stops = [], [0], []
        for sequence, start, stop, admitted in chunks:
            if admitted or start % PAGE_SIZE == 0:
                self._write(sequence, 0 if admitted else start // PAGE_SIZE)
            if stop - start == 1 and start >= sequence.prompt_length:
                cache_slot = sequence.pages[start // PAGE_SIZE] * PAGE_SIZE + start % PAGE_SIZE
                prompt = sequence.request.prompt
                position = prompt.next_position + start - sequence.prompt_length
                columns += (sequence.token_ids[start], cache_slot, prompt.ntk_level, *(position,) * 3)
            else:
                columns += self._prefill(sequence, start, stop).T.ravel().tolist()
            slots.append(sequence.slot)
            query_starts.append(query_starts[-1] + stop - start)
            stops.append(stop)
        tokens = np.array(columns, dtype=np.int64).reshape(-1, 6).T
        table = self._pages[:, : -(-max(stops) // PAGE_SIZE)][slots]
        rounds = plan_rounds(chunks) if chunks[0].sequence.state_row >= 0 else ()
        return StepInputs(tokens, table, tuple(query_starts), tuple(stops), rounds)

    def _prefill(self, sequence: TokenSequence, start: int, stop: int) -> np.ndarray:
        prompt, tokens = sequence.request.prompt, np.empty((6, stop - start), dtype=np.int64)
        page, offset = np.divmod(np.arange(start, stop), PAGE_SIZE)
        tokens[0] = sequence.token_ids[start:stop]
        tokens[1] = self._pages[sequence.slot, page] * PAGE_SIZE + offset
        tokens[2] = prompt.ntk_level
        tokens[3:] = prompt.positions_of(start, stop)
        return tokens

    def _write(self, sequence: TokenSequence, first: int) -> None:
        """Copy a sequence's pages from the `first` on."""
        slot, count = sequence.slot, len(sequence.pages)
        if slot >= len(self._pages) or count > self._pages.shape[1]:
            more = [
                (0, max(0, 2 * wanted - held)) for wanted, held in zip((slot + 1, count), self._pages.shape)
            ]
            self._pages = np.pad(self._pages, more)
        if not first:
            self._pages[slot] = 0
        self._pages[slot, first:count] = sequence.pages[first:]


def fill_unread_ids(tokens: Tensor, sampled: Tensor) -> None:
    """Put the ids that the last step sampled in place of their stand-ins, without leaving the device."""
    ids = tokens[0]
    torch.where(ids < 0, sampled.index_select(0, (~ids).clamp_(min=0)), ids, out=ids)
