"""What a checkpoint allows."""

from dataclasses import dataclass

from workbench.checks import check_int, check_number


@dataclass(frozen=True)
class Budget:
    """A checkpoint's limits: the side of one token's cell, and a picture's least and greatest area."""

    factor: int
    min_pixels: int
    max_pixels: int

    def __post_init__(self) -> None:
        check_int("factor", self.factor, 1)
        check_number("min_pixels", self.min_pixels, 0)
        check_number("max_pixels", self.max_pixels, max(self.min_pixels, 1))
