"""The part of an axis that one rank holds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Cut:
    """`stop` may lie past `total`. A dense projection holds zeros there."""

    start: int
    stop: int
    total: int

    @classmethod
    def of(cls, size: int | Cut) -> Cut:
        """A plain size is held whole."""
        return size if isinstance(size, Cut) else cls(0, size, size)

    @classmethod
    def aligned(cls, size: int) -> Cut:
        """Padded so that half-precision rows are multiples of 16 bytes, as cuBLAS's fastest kernels need."""
        return cls(0, size + -size % 8, size)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def held(self) -> slice:
        return slice(self.start, self.stop)

    def __mul__(self, factor: int) -> Cut:
        return Cut(self.start * factor, self.stop * factor, self.total * factor)
