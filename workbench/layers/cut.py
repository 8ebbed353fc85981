"""The part of an axis that one rank holds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Cut:
    start: int
    stop: int
    total: int

    @classmethod
    def of(cls, size: int | Cut) -> Cut:
        """A plain size is held whole."""
        return size if isinstance(size, Cut) else cls(0, size, size)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def held(self) -> slice:
        return slice(self.start, self.stop)

    def __mul__(self, factor: int) -> Cut:
        return Cut(self.start * factor, self.stop * factor, self.total * factor)
