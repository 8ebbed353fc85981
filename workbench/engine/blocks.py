"""Pages of the KV cache: who holds each, and which can be found again by their content."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable

# Page 0 is never handed out: the padding rows of a CUDA graph write there.
SPARE_PAGES = 1


class BlockPool:
    """Reference-counted pages. A released page keeps its content until it is needed for something else.

    The pool grows only when live sequences need more than it has, so cached pages never add to its size.
    """

    def __init__(self, size: int, limit: int) -> None:
        """Both count the spare page."""
        self.limit = limit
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
        if needed > self.size:
            added = range(self.size, min(self.limit, max(needed, self.size * 3 // 2)))
            self._holders += [0] * len(added)
            self._blank[:0] = reversed(added)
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

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._hash_of.pop(page)]
        return page
