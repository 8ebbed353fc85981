"""Decide which tokens each step computes."""

import heapq
from collections import deque
from typing import Generic, NamedTuple, TypeVar

from workbench.engine.scheduling.blocks import BlockPool
from workbench.engine.scheduling.sequence import Sequence

S = TypeVar("S", bound=Sequence)


class Chunk(NamedTuple, Generic[S]):
    sequence: S
    start: int
    stop: int
    admitted: bool  # the sequence has just been given its slot and pages


class Scheduler(Generic[S]):
    """First come, first served, within one token budget per step.

    A partial prefill uses up the budget, so only the newest running sequence can be one: the order of
    arrival puts decodes first. When pages run out, the newest sequence gives up its own and starts over.
    """

    def __init__(
        self, pool: BlockPool, page_size: int, max_seqs: int, max_tokens: int, caching: bool
    ) -> None:
        self.pool = pool
        self.page_size = page_size
        self.max_seqs = max_seqs
        self.max_tokens = max_tokens
        self.caching = caching
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = 0
        self._free_slots: list[int] = []  # a heap, so that the slots in use stay low

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> list[Chunk[S]]:
        """The next step, which the caller must either run or answer with `restart`.

        It leaves out a sequence that has nothing to compute, as it waits for its last token to be read.
        """
        chunks: list[Chunk[S]] = []
        budget, preemptions = self.max_tokens, self.preemptions
        for sequence in self.running:  # preemption shortens the list from its end
            start, length = sequence.num_computed, len(sequence.token_ids)
            if not budget or start == length:
                continue
            if length > len(sequence.pages) * self.page_size and not self._add_page(sequence):
                break
            stop = length if length <= start + budget else start + budget
            chunks.append(self._advance(sequence, stop, False))
            budget -= stop - start
        while budget and self.preemptions == preemptions and self._admit():
            sequence = self.running[-1]
            chunks.append(self._advance(sequence, min(len(sequence), sequence.num_computed + budget), True))
            budget -= chunks[-1].stop - chunks[-1].start
        return chunks

    def restart(self, pool: BlockPool) -> None:
        """After a failed step, trust no page: every sequence is recomputed, in a new pool."""
        while self.running:
            self._requeue_newest()
        self.pool = pool

    def _add_page(self, sequence: S) -> bool:
        """Preempt newer sequences until there is a page. False means that this one had to go as well."""
        while (fresh := self.pool.acquire([], 1)) is None:
            self.preemptions += 1
            if self._requeue_newest() is sequence:
                return False
        sequence.pages += fresh
        return True

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_seqs:
            return False
        sequence = self.waiting[0]
        if self.running and (sequence.suspect or self.running[0].suspect):
            return False
        # The last token is always computed, for its logits.
        usable = min(sequence.skippable, len(sequence) - 1) // self.page_size if self.caching else 0
        cached = self.pool.find(sequence.page_hash(page, self.page_size) for page in range(usable))
        pages = self.pool.acquire(cached, -(-len(sequence) // self.page_size) - len(cached))
        if pages is None:
            return False
        sequence.pages, sequence.num_published = pages, len(cached)
        sequence.num_computed = len(cached) * self.page_size
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        sequence.slot = heapq.heappop(self._free_slots) if self._free_slots else len(self.running)
        self.running.append(self.waiting.popleft())
        return True

    def _advance(self, sequence: S, stop: int, admitted: bool) -> Chunk[S]:
        start, sequence.num_computed = sequence.num_computed, stop
        if self.caching and stop // self.page_size > sequence.num_published:
            self._publish(sequence, stop)
        return Chunk(sequence, start, stop, admitted)

    def _publish(self, sequence: S, stop: int) -> None:
        # Each layer writes all of a step's keys before it attends, so later sequences of this same step
        # can share these pages already. That is what prefills a sweep's picture only once.
        known = stop - (sequence.token_ids[stop - 1] < 0)
        full = min(known, sequence.shareable) // self.page_size
        for page in range(sequence.num_published, full):
            self.pool.publish(sequence.pages[page], sequence.page_hash(page, self.page_size))
        sequence.num_published = full

    def _requeue_newest(self) -> S:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        return sequence

    def _release(self, sequence: S) -> None:
        if sequence.slot >= 0:
            heapq.heappush(self._free_slots, sequence.slot)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.num_computed, sequence.slot = [], 0, -1
