"""What one picture or video may cost. Each limit is an environment variable, read when it is used."""

import math
import os
from dataclasses import dataclass
from typing import Any

from workbench.errors import InputError


@dataclass(frozen=True)
class Limit:
    variable: str
    default: int
    unit: str

    @property
    def value(self) -> float:
        text = os.environ.get(self.variable)
        if not text:
            return self.default
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not 0 < number < math.inf:
            raise InputError(f"{self.variable}={text!r}: give a positive number of {self.unit}.")
        return number

    def check(self, name: str, amount: int, remedy: str) -> None:
        if amount > self.value:
            raise self.refusal(f"{name} needs {amount:,} {self.unit}", remedy)

    def refusal(self, cause: str, remedy: str) -> InputError:
        return InputError(
            f"{cause}; the limit is {self.value:,.15g} {self.unit}. "
            f"{remedy}, or raise the environment variable {self.variable}."
        )


FILE_BYTES = Limit("WORKBENCH_MAX_FILE_BYTES", 64 << 30, "bytes")
DOWNLOAD_BYTES = Limit("WORKBENCH_MAX_DOWNLOAD_BYTES", 2 << 30, "bytes")
DOWNLOAD_SECONDS = Limit("WORKBENCH_MAX_DOWNLOAD_SECONDS", 120, "seconds")
PIXELS = Limit("WORKBENCH_MAX_PIXELS", 256_000_000, "pixels")
FRAMES = Limit("WORKBENCH_MAX_FRAMES", 16_384, "frames")
SOURCE_FRAMES = Limit("WORKBENCH_MAX_SOURCE_FRAMES", 5_000_000, "frames")
VIDEO_BYTES = Limit("WORKBENCH_MAX_VIDEO_BYTES", 6 << 30, "bytes")
# Far beyond any use, and far from where Python can no longer print, copy or save a value.
_DEEPEST = 100


def check_pixels(name: str, size: tuple[int, int], remedy: str = "Scale it down") -> None:
    width, height = size
    if width < 1 or height < 1:
        raise InputError(f"{name} is {width}x{height}: it has no pixels. Check how it was cropped.")
    PIXELS.check(f"{name}, at {width}x{height},", width * height, remedy)


def check_held_bytes(name: str, count: int) -> None:
    """For a file that is held in memory, not read from disk."""
    FILE_BYTES.check(name, count, "Use a smaller file")
    DOWNLOAD_BYTES.check(name, count, "Save it to disk and pass its path")


def check_nesting(name: str, value: Any) -> None:
    """Level by level, so that neither depth nor a list that holds itself can overflow the stack."""
    level = [value]
    for _ in range(_DEEPEST):
        containers = {id(item): item for item in level if isinstance(item, (list, tuple, dict))}
        if not containers:
            return
        level = [
            item for one in containers.values() for item in (one.values() if isinstance(one, dict) else one)
        ]
    raise too_deep(name)


def too_deep(name: str) -> InputError:
    return InputError(f"{name} has lists or dicts nested {_DEEPEST} deep or more: flatten it.")
