"""What a caller asks for, and what a checkpoint allows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from workbench import checks
from workbench.checks import SWITCH, Kind, PanelBox, check_int, check_number, choice, number, setting, whole
from workbench.errors import InputError

_AREAS = ("min_pixels", "max_pixels", "total_pixels")
_SIDES = ("resized_height", "resized_width")
_RANGES = (("min_pixels", "max_pixels"), ("min_frames", "max_frames"))
# Two ways to say the same thing: a caller who uses one cancels the defaults of the other.
_RIVALS = ((("nframes",), ("fps", "min_frames", "max_frames")), (_SIDES, (*_AREAS, "detail")))
_LARGEST = 10**15
_COUNT, _SECONDS = whole(1, _LARGEST), number(0, _LARGEST)


def _area(low: int) -> Kind:
    # Areas are often computed, as in 0.9 * 128000 * 28 * 28.
    return Kind(checks.pixels, lambda name, value: int(check_number(name, value, low, _LARGEST)))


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

    min_pixels: int | None = setting(None, _area(0), "the least area of a picture or frame")
    max_pixels: int | None = setting(
        None,
        _area(1),
        "the greatest area of a picture or frame, as in 256*28*28",
        box=PanelBox("Pixel budget", "an area, such as 256*28*28 or 640x480", "default"),
    )
    total_pixels: int | None = setting(None, _area(1), "the pixel budget of a whole video")
    resized_height: int | None = setting(None, _COUNT, "the height to resize to, in place of an area")
    resized_width: int | None = setting(None, _COUNT, "the width to resize to")
    fps: float | None = setting(
        None,
        number(1e-6, _LARGEST),
        "video frames to take each second",
        box=PanelBox("Video fps", "a number, such as 2", "default"),
    )
    nframes: int | None = setting(None, _COUNT, "video frames to take in all")
    min_frames: int | None = setting(None, _COUNT, "the fewest frames that fps may give")
    max_frames: int | None = setting(None, _COUNT, "the most frames that fps may give")
    video_start: float | None = setting(None, _SECONDS, "where to start in a video, in seconds")
    video_end: float | None = setting(None, _SECONDS, "where to end in a video, in seconds")
    backend: str | None = setting(None, choice("pyav", "decord"), "the video reader: pyav or decord")
    do_image_splitting: bool | None = setting(None, SWITCH, "cut pictures into tiles (SmolVLM)")
    detail: str | None = setting(None, choice("low"), "low limits the area to 512x512")

    def __post_init__(self) -> None:
        checks.check_settings(self)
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
        checks.check_names("media setting", settings, MEDIA_NAMES)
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


MEDIA_NAMES = tuple(checks.declared(MediaOptions))
