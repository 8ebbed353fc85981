"""The latest requests, kept so that they can be inspected."""

import threading
from collections.abc import Sequence

from workbench.runtime.run import Run

# Python's own overhead, rounded up: a prompt token with its positions and text, and one logprob.
_TOKEN_BYTES, _LOGPROB_BYTES = 80, 200


class RecentResults:
    """Bounded in count and in bytes. The oldest go first."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self._max_count, self._max_bytes = max_count, max_bytes
        self._kept: dict[str, tuple[Sequence[Run], int]] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def add(self, request_id: str, runs: Sequence[Run], video_bytes: int) -> None:
        size = video_bytes + sum(map(_held_bytes, runs))
        if size > self._max_bytes:
            return
        with self._lock:
            self._kept[request_id] = runs, size
            self._bytes += size
            while len(self._kept) > self._max_count or self._bytes > self._max_bytes:
                self._bytes -= self._kept.pop(next(iter(self._kept)))[1]

    def snapshot(self) -> dict[str, Sequence[Run]]:
        with self._lock:
            return {request_id: runs for request_id, (runs, _) in self._kept.items()}


def _held_bytes(run: Run) -> int:
    visuals = [span.visual for span in run.prompt.spans]
    logprobs = sum(len(done.tokens) for done in run.completions) * (1 + (run.params.logprobs or 0))
    return (
        sum(visual.nbytes for visual in visuals) + _TOKEN_BYTES * len(run.prompt) + _LOGPROB_BYTES * logprobs
    )
