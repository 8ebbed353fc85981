"""Regions in JSON: objects with a key such as "bbox_2d" or "point_2d", a label, and perhaps a time.

Answers come in code fences, among prose, in Python's quotes, with repeated keys or cut short, so this scans
for keys instead of asking for a valid document.
"""

from __future__ import annotations

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from workbench.grounding.lists import NUMBER, join_corners, read_groups, read_numbers
from workbench.grounding.placement import Found

# How many numbers each key takes. None is a point's two or a box's four.
_NUMBERS_IN: dict[str, int | None] = {
    **dict.fromkeys(("bbox_2d", "bbox2d", "bbox", "bboxes", "box_2d", "box", "boxes", "bounding_box"), 4),
    **dict.fromkeys(("point_2d", "point", "coordinate2", "start_coordinate", "end_coordinate"), 2),
    **dict.fromkeys(("coordinate", "coordinates", "points"), None),
}
# Of each, the first that an object has.
_LABEL_KEYS = (
    "label",
    "text_content",
    "object_name",
    "name",
    "object",
    "category",
    "class",
    "action",
    "text",
)
_TIME_KEYS = ("time", "timestamp")

_STRING = r""""(?:[^"\\\n]|\\.){0,2000}+"|'(?:[^'\\\n]|\\.){0,2000}+'"""
_LIST = r"\[(?:[^\[\]{}:]|\[[^\[\]{}:]*+\]?)*+\]?|\([^(){}:]*+\)?"
_VALUE = rf"(?P<text>{_STRING})|(?P<list>{_LIST})|(?P<number>{NUMBER.pattern})(?!\Z)"
_TOKEN = re.compile(rf"""[{{}}]|["'](?P<key>\w++)["']\s*+:\s*+(?:{_VALUE})""")
_TIME = re.compile(r"<?((?:[0-9]{1,9}:){0,2}[0-9]{1,9}(?:\.[0-9]++)?) ?(?:s|secs?|seconds?)?>?")


@dataclass
class _Object:
    start: int = 0
    parent: _Object | None = None
    values: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # with their places in the text
    regions: list[Found] = field(default_factory=list)
    region_keys: set[str] = field(default_factory=set)
    repeats: bool = False  # whether a region's key comes twice
    inherited: dict[Sequence[str], str | None] = field(default_factory=dict)

    def value(self, keys: Sequence[str], place: int) -> str | None:
        """The value that goes with the region at `place`.

        A repeated key comes before each of its regions or after each, and its first use shows which.
        """
        values = next((self.values[key] for key in keys if key in self.values), None)
        if values is None:
            return self.inherited.get(keys)
        if len(values) == 1 and not self.repeats:
            return values[0][1]
        leads = not self.regions or values[0][0] < self.regions[0].span[0]
        index = bisect_left(values, (place, "")) - leads
        return values[index][1] if 0 <= index < len(values) else None


def read_json(text: str) -> Iterator[Found]:
    """A list with a whole corner counts, with `problem` set if it is cut off or has the wrong length."""
    for entry in _scan(text):
        if entry.parent:
            entry.inherited = {
                keys: entry.parent.value(keys, entry.start) for keys in (_LABEL_KEYS, _TIME_KEYS)
            }
        for region in entry.regions:
            label, time = (entry.value(keys, region.span[0]) for keys in (_LABEL_KEYS, _TIME_KEYS))
            seconds = None if time is None else _seconds(time)
            problem = "its time is not in seconds" if time and seconds is None else None
            yield region._replace(label=label or "", time=seconds, problem=region.problem or problem)


def _scan(text: str) -> list[_Object]:
    """Every object, each after the one that holds it. The first has the keys that stand outside braces."""
    objects = [outside := _Object()]
    entry = outside
    for token in _TOKEN.finditer(text):
        if token[0] == "{":
            objects.append(entry := _Object(token.start(), None if entry is outside else entry))
        elif token[0] == "}":
            entry = entry.parent or outside
        elif (key := token["key"].lower()) in _NUMBERS_IN:
            entry.regions += _regions(key, text, *token.span(token.lastgroup or 0))
            entry.repeats |= key in entry.region_keys
            entry.region_keys.add(key)
        elif token["text"] or (token["number"] and key in (*_TIME_KEYS, "label")):
            value = token["number"] or _unquoted(token["text"])
            entry.values.setdefault(key, []).append((token.start(), value))
    return objects


def _regions(key: str, text: str, start: int, stop: int) -> list[Found]:
    """From a list of numbers, a list of lists, or either of them in a string."""
    wanted = _NUMBERS_IN[key]
    if wanted == 4:
        corners = list(read_groups(text, start, stop, 2))
        if len(corners) == 2 and len(box := join_corners(corners)) == 1:
            return box
    found = list(read_groups(text, start, stop, wanted, key))
    if text[start] in "\"'":
        if not found and (plain := read_numbers(text, start, stop, wanted, key)):
            found = [plain]
        return [region for region in found if not region.problem]
    # "points" can also be a polygon, or the scores of a game.
    return [
        region for region in found if key != "points" or (len(region.corners) == 1 and not region.problem)
    ]


def _seconds(time: str) -> float | None:
    """From "1.5", "1.5 seconds" or "00:01.5"."""
    if len(time) > 50 or not (match := _TIME.fullmatch(time.strip())):
        return None
    return sum(float(part) * 60**power for power, part in enumerate(reversed(match[1].split(":"))))


def _unquoted(string: str) -> str:
    try:
        # An escape can spell half a surrogate pair, which nothing downstream could encode.
        return json.loads(string, strict=False).encode(errors="replace").decode()
    except ValueError:
        return string[1:-1]
