"""The box syntax of Qwen2-VL and Qwen-VL-Chat: a label, then corners written as (x,y),(x,y)."""

import re
from collections.abc import Iterator

from workbench.grounding.placement import Found, place
from workbench.grounding.regions import XY, Box, Point

_MARKER = re.compile(r"<\|\w+\|>|</?(?:ref|box|quad)>")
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
# With its markers skipped, a box must be spelled exactly as the models do: no spaces, signs or decimals.
_BARE_CORNER = r"\([0-9]{1,4},[0-9]{1,4}\)"
_BARE_CORNERS = re.compile(rf"{_BARE_CORNER}(?:,{_BARE_CORNER})*")
_CLAUSE_END = re.compile(r"[\n。！？；：]|[.!?;:]\s")
_SEPARATORS = " \t\r\n,.;:，。；：、"


def parse_tagged(text: str, scale: tuple[float, float], size: tuple[int, int]) -> list[Box | Point]:
    """The boxes, quads and points of an answer, in order. No text makes it raise.

    `scale` is source pixels per model unit in x and y; `size` is the original's width and height.

    Between box or quad markers, whatever has a whole corner is returned, with `problem` set if it is
    malformed; a box cut off after one corner is thus a flagged Point. In text with no grounding markers,
    only two or four corners that touch the word before them, or stand at the start of a line, count. The
    label is then the clause before them, since nothing says where it began.
    """
    marked = any(opener in text for opener in _OPENERS)
    found = _read_marked(text) if marked else _read_bare(text)
    return [place(f.label, f.corners, f.span, scale, size, f.problem) for f in found]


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
        numbers = list(re.compile(_NUMBER).finditer(text, start, stop))
        if len(numbers) in (4, 8):
            values = [float(number[0]) for number in numbers]
            span = numbers[0].start(), numbers[-1].end()
            yield Found(label, list(zip(values[::2], values[1::2])), span, "not written as (x,y) corners")
        return
    corners = [corner for run in runs for corner in _corners(run[0])]
    span = runs[0].start(), runs[-1].end()
    stray = _CORNERS.sub("", _HALF_MARKER.sub("", text[start:stop])).strip()
    problem = None
    if stop == len(text) and (stray or len(corners) < (4 if kind == "quad" else 2)):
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
        spaced = bool(words) and before[-1] in " \t=:：[{("
        unfinished = text[done:] == "," or text.startswith(",(", done)
        if spaced or unfinished or len(corners) not in (2, 4):
            label = ""
            continue
        if words:
            clause = _CLAUSE_END.split(_MARKER.sub("\n", before))[-1]
            label = clause.strip(_SEPARATORS)
        yield Found(label, corners, run.span())


def _corners(run: str) -> list[XY]:
    return [(float(x), float(y)) for x, y in _CORNER.findall(run)]
