"""Turn tokens into text as they come, and watch for stop strings."""

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Holds back half a character, and any ending that may yet grow into a stop string."""

    def __init__(self, stops: Sequence[str] = (), keep_stop: bool = False) -> None:
        self.text = ""
        self.stopped_by: str | None = None
        self._stops, self._keep_stop = stops, keep_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._released = 0

    def add(self, data: bytes, may_stop: bool = True) -> str:
        """Take one token's bytes, and return the text that is now settled."""
        before = len(self.text)
        self.text += self._decoder.decode(data)
        if not self._stops or (may_stop and self._cut_at_stop(before)):
            return self._release(len(self.text))
        # Only what is still held can begin a stop string, so a long one costs no more than a short one.
        held = self.text[self._released :]
        unsettled = (
            size
            for stop in self._stops
            for size in range(1, min(len(stop), len(held) + 1))
            if held.endswith(stop[:size])
        )
        return self._release(len(self.text) - max(unsettled, default=0))

    def flush(self) -> str:
        """The rest, once no more tokens will come."""
        if self.stopped_by is None:
            self.text += self._decoder.decode(b"", final=True)
        return self._release(len(self.text))

    def _cut_at_stop(self, before: int) -> bool:
        hits = [(self.text.find(stop, max(0, before - len(stop) + 1)), stop) for stop in self._stops]
        cuts = ((at + len(stop) if self._keep_stop else at, stop) for at, stop in hits if at >= 0)
        hit = min(cuts, default=None)
        if hit is not None:
            self.text, self.stopped_by = self.text[: hit[0]], hit[1]
        return hit is not None

    def _release(self, stop: int) -> str:
        piece = self.text[self._released : stop]
        self._released += len(piece)
        return piece
