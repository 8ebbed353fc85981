"""Boxes and points drawn on the frames of a video that their times name."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image

from workbench.grounding import Box, Point
from workbench.prompt import Visual
from workbench.viz.boxes import draw_boxes
from workbench.viz.sheet import contact_sheet


class MarkedFrame(NamedTuple):
    picture: Image.Image
    seconds: float
    regions: list[Box | Point]


def by_frame(regions: Sequence[Box | Point], times: Sequence[float] | None) -> dict[int, list[Box | Point]]:
    """The regions under the index of the nearest frame, in order. Those with no time go on the first.

    Empty for a picture, and where no region has a time.
    """
    if not times or all(region.time is None for region in regions):
        return {}
    frames: dict[int, list[Box | Point]] = {}
    for region in regions:
        gaps = [abs(time - (region.time or 0)) for time in times]
        frames.setdefault(gaps.index(min(gaps)), []).append(region)
    return dict(sorted(frames.items()))


def frame_of(visual: Visual, index: int) -> Image.Image:
    """One of the frames that the model saw, without any padding."""
    frame = Image.fromarray(visual.pixels[index])
    width, height = (round(s * a / b) for s, a, b in zip(frame.size, visual.source_size, visual.extent))
    return frame.crop((0, 0, width, height))


def draw_regions(picture: Image.Image, size: tuple[int, int], regions: Sequence[Box | Point]) -> Image.Image:
    """The picture at the original's `size`, with the regions on it."""
    boxes = [region for region in regions if isinstance(region, Box)]
    points = [region for region in regions if isinstance(region, Point)]
    return draw_boxes(picture.resize(size, Image.Resampling.LANCZOS), boxes, points)


def draw_frames(frames: Sequence[MarkedFrame], size: tuple[int, int]) -> Image.Image:
    """One frame at the original's size, or a sheet of several with their times."""
    drawn = [draw_regions(frame.picture, size, frame.regions) for frame in frames]
    return (
        drawn[0] if len(drawn) == 1 else contact_sheet(drawn, [f"{frame.seconds:.2f} s" for frame in frames])
    )
