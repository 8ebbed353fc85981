"""The part of an axis that one rank holds."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class ShardRange:
    """`stop` may lie past `total`. A dense projection holds zeros there."""

    start: int
    stop: int
    total: int

    @classmethod
    def of(cls, size: int | ShardRange) -> ShardRange:
        """A plain size is held whole."""
        return size if isinstance(size, ShardRange) else cls(0, size, size)

    @classmethod
    def aligned(cls, size: int) -> ShardRange:
        """Padded so that half-precision rows are multiples of 16 bytes, as cuBLAS's fastest kernels need."""
        return cls(0, size + -size % 8, size)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def held(self) -> slice:
        return slice(self.start, self.stop)

    def __mul__(self, factor: int) -> ShardRange:
        return ShardRange(self.start * factor, self.stop * factor, self.total * factor)
