"""Read the regions of an answer, in every form that we know, on one family's scale."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from workbench.grounding.json_syntax import read_json
from workbench.grounding.lists import read_lists
from workbench.grounding.locations import read_locations
from workbench.grounding.placement import Found, place
from workbench.grounding.reasoning import final_part
from workbench.grounding.regions import XY, Box, Point
from workbench.grounding.tagged import read_tagged
from workbench.grounding.unread import find_unread
from workbench.grounding.xml_syntax import read_xml

# Where two of these read the same characters, the earlier one wins.
_READERS = (read_json, read_xml, read_tagged, read_lists)


@dataclass(frozen=True)
class Coordinates:
    """What a family's numbers mean, whichever form they are written in."""

    steps: int | None = 1000  # along each axis; None if they are pixels of the picture as the model saw it
    y_first: bool = False  # for numbers that are not named x and y
    location_tokens: bool = False  # whether it writes them as <loc0123>

    def scale(self, extent: XY, seen: tuple[int, int]) -> XY:
        """Source pixels per unit. `extent` is the size, in source pixels, of what was resized to `seen`."""
        return extent[0] / (self.steps or seen[0]), extent[1] / (self.steps or seen[1])


class Reading(NamedTuple):
    regions: list[Box | Point]
    warning: str | None = None  # set if the answer holds coordinates that are not among the regions


def parse_regions(
    answer: str,
    scale: XY | None,
    size: tuple[int, int],
    *,
    y_first: bool = False,
    location_tokens: bool = False,
    start: str = "",
) -> Reading:
    """The boxes and points of an answer's final part, in order. No text makes it raise.

    `scale` is source pixels per model unit in x and y, or None for a model that has no box format. `size`
    is the original's width and height. `start` is the beginning of the answer that the prompt gave: it is
    read too, but spans count characters of `answer` alone.
    """
    text = final_part(start + answer)
    if text is None:
        drafted = _read(answer) or find_unread(answer, [])
        warning = "The answer ends before </think>, so its coordinates do not count: raise max_tokens."
        return Reading([], warning if drafted else None)

    found, shift = _read(text, location_tokens), len(answer) - len(text)
    unread = find_unread(text, [region.span for region in found])
    if scale is None:
        if not (unread := text[slice(*found[0].span)] if found else unread):
            return Reading([])
        return Reading([], _warning(unread, "This model has no box format, so their scale is unknown."))

    regions = []
    for region in found:
        corners = [(x, y) for y, x in region.corners] if y_first and not region.named_axes else region.corners
        span = max(0, region.span[0] + shift), max(0, region.span[1] + shift)
        regions.append(place(region._replace(corners=corners, span=span), scale, size))
    remedy = 'Ask for JSON with "bbox_2d" or "point_2d", or read them from the text.'
    return Reading(regions, unread and _warning(unread, remedy))


def _read(text: str, location_tokens: bool = False) -> list[Found]:
    taken, kept = bytearray(len(text)), []
    readers = (read_locations, *_READERS) if location_tokens else _READERS
    found: Iterable[Found] = (region for read in readers for region in read(text))
    for region in found:
        start, stop = region.span
        if taken.find(1, start, stop) < 0:
            taken[start:stop] = b"\1" * (stop - start)
            kept.append(region)
    return sorted(kept, key=lambda region: region.span)


def _warning(excerpt: str, advice: str) -> str:
    return f"The answer holds coordinates that were not read: {excerpt[:80]!r}. {advice}"
