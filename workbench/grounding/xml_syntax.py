"""Regions in XML and HTML: Qwen2.5-VL's points, and the layout of a parsed document."""

import html
import re
from collections.abc import Iterator

from workbench.grounding.lists import NUMBER, read_numbers
from workbench.grounding.placement import Found

# <points x1="745" y1="389" alt="pin">pin</points>, or <point>745 389</point>
_POINTS = re.compile(r"<points?(\s[^<>]*+)?>([^<]*+)")
_XY = re.compile(rf"""\bx(\d*+)=["']({NUMBER.pattern})["']\s++y\1=["']({NUMBER.pattern})["']""")
# <h1 data-bbox="28 14 196 28">Menu</h1>
_ELEMENT = re.compile(r"""<(\w++)[^<>]*?\sdata-bbox=["']([^"'<>]*+)(["'])?[^<>]*+>?""")
_TAG = re.compile(r"<[^<>]*+>?")
# <!-- Table (28, 14, 196, 90) -->, in Qwen3-VL's Markdown
_COMMENT = re.compile(r"<!--\s*+(\w++)\s*+\(([^()<>]*+)\)\s*+-->")
_LONGEST_LABEL = 2000


def read_xml(text: str) -> Iterator[Found]:
    for tag in _POINTS.finditer(text):
        label = tag[2].strip()
        if tag[1]:
            for xy in _XY.finditer(text, *tag.span(1)):
                yield Found(label, [(float(xy[2]), float(xy[3]))], (xy.start(2), xy.end(3)), named_axes=True)
        elif (point := read_numbers(text, *tag.span(2), 2, "a point")) and not point.problem:
            yield point if tag.end() < len(text) else point._replace(problem="cut off")

    elements = list(_ELEMENT.finditer(text))
    for tag, stop in zip(elements, [*(tag.start() for tag in elements[1:]), len(text)]):
        if box := read_numbers(text, *tag.span(2), 4, "data-bbox"):
            is_empty = tag[1] == "img" or tag[0].endswith("/>")
            content = "" if is_empty else text[tag.end() : stop].partition(f"</{tag[1]}>")[0]
            label = html.unescape(" ".join(_TAG.sub(" ", content).split())[:_LONGEST_LABEL])
            yield box._replace(label=label, problem=box.problem if tag[3] else "cut off")

    for comment in _COMMENT.finditer(text):
        if (box := read_numbers(text, *comment.span(2), 4, "a box")) and not box.problem:
            yield box._replace(label=comment[1])
