"""The box syntax of Qwen2.5-VL and Qwen3-VL: JSON objects with "bbox_2d" or "point_2d", and a "label".

Answers come in code fences, among prose, in Python's quotes or cut short, so this scans for keys instead of
asking for a valid document.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from workbench.grounding.placement import Found, place
from workbench.grounding.regions import Box, Point

_NUMBERS_IN = {"bbox_2d": 4, "bbox": 4, "point_2d": 2}
_LABEL_KEYS = ("label", "text_content", "name")  # the first that an object has
_STRING = r""""(?:[^"\\\n]|\\.){0,2000}+"|'(?:[^'\\\n]|\\.){0,2000}+'"""
_LIST = r"\[(?:[^\[\]{}:]|\[[^\[\]{}:]*+\]?)*+\]?"
_TOKEN = re.compile(rf"""[{{}}]|["'](?P<key>\w+)["']\s*:\s*(?:(?P<text>{_STRING})|(?P<list>{_LIST}))""")
_INNER_LIST = re.compile(r"\[([^\[\]]*+)(\]|\Z)")
_NUMBER = re.compile(r"(?<!\w)-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
# Qwen2.5-VL can also point in XML: <points x1="745" y1="389" alt="pin">pin</points>.
_XML_POINTS = re.compile(r"<points?\s([^<>]*+)>([^<]*+)")
_XML_XY = re.compile(rf'\bx(\d*)="({_NUMBER.pattern})"\s+y\1="({_NUMBER.pattern})"')


@dataclass
class _Object:
    texts: dict[str, str] = field(default_factory=dict)
    regions: list[Found] = field(default_factory=list)

    def labelled(self) -> list[Found]:
        label = next((self.texts[key] for key in _LABEL_KEYS if key in self.texts), "")
        return [region._replace(label=label) for region in self.regions]


def parse_json(text: str, scale: tuple[float, float], size: tuple[int, int]) -> list[Box | Point]:
    """The boxes and points of an answer, in order. No text makes it raise.

    `scale` and `size` are as for `parse_tagged`. A list with at least one whole corner is returned, with
    `problem` set if it is cut off or has the wrong count. A label that is cut off is left empty.
    """
    found = sorted([*_read_objects(text), *_read_xml(text)], key=lambda region: region.span)
    return [place(f.label, f.corners, f.span, scale, size, f.problem) for f in found]


def _read_objects(text: str) -> Iterator[Found]:
    unclosed = [_Object()]
    for token in _TOKEN.finditer(text):
        if token[0] == "{":
            unclosed.append(_Object())
        elif token[0] == "}":
            yield from unclosed.pop().labelled()
            unclosed = unclosed or [_Object()]
        elif token["text"]:
            unclosed[-1].texts[token["key"]] = _unquoted(token["text"])
        elif token["key"] in _NUMBERS_IN:
            unclosed[-1].regions += _read_lists(token["key"], text, *token.span("list"))
    for entry in unclosed:
        yield from entry.labelled()


def _read_lists(key: str, text: str, start: int, stop: int) -> Iterator[Found]:
    """One list of numbers, or a list of them."""
    wanted = _NUMBERS_IN[key]
    for inner in _INNER_LIST.finditer(text, start, stop):
        numbers = list(_NUMBER.finditer(text, *inner.span(1)))
        values = [float(number[0]) for number in numbers[:wanted]]
        if len(values) < 2:
            continue
        problem = None
        if not inner[2]:
            problem = "cut off"
        elif len(numbers) != wanted:
            problem = f"{key} with {len(numbers)} numbers"
        elif _NUMBER.sub("", inner[1]).strip(" \t\r\n,\"'"):
            problem = "stray text among the corners"
        span = numbers[0].start(), numbers[-1].end()
        yield Found("", list(zip(values[::2], values[1::2])), span, problem)


def _read_xml(text: str) -> Iterator[Found]:
    for tag in _XML_POINTS.finditer(text):
        for xy in _XML_XY.finditer(text, *tag.span(1)):
            yield Found(tag[2].strip(), [(float(xy[2]), float(xy[3]))], (xy.start(2), xy.end(3)))


def _unquoted(string: str) -> str:
    try:
        # An escape can spell half a surrogate pair, which nothing downstream could encode.
        return json.loads(string, strict=False).encode(errors="replace").decode()
    except ValueError:
        return string[1:-1]
