"""The box syntax of Qwen2-VL and Qwen-VL-Chat: a label, then corners written as (x,y),(x,y)."""

import re
from collections.abc import Iterator

from workbench.grounding.lists import read_groups
from workbench.grounding.placement import Found
from workbench.grounding.regions import XY

_MARKER = re.compile(r"<\|\w+\|>|</?(?:ref|box|quad|answer)>")
_HALF_MARKER = re.compile(r"<[/|]?\w*\|?\Z")  # streamed text can end inside a marker
_OPENERS = {
    "<|object_ref_start|>": "ref",
    "<|box_start|>": "box",
    "<|quad_start|>": "quad",
    "<ref>": "ref",
    "<box>": "box",
    "<quad>": "quad",
}
_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?"
_CORNER = re.compile(rf"\(\s*({_NUMBER})\s*,\s*({_NUMBER})\s*\)")
_CORNERS = re.compile(rf"{_CORNER.pattern}(?:\s*,\s*{_CORNER.pattern})*")
# With its markers skipped, a box must be spelled as the models do: no signs or decimals.
_BARE_CORNER = r"\([0-9]{1,4}, ?[0-9]{1,4}\)"
_BARE_CORNERS = re.compile(rf"{_BARE_CORNER}(?:, ?{_BARE_CORNER})*")
_UNFINISHED = re.compile(r", ?(?:\(|\Z)")
_CLAUSE_END = re.compile(r"[\n。！？；：]|[.!?;:]\s")
_SEPARATORS = " \t\r\n,.;:，。；：、"


def read_tagged(text: str) -> Iterator[Found]:
    """The boxes, quads and points of an answer, in order.

    Between box or quad markers, whatever has a whole corner is returned, with `problem` set if it is
    malformed; a box cut off after one corner is thus a flagged Point. In text with no grounding markers,
    only pairs of corners that touch the word before them, or stand at the start of a line, count. The
    label is then the clause before them, since nothing says where it began.
    """
    marked = any(opener in text for opener in _OPENERS)
    return _read_marked(text) if marked else _read_bare(text)


def _read_marked(text: str) -> Iterator[Found]:
    markers = list(_MARKER.finditer(text))
    stops = [marker.start() for marker in markers[1:]] + [len(text)]
    label = ""
    for marker, stop in zip(markers, stops):
        kind, body = _OPENERS.get(marker[0]), text[marker.end() : stop]
        if kind == "ref":
            label = body.strip()
        elif kind:
            yield from _read_body(label, kind, text, marker.end(), stop)
        elif body.strip(_SEPARATORS):
            label = ""  # Prose has come between, so the next box is not this label's.


def _read_body(label: str, kind: str, text: str, start: int, stop: int) -> Iterator[Found]:
    """What lies between an opening marker and the next marker."""
    runs = list(_CORNERS.finditer(text, start, stop))
    if not runs:
        lists = list(read_groups(text, start, stop, 4)) if kind == "box" else []
        if lists and lists[0].problem is None:
            yield from (box._replace(label=label) for box in lists)
            return
        numbers = list(re.compile(_NUMBER).finditer(text, start, stop))
        if len(numbers) in (4, 8):
            values = [float(number[0]) for number in numbers]
            span = numbers[0].start(), numbers[-1].end()
            yield Found(label, list(zip(values[::2], values[1::2])), span, "not written as (x,y) corners")
        return
    corners = [corner for run in runs for corner in _corners(run[0])]
    span = runs[0].start(), runs[-1].end()
    stray = _CORNERS.sub("", _HALF_MARKER.sub("", text[start:stop])).strip()
    is_cut = stop == len(text)
    if kind == "box" and len(corners) > 2 and (is_cut or len(corners) % 2 == 0) and not _is_quad(corners):
        *boxes, last = _in_pairs(label, text, *span)
        if is_cut and len(last.corners) == 1:
            last = last._replace(problem="cut off")
        elif stray and not is_cut:
            last = last._replace(problem="stray text among the corners")
        yield from (*boxes, last)
        return
    problem = None
    if is_cut and (stray or len(corners) < (4 if kind == "quad" else 2)):
        problem = "cut off"
    elif len(corners) not in ((4,) if kind == "quad" else (1, 2)):
        problem = f"a {kind} with {len(corners)} corner{'s' * (len(corners) > 1)}"
    elif stray:
        problem = "stray text among the corners"
    yield Found(label, corners, span, problem)


def _read_bare(text: str) -> Iterator[Found]:
    label, done = "", 0
    for run in _BARE_CORNERS.finditer(text):
        before, corners = text[done : run.start()], _corners(run[0])
        done = run.end()
        words = before.strip(_SEPARATORS)
        spaced = bool(words) and before[-1] in " \t=:：[{(\"'"
        is_boxes = len(corners) % 2 == 0 and (len(corners) == 2 or _are_boxes(corners))
        in_brackets = before.endswith(("[", "("))
        if spaced or in_brackets or _UNFINISHED.match(text, done) or not (is_boxes or len(corners) == 4):
            label = ""
            continue
        if words:
            clause = _CLAUSE_END.split(_MARKER.sub("\n", before))[-1]
            label = clause.strip(_SEPARATORS)
        yield from _in_pairs(label, text, *run.span()) if is_boxes else [Found(label, corners, run.span())]


def _in_pairs(label: str, text: str, start: int, stop: int) -> Iterator[Found]:
    """Each two corners as a box, and an odd one as a point."""
    matches = list(_CORNER.finditer(text, start, stop))
    for index in range(0, len(matches), 2):
        pair = matches[index : index + 2]
        yield Found(label, [(float(xy[1]), float(xy[2])) for xy in pair], (pair[0].start(), pair[-1].end()))


def _are_boxes(corners: list[XY]) -> bool:
    """Whether each pair runs from top left to bottom right. Opposite sides of a quad run opposite ways."""
    return all(x1 < x2 and y1 < y2 for (x1, y1), (x2, y2) in zip(corners[::2], corners[1::2]))


def _is_quad(corners: list[XY]) -> bool:
    """Whether they are four corners that go round a convex shape."""
    if len(corners) != 4 or _are_boxes(corners):
        return False
    triples = zip(corners, corners[1:] + corners, corners[2:] + corners)
    turns = [(b[0] - a[0]) * (c[1] - b[1]) - (b[1] - a[1]) * (c[0] - b[0]) for a, b, c in triples]
    return min(turns) > 0 or max(turns) < 0


def _corners(run: str) -> list[XY]:
    return [(float(x), float(y)) for x, y in _CORNER.findall(run)]
