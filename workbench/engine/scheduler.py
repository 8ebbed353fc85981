"""Decide which tokens each step computes."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeVar

from workbench.engine.blocks import BlockPool
from workbench.engine.sequence import Sequence

S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Chunk(Generic[S]):
    sequence: S
    start: int
    stop: int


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

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> list[Chunk[S]]:
        """The next step, which the caller must either run or answer with `restart`."""
        chunks: list[Chunk[S]] = []
        budget, preemptions = self.max_tokens, self.preemptions
        while budget and len(chunks) < len(self.running):
            sequence = self.running[len(chunks)]
            fresh = self.pool.acquire([], self._pages_for(sequence) - len(sequence.pages))
            if fresh is None:
                self.preemptions += 1
                self._requeue_newest()
                continue
            sequence.pages += fresh
            chunks.append(self._advance(sequence, budget))
            budget -= chunks[-1].stop - chunks[-1].start
        while budget and self.preemptions == preemptions and self._admit():
            chunks.append(self._advance(self.running[-1], budget))
            budget -= chunks[-1].stop - chunks[-1].start
        return chunks

    def restart(self, pool: BlockPool) -> None:
        """After a failed step, trust no page: every sequence is recomputed, in a new pool."""
        while self.running:
            self._requeue_newest()
        self.pool = pool

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self.max_seqs:
            return False
        sequence = self.waiting[0]
        if self.running and (sequence.suspect or self.running[0].suspect):
            return False
        # The last token is always computed, for its logits.
        usable = min(sequence.skippable, len(sequence) - 1) // self.page_size if self.caching else 0
        cached = self.pool.find(sequence.page_hash(page, self.page_size) for page in range(usable))
        pages = self.pool.acquire(cached, self._pages_for(sequence) - len(cached))
        if pages is None:
            return False
        sequence.pages, sequence.num_published = pages, len(cached)
        sequence.num_computed = len(cached) * self.page_size
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        self.running.append(self.waiting.popleft())
        return True

    def _advance(self, sequence: S, budget: int) -> Chunk[S]:
        start = sequence.num_computed
        sequence.num_computed = stop = min(len(sequence), start + budget)
        # Each layer writes all of a step's keys before it attends, so later sequences of this same step
        # can share these pages already. That is what prefills a sweep's picture only once.
        full = min(stop, sequence.shareable) // self.page_size if self.caching else 0
        for page in range(sequence.num_published, full):
            self.pool.publish(sequence.pages[page], sequence.page_hash(page, self.page_size))
        sequence.num_published = full
        return Chunk(sequence, start, stop)

    def _pages_for(self, sequence: S) -> int:
        return -(-len(sequence) // self.page_size)

    def _requeue_newest(self) -> None:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)

    def _release(self, sequence: S) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.num_computed = [], 0
