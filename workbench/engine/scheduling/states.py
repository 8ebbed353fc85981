"""Rows of recurrent state: one for each running sequence, and snapshots that later prompts resume from."""

from collections import OrderedDict

# Row 0 is never handed out: the padding rows of a CUDA graph write there.
SPARE_ROWS = 1
_FIRST_ROWS = 8


class StatePool:
    """A state cannot be rewound, so a cached prefix is of use only up to a snapshot of it.

    Snapshots are taken at the ends of pages, and are found by the hash of that page.
    """

    def __init__(self, most_running: int, most_snapshots: int) -> None:
        self.size = SPARE_ROWS
        self._limit = SPARE_ROWS + most_running + most_snapshots
        self._most_snapshots = most_snapshots
        self._free: list[int] = []
        self._snapshots: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._in_step: set[bytes] = set()

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._snapshots

    def begin_step(self) -> None:
        self._in_step.clear()

    def acquire(self) -> int:
        if not self._free:
            # Growing copies the states and drops every recorded step, so it is done seldom.
            old, self.size = self.size, min(self._limit, max(_FIRST_ROWS, 2 * self.size))
            self._free += reversed(range(old, self.size))
        return self._free.pop()

    def release(self, row: int) -> None:
        self._free.append(row)

    def use(self, digest: bytes) -> int:
        """A snapshot's row, which is not given to another before the next step."""
        self._snapshots.move_to_end(digest)
        self._in_step.add(digest)
        return self._snapshots[digest]

    def add(self, digest: bytes) -> int | None:
        """The row for a new snapshot. None if it exists already, or if this step uses all that there are."""
        if digest in self._snapshots or len(self._in_step) >= self._most_snapshots:
            return None
        full = len(self._snapshots) >= self._most_snapshots
        self._snapshots[digest] = self._snapshots.popitem(last=False)[1] if full else self.acquire()
        return self.use(digest)

    def forget(self) -> None:
        """Drop every snapshot."""
        self._free += self._snapshots.values()
        self._snapshots.clear()

    def clear(self) -> None:
        """Shrink to nothing. No sequence may be running."""
        self.size, self._free = SPARE_ROWS, []
        self._snapshots.clear()
