"""Paint over part of a picture or video, on a copy."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image, ImageColor, ImageStat

from workbench.checks import check_int
from workbench.errors import InputError
from workbench.grounding.regions import XYXY
from workbench.inspect.edits.targets import EditTarget
from workbench.inspect.selection import plain, select
from workbench.media import MediaOptions
from workbench.models.family import Family
from workbench.prompt import Visual
from workbench.runtime.query import Source

Fill = tuple[int, ...] | None  # None is the picture's mean colour


class Painted(Source):
    """Another source with some boxes filled.

    A picture is painted before it is resized. A video is resized as it is decoded, so it is painted after.
    """

    def __init__(self, clean: Source, boxes: Sequence[tuple[EditTarget, Fill]]) -> None:
        super().__init__(clean.kind, None, clean.presized)
        self.clean, self._boxes = clean, boxes

    def picture(self, colour_profile: str) -> Image.Image:
        return self.paint(self.clean.picture(colour_profile))

    def paint(self, original: Image.Image) -> Image.Image:
        picture, mean = original.copy(), tuple(map(round, ImageStat.Stat(original).mean))
        for target, fill in self._boxes:
            select("frames", target.frames, 1)
            picture.paste(fill or mean, _outwards(target.box, (1, 1), picture.size))
        return picture

    def fit(self, family: Family, options: MediaOptions, max_tokens: int) -> Visual:
        if self.kind == "image":
            return super().fit(family, options, max_tokens)
        visual = self.clean.fit(family, options, max_tokens)
        (_, height, width, _), steps = visual.pixels.shape, visual.views[0].frames
        scale = width / visual.extent[0], height / visual.extent[1]
        pixels, mean = visual.pixels.copy(), visual.pixels.mean((0, 1, 2)).round()
        for target, fill in self._boxes:
            x1, y1, x2, y2 = _outwards(target.box, scale, (width, height))
            step_of_frame = np.arange(len(pixels)) // (len(pixels) // steps)
            pixels[np.isin(step_of_frame, select("frames", target.frames, steps)), y1:y2, x1:x2] = (
                fill or mean
            )
        return replace(visual, pixels=pixels)


def read_fill(fill: Any) -> Fill:
    fill = plain(fill)
    if isinstance(fill, list | tuple) and len(fill) == 3:
        return tuple(check_int("fill", level, 0, 255) for level in fill)
    try:
        if isinstance(fill, str):
            return None if fill == "mean" else ImageColor.getrgb(fill)[:3]
    except ValueError:
        pass
    raise InputError(f"fill={fill!r}: give 'mean', a colour's name, or (red, green, blue) from 0 to 255.")


def _outwards(
    box: XYXY | None, scale: tuple[float, float], size: tuple[int, int]
) -> tuple[int, int, int, int]:
    """Every pixel that the scaled box touches."""
    assert box is not None
    x1, y1, x2, y2 = np.clip(np.multiply(box, scale * 2), 0, size * 2).round(6)
    return math.floor(x1), math.floor(y1), math.ceil(x2), math.ceil(y2)
