"""Pages of the KV cache: who holds each, and which can be found again by their content."""

from collections import OrderedDict
from collections.abc import Callable, Iterable

# Page 0 is never handed out: the padding rows of a CUDA graph write there.
SPARE_PAGES = 1
# Growing copies the cache and drops every recorded step, so it is done seldom and by much.
_GROWTH = 4
# Asking a card for its free memory is slow, so after a refusal this many evictions pass first.
_ASK_AGAIN_AFTER = 256


class BlockPool:
    """Reference-counted pages. A released page keeps its content until it is needed for something else.

    The pool grows up to its limit before it evicts a cached page, as long as the device has memory to spare.
    """

    def __init__(self, size: int, limit: int, affordable: Callable[[], int] | None = None) -> None:
        """`size` and `limit` count the spare page. `affordable` gives how many more pages fit right now."""
        self.limit = limit
        self._affordable = affordable or (lambda: limit)
        self._evictions_before_asking = 0
        self._holders = [0] * size
        self._blank = list(reversed(range(SPARE_PAGES, size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and unheld, least recently used first
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def size(self) -> int:
        return len(self._holders)

    @property
    def held(self) -> int:
        return self.size - SPARE_PAGES - len(self._blank) - len(self._idle)

    def find(self, hashes: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix."""
        pages = []
        for digest in hashes:
            if digest not in self._page_of:
                break
            pages.append(self._page_of[digest])
        return pages

    def acquire(self, cached: list[int], fresh: int) -> list[int] | None:
        """Hold the `cached` pages and `fresh` more, or nothing at all if they do not fit."""
        needed = SPARE_PAGES + self.held + fresh + sum(page in self._idle for page in cached)
        if needed > self.limit:
            return None
        may_grow = self.size < self.limit and self._evictions_before_asking <= 0
        if needed > self.size or (may_grow and fresh > len(self._blank)):
            self._grow(needed, self.size + fresh - len(self._blank))
        for page in cached:
            self._idle.pop(page, None)
        pages = cached + [self._blank.pop() if self._blank else self._evict() for _ in range(fresh)]
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._page_of:
            self._page_of[digest], self._hash_of[page] = page, digest

    def release(self, pages: list[int]) -> None:
        # Last page first, since a prefix outlives its continuations.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                if page in self._hash_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)

    def forget(self) -> None:
        """Make every page unfindable."""
        self._blank += self._idle
        for table in self._idle, self._page_of, self._hash_of:
            table.clear()

    def _grow(self, needed: int, without_eviction: int) -> None:
        """Live sequences get the `needed` size in any case. Cached pages get only what is affordable."""
        wanted = min(max(without_eviction, self.size * _GROWTH), self.size + self._affordable())
        least_step = min(self.limit, self.size * 3 // 2)
        if needed > self.size or wanted >= least_step:
            added = range(self.size, min(self.limit, max(needed, wanted, least_step)))
            self._holders += [0] * len(added)
            self._blank[:0] = reversed(added)
        else:
            self._evictions_before_asking = _ASK_AGAIN_AFTER

    def _evict(self) -> int:
        self._evictions_before_asking -= 1
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        return page
