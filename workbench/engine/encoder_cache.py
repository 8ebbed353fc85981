"""Picture features, kept by content."""

from __future__ import annotations

from collections import OrderedDict

from torch import Tensor


class EncoderCache:
    """Least recently used, bounded in bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()

    def get(self, digest: bytes) -> Tensor | None:
        if digest in self._features:
            self._features.move_to_end(digest)
        return self._features.get(digest)

    def put(self, digest: bytes, features: Tensor) -> None:
        if features.nbytes > self.limit:
            return
        self._features[digest] = features
        self.nbytes += features.nbytes
        while self.nbytes > self.limit:
            self.nbytes -= self._features.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        self._features.clear()
        self.nbytes = 0
