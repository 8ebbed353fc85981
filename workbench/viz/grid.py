"""Answers side by side, as HTML. As in `html`, every value is escaped."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle
from pathlib import Path

from markupsafe import Markup
from PIL import Image

from workbench.grounding import Box, Point
from workbench.viz import html
from workbench.viz.boxes import PALETTE
from workbench.viz.canvas import INK, WHITE, Color, Segment, stroke

Labels = Sequence[tuple[str, str]]  # names with their values

_SIDE = 480  # about twice what is shown, for dense screens and print
_RIGHT_OR_WRONG = ("exact_match", "accuracy", "contains", "yes_no", "choice", "relaxed", "pointing")
_GRADED = ("IoU", "vqa", "anls", "box_f1")
_SPECIAL_TOKEN = re.compile(r"(<\|\w+\|>)")


@dataclass(frozen=True)
class Tile:
    text: str
    facts: Sequence[str] = ()
    scores: Mapping[str, float | None] = field(default_factory=dict)
    picture: Markup | None = None
    cut: bool = False  # the answer ran into its limit
    failed: bool = False  # the text is an error
    reasoning: str | None = None


@dataclass(frozen=True)
class Band:
    """One row of the grid."""

    labels: Labels
    tiles: Sequence[Sequence[Tile]]  # for each column
    picture: Image.Image | None = None


def marked(
    picture: Image.Image,
    size: tuple[int, int],
    regions: Sequence[Box | Point],
    expected: Sequence[Sequence[float]] = (),
) -> Markup:
    """A thumbnail with regions given in pixels of `size`, and the expected boxes dashed.

    Labels would be too small to read, and the answer beneath names the regions.
    """
    scale = _SIDE / max(size)
    canvas = picture.resize([max(1, round(side * scale)) for side in size], Image.Resampling.LANCZOS)

    def scaled(x: float, y: float) -> tuple[float, float]:
        return min(max(x * scale, -_SIDE), 2 * _SIDE), min(max(y * scale, -_SIDE), 2 * _SIDE)

    def outline(xyxy: Sequence[float], quad: Sequence[tuple[float, float]] | None = None) -> list[Segment]:
        x1, y1, x2, y2 = xyxy
        corners = [scaled(*corner) for corner in quad or ((x1, y1), (x2, y1), (x2, y2), (x1, y2))]
        return list(zip(corners, (*corners[1:], corners[0])))

    def draw(segments: list[Segment], width: float, color: Color) -> None:
        stroke(canvas, segments, width + 2.5, WHITE)
        stroke(canvas, segments, width, color)

    for box in expected:
        draw([dash for segment in outline(box) for dash in _dashes(segment)], 2, INK)
    colors = dict(zip(dict.fromkeys(region.label for region in regions), cycle(PALETTE)))
    for region in regions:
        if isinstance(region, Point):
            draw([(scaled(*region.xy), scaled(*region.xy))], 14, colors[region.label])
        else:
            draw(outline(region.xyxy, region.quad), 4, colors[region.label])
    return html.figure(canvas)


def heading(title: str, facts: Mapping[str, str]) -> Markup:
    """With the stylesheet for everything else here."""
    pairs = Markup().join(Markup("<span><i>{}</i> {}</span> ").format(*map(_text, f)) for f in facts.items())
    return Markup(
        '<div class="wb-sweep-head"><style>{}</style><h2 dir="auto">{}</h2><div>{}</div></div>'
    ).format(_stylesheet(), _text(title), pairs)


def answers(columns: Sequence[Labels], bands: Sequence[Band]) -> Markup:
    """A table with a heading for each column and for each band."""
    has_side = any(band.labels or band.picture for band in bands)
    corner = Markup('<td class="wb-side"></td>' if has_side else "")
    top = Markup().join(Markup('<th scope="col">{}</th>').format(_labels(labels)) for labels in columns)
    head = Markup("<thead><tr>{}{}</tr></thead>").format(corner, top) if any(columns) else ""
    rows = []
    for band in bands:
        picture = html.figure(band.picture, max_side=_SIDE) if band.picture else ""
        side = Markup('<th scope="row" class="wb-side">{}{}</th>').format(picture, _labels(band.labels))
        cells = (Markup("<td>{}</td>").format(Markup().join(map(_tile, stack))) for stack in band.tiles)
        rows.append(Markup("<tr>{}{}</tr>").format(side if has_side else "", Markup().join(cells)))
    pictured = any(tile.picture for band in bands for stack in band.tiles for tile in stack)
    least, most = (170 * has_side + len(columns) * width for width in (140, 280 if pictured else 520))
    return Markup(
        '<div class="wb-sweep"><table style="min-width:{}px;max-width:{}px">{}<tbody>{}</tbody></table></div>'
    ).format(least, most, head, Markup().join(rows))


def notes(sentences: Sequence[str]) -> Markup:
    items = Markup().join(Markup("<li>{}</li>").format(_text(sentence)) for sentence in sentences)
    return Markup('<ul class="wb-sweep-notes">{}</ul>').format(items) if sentences else Markup()


def figures(plots: Sequence[Image.Image]) -> Markup:
    """Plots side by side. As PNG, because JPEG smears their thin lines."""
    images = []
    for plot in plots:
        plot.save(file := io.BytesIO(), "PNG")
        data = base64.b64encode(file.getvalue()).decode()
        images.append(Markup('<img src="data:image/png;base64,{}" alt="A plot of the scores">').format(data))
    return Markup('<div class="wb-sweep-plots">{}</div>').format(Markup().join(images))


def _tile(tile: Tile) -> Markup:
    if tile.failed:
        return Markup('<div class="wb-tile wb-failed"><b>Failed</b> {}</div>').format(_text(tile.text))
    # Splitting on a group puts the special tokens at the odd indices.
    text = Markup().join(
        Markup('<span class="wb-token">{}</span>').format(piece) if index % 2 else _text(piece)
        for index, piece in enumerate(_SPECIAL_TOKEN.split(tile.text.strip()))
    )
    scores = Markup().join(_score(name, value) for name, value in tile.scores.items() if value is not None)
    reasoning = html.folded(tile.reasoning) if tile.reasoning else ""
    facts = Markup(" · ").join(Markup("<span>{}</span>").format(fact) for fact in tile.facts)
    return Markup(
        '<div class="wb-tile">{}{}<div class="wb-answer{}" dir="auto">{}</div>{}'
        '<div class="wb-small">{}</div></div>'
    ).format(tile.picture or "", reasoning, " wb-cut" * tile.cut, text, scores, facts)


def _score(name: str, value: float) -> Markup:
    """Only the built-in scores have a known good side."""
    tone = (" wb-right" if value >= 0.5 else " wb-wrong") * (name in (*_RIGHT_OR_WRONG, *_GRADED))
    if name in ("exact_match", "accuracy"):
        text = "✓ right" if value else "✗ wrong"
    elif name in _RIGHT_OR_WRONG and value in (0, 1):
        text = f"{'✓' if value else '✗'} {name}"
    else:
        text = f"{name} {value:.2f}" if name == "IoU" else f"{name} {value:.3g}"
    return Markup('<span class="wb-score{}">{}</span> ').format(tone, _text(text))


def _labels(labels: Labels) -> Markup:
    """A prompt or a file's name says what it is by itself."""
    named = Markup('<div class="wb-label"><i>{0}</i> <b dir="auto">{1}</b></div>')
    bare = {
        "prompt": Markup('<div class="wb-label wb-asked" dir="auto">{1}</div>'),
        "media": Markup('<div class="wb-label"><i>{1}</i></div>'),
    }
    return Markup().join(bare.get(name, named).format(_text(name), _text(value)) for name, value in labels)


def _dashes(segment: Segment) -> list[Segment]:
    (x1, y1), (x2, y2) = segment
    steps = 2 * round(max(abs(x2 - x1), abs(y2 - y1)) / 16) + 1  # odd, so that both corners are inked
    points = [(x1 + (x2 - x1) * step / steps, y1 + (y2 - y1) * step / steps) for step in range(steps + 1)]
    return list(zip(points[::2], points[1::2]))


def _text(value: str) -> Markup:
    return html._text(str(value))


@cache
def _stylesheet() -> Markup:
    return Markup(Path(__file__).with_name("grid.css").read_text(encoding="utf-8"))
