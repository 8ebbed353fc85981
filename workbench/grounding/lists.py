"""Numbers in brackets: the values of JSON keys, and answers that consist of nothing else."""

import re
from collections.abc import Iterator

from workbench.grounding.placement import Found

NUMBER = re.compile(r"(?<![0-9A-Za-z_])-?(?:[0-9]++(?:\.[0-9]++)?+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?+")
_GROUP = re.compile(r"[\[(]([^\[\]()]*+)([\])]|\Z)")
# A list stands alone if it fills the answer, a code fence or a pair of answer tags.
_ALONE = re.compile(
    r"(?:\A|<answer>|```(?:json)?)\s*+([\[(][-0-9.,;\s\[\]()]*+)(?:\Z|</answer>|```|(?:<\|\w++\|>\s*+)++\Z)"
)


def read_lists(text: str) -> Iterator[Found]:
    """Lists of two or four numbers with no words around them. In a sentence they could be anything."""
    for alone in _ALONE.finditer(text):
        found = list(read_groups(text, *alone.span(1), wanted=None))
        if all(region.problem in (None, "cut off") for region in found):
            is_box = len(found) == 2 and alone[1].count("(") == 2
            yield from join_corners(found) if is_box else found


def read_groups(
    text: str, start: int, stop: int, wanted: int | None, name: str = "a list"
) -> Iterator[Found]:
    """A region for each innermost list that has a whole corner. `wanted` is 2, 4, or None for either."""
    for group in _GROUP.finditer(text, start, stop):
        if region := read_numbers(text, *group.span(1), wanted, name):
            yield region if group[2] else region._replace(problem="cut off")


def read_numbers(text: str, start: int, stop: int, wanted: int | None, name: str) -> Found | None:
    """The region that these characters spell, if they hold a whole corner."""
    numbers = list(NUMBER.finditer(text, start, stop))
    wanted = wanted or (2 if len(numbers) < 4 else 4)
    values = [float(number[0]) for number in numbers[:wanted]]
    if len(values) < 2:
        return None
    problem = None
    if len(numbers) != wanted:
        problem = f"{name} with {len(numbers)} numbers"
    elif NUMBER.sub("", text[start:stop]).strip(" \t\r\n,，\"'"):
        problem = "stray text among the corners"
    return Found("", list(zip(values[::2], values[1::2])), (numbers[0].start(), numbers[-1].end()), problem)


def join_corners(found: list[Found]) -> list[Found]:
    """Two lone corners as one box. Anything else is returned as it is."""
    if [len(region.corners) for region in found] != [1, 1] or any(region.problem for region in found):
        return found
    first, second = found
    return [Found("", first.corners + second.corners, (first.span[0], second.span[1]))]
