"""Decide which tokens each step computes."""

import heapq
import itertools
from collections import deque
from collections.abc import Collection
from typing import Generic, NamedTuple, TypeVar

from workbench.engine.scheduling.blocks import BlockPool
from workbench.engine.scheduling.sequence import Sequence
from workbench.engine.scheduling.states import StatePool

S = TypeVar("S", bound=Sequence)
# The next turn of a chat drops the last few tokens of a prompt, which open the answer's reasoning.
_PROMPT_TAIL = 8


class Chunk(NamedTuple, Generic[S]):
    sequence: S
    start: int
    stop: int
    admitted: bool  # the sequence has just been given its slot and pages


class Scheduler(Generic[S]):
    """First come, first served, within one token budget per step.

    When pages run out, the newest sequence gives up its own and starts over. After a failed step, its
    sequences run alone, one after another, until each has sampled a token. Then all are batched again.
    """

    def __init__(
        self,
        pool: BlockPool,
        page_size: int,
        max_seqs: int,
        max_tokens: int,
        caching: bool,
        states: StatePool | None = None,
    ) -> None:
        """`states` is for a model with recurrent layers."""
        self.pool = pool
        self.states = states
        self.page_size = page_size
        self.max_seqs = max_seqs
        self.max_tokens = max_tokens
        self.caching = caching
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.preemptions = 0
        self._arrivals = itertools.count()
        self._isolating = False
        self._free_slots: list[int] = []  # a heap, so that the slots in use stay low

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, sequence: S) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> list[Chunk[S]]:
        """The next step, which the caller must either run or answer with `restart`.

        It leaves out a sequence that has nothing to compute, as it waits for its last token to be read.
        """
        if self._isolating:
            self._isolate_next_suspect()
        if self.states is not None:
            self.states.begin_step()
        chunks: list[Chunk[S]] = []
        budget, preemptions = self.max_tokens, self.preemptions
        for sequence in self.running:  # preemption shortens the list from its end
            start, length = sequence.num_computed, len(sequence.token_ids)
            if budget <= 0 or start == length:
                continue
            if length > len(sequence.pages) * self.page_size and not self._add_page(sequence):
                break
            stop = length if length == start + 1 else self._chunk_end(sequence, budget)
            chunks.append(self._advance(sequence, stop, False))
            budget -= stop - start
        while budget > 0 and self.preemptions == preemptions and self._admit():
            sequence = self.running[-1]
            chunks.append(self._advance(sequence, self._chunk_end(sequence, budget), True))
            budget -= chunks[-1].stop - chunks[-1].start
        return chunks

    def restart(self, pool: BlockPool, suspects: Collection[S] = ()) -> None:
        """After a failed step, trust no page: every sequence is recomputed, in a new pool."""
        while self.running:
            self._requeue_newest()
        self.pool, self._isolating = pool, True
        if self.states is not None:
            self.states.clear()
        for sequence in suspects:
            sequence.suspect = True
            if len(suspects) > 1:
                sequence.failed_batches += 1
                if sequence.failed_batches > 1:  # each has worked alone, so the batch is too large
                    sequence.batch_limit = len(suspects) // 2

    def _isolate_next_suspect(self) -> None:
        """A sequence that has passed its trial steps aside for the next suspect, if there is one."""
        if self.running and self.running[0].suspect:
            return
        self._isolating = any(sequence.suspect for sequence in self.waiting)
        while self._isolating and self.running:
            self._requeue_newest()
        self.waiting = deque(sorted(self.waiting, key=lambda waiting: (not waiting.suspect, waiting.arrival)))

    def _chunk_end(self, sequence: S, budget: int) -> int:
        """Pages that others may share are computed a step before any edited token, out of its reach."""
        start, shared = sequence.num_computed, sequence.shareable // self.page_size * self.page_size
        stop = min(len(sequence), start + budget)
        stop = shared if self.caching and start < shared and sequence.shareable < stop else stop
        # A stretch that sees both ways is never cut. If it comes first, it may pass the budget.
        before, after = sequence.request.prompt.stretch_across(stop)
        return before if before > start else after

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
        limit = 1 if self._isolating else min(each.batch_limit for each in (sequence, *self.running))
        if len(self.running) >= limit:
            return False
        # The last token is always computed, for its logits.
        usable = min(sequence.skippable, len(sequence) - 1) // self.page_size if self.caching else 0
        cached = self.pool.find(sequence.page_hash(page, self.page_size) for page in range(usable))
        while (end := len(cached) * self.page_size) > sequence.request.prompt.stretch_across(end)[0]:
            cached.pop()  # the rest of that stretch could not be computed without its beginning
        shared = len(cached)
        if self.states is not None:
            while cached and sequence.page_hash(len(cached) - 1, self.page_size) not in self.states:
                cached.pop()
        pages = self.pool.acquire(cached, -(-len(sequence) // self.page_size) - len(cached))
        if pages is None:
            return False
        sequence.pages, sequence.num_published = pages, len(cached)
        sequence.num_computed = len(cached) * self.page_size
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        sequence.slot = heapq.heappop(self._free_slots) if self._free_slots else len(self.running)
        if self.states is not None:
            self._give_state(sequence, self.states, len(cached), shared)
        self.running.append(self.waiting.popleft())
        return True

    def _give_state(self, sequence: S, states: StatePool, cached: int, shared: int) -> None:
        """It resumes after `cached` pages, and has `shared` pages in common with an earlier sequence.

        Snapshots go where prompts part: after a picture, near the end, and where this one has just parted.
        """
        sequence.state_row = states.acquire()
        sequence.resumed_from = states.use(sequence.page_hash(cached - 1, self.page_size)) if cached else None
        ends = [span.stop for span in sequence.request.prompt.spans] + [sequence.prompt_length - _PROMPT_TAIL]
        sequence.snapshot_pages = {shared, *(end // self.page_size for end in ends)}

    def _advance(self, sequence: S, stop: int, admitted: bool) -> Chunk[S]:
        start, sequence.num_computed = sequence.num_computed, stop
        if self.caching and stop // self.page_size > sequence.num_published:
            self._publish(sequence, stop)
        if self.caching and self.states is not None:
            self._take_snapshots(sequence, self.states, start, stop)
        return Chunk(sequence, start, stop, admitted)

    def _publish(self, sequence: S, stop: int) -> None:
        # Each layer writes all of a step's keys before it attends, so later sequences of this same step
        # can share these pages already. That is what prefills a sweep's picture only once.
        known = stop - (sequence.token_ids[stop - 1] < 0)
        full = min(known, sequence.shareable) // self.page_size
        for page in range(sequence.num_published, full):
            self.pool.publish(sequence.pages[page], sequence.page_hash(page, self.page_size))
        sequence.num_published = full

    def _take_snapshots(self, sequence: S, states: StatePool, start: int, stop: int) -> None:
        """As with pages, later sequences of this same step can resume from them already."""
        sequence.snapshots = {}
        for pages in sorted(sequence.snapshot_pages):
            if start < (end := pages * self.page_size) <= min(stop, sequence.shareable):
                row = states.add(sequence.page_hash(pages - 1, self.page_size))
                if row is not None:
                    sequence.snapshots[end] = row

    def _requeue_newest(self) -> S:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        return sequence

    def _release(self, sequence: S) -> None:
        if sequence.slot >= 0:
            heapq.heappush(self._free_slots, sequence.slot)
            if self.states is not None:
                self.states.release(sequence.state_row)
        self.pool.release(sequence.pages)
        sequence.pages, sequence.num_computed, sequence.slot = [], 0, -1
