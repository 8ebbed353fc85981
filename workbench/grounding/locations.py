"""PaliGemma's boxes: four location tokens, perhaps a mask's tokens, and then a label."""

import re
from collections.abc import Iterator

from workbench.grounding.placement import Found

_NUMBER = re.compile(r"<loc([0-9]{4})>")
_REGION = re.compile(r"((?:<loc[0-9]{4}>){2,4})(?:\s*+<seg[0-9]{3}>)*+([^;<\n]*+)")


def read_locations(text: str) -> Iterator[Found]:
    """The numbers are top, left, bottom and right. Fewer than four make a flagged point."""
    for match in _REGION.finditer(text):
        values = [float(number) for number in _NUMBER.findall(match[1])]
        corners = list(zip(values[1::2], values[::2]))
        problem = None if len(values) == 4 else "cut off"
        yield Found(match[2].strip(), corners, match.span(1), problem, named_axes=True)
