"""What a caller asks for, and what a checkpoint allows."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from workbench.checks import check_bool, check_int, check_names, check_number
from workbench.errors import InputError, unknown_name

_AREAS = ("min_pixels", "max_pixels", "total_pixels")
_SIDES = ("resized_height", "resized_width")
_COUNTS = ("nframes", "min_frames", "max_frames")
_RANGES = (("min_pixels", "max_pixels"), ("min_frames", "max_frames"))
_CHOICES = {"backend": ("pyav", "decord"), "detail": ("low",)}
# Two ways to say the same thing: a caller who uses one cancels the defaults of the other.
_RIVALS = ((("nframes",), ("fps", "min_frames", "max_frames")), (_SIDES, (*_AREAS, "detail")))
_LARGEST = 10**15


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


@dataclass(frozen=True)
class MediaOptions:
    """How to size and sample one picture or video. None leaves the default. See docs/media.md."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    total_pixels: int | None = None
    resized_height: int | None = None
    resized_width: int | None = None
    fps: float | None = None
    nframes: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    video_start: float | None = None
    video_end: float | None = None
    backend: str | None = None
    do_image_splitting: bool | None = None
    detail: str | None = None

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            object.__setattr__(self, name, _checked(name, value))
        given = self.given()
        if self.fps is not None and self.nframes is not None:
            raise InputError(f"fps={self.fps} and nframes={self.nframes} both set the frame count: give one.")
        if (self.resized_height is None) != (self.resized_width is None):
            raise InputError("resized_height and resized_width go together: give both, or use max_pixels.")
        for low, high in (*_RANGES, ("min_frames", "nframes"), ("nframes", "max_frames")):
            if low in given and high in given and given[low] > given[high]:
                raise InputError(f"{low}={given[low]} is above {high}={given[high]}: change one of them.")
        if self.video_end is not None and self.video_end <= (self.video_start or 0):
            raise InputError(f"video_end={self.video_end}: give a time after {self.video_start or 0} s.")

    @classmethod
    def parse(cls, settings: Mapping[str, Any] | None) -> "MediaOptions":
        if settings is None:
            return cls()
        if not isinstance(settings, Mapping):
            raise InputError(f"Media settings must be a dict, not a {type(settings).__name__}.")
        check_names("media setting", settings, (field.name for field in fields(cls)))
        return cls(**settings)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, defaults: "MediaOptions") -> "MediaOptions":
        """These options, with `defaults` filling the gaps and giving way where they conflict."""
        own, merged = self.given(), defaults.given()
        for first, second in _RIVALS:
            for used, cancelled in ((first, second), (second, first)):
                if own.keys() & used:
                    merged = {name: value for name, value in merged.items() if name not in cancelled}
        merged |= own
        for low, high in _RANGES:
            if low in merged and high in merged and merged[low] > merged[high]:
                merged[low] = merged[high] = own[low] if low in own else own[high]
        return MediaOptions(**merged)


def _checked(name: str, value: Any) -> Any:
    if name in _AREAS:
        # Areas are often computed, as in 0.9 * 128000 * 28 * 28.
        return int(check_number(name, value, 0 if name == "min_pixels" else 1, _LARGEST))
    if name in _SIDES + _COUNTS:
        return check_int(name, value, 1, _LARGEST)
    if name in _CHOICES:
        if value not in _CHOICES[name]:
            raise unknown_name(name, value, _CHOICES[name])
        return value
    if name == "do_image_splitting":
        return check_bool(name, value)
    return check_number(name, value, 1e-6 if name == "fps" else 0, _LARGEST)
