"""HTML for notebooks and saved pages.

Every value is escaped unless it is Markup, which is what `figure`, `table` and `card` return. So these
nest freely, and a prompt, an answer or a file name can only ever be text.
"""

import base64
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from numbers import Real
from pathlib import Path

from markupsafe import Markup, escape
from PIL import Image

from workbench.checks import check_int
from workbench.errors import InputError
from workbench.grounding.reasoning import UNFINISHED, split_reasoning
from workbench.viz.canvas import rgb_copy

_SPECIAL_TOKEN = re.compile(r"(<\|\w+\|>)")
_UNENCODABLE = re.compile("[\0\ud800-\udfff]")
# The last two classes tell MathJax 2 and 3 to leave dollar signs alone.
_ROOT = Markup('<div class="wb tex2jax_ignore mathjax_ignore">{}</div>')
_PAGE = Markup(
    '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">"
    '<title>{title}</title><style>{style}</style></head>\n<body class="wb-page">{body}</body></html>\n'
)


def figure(image: Image.Image, caption: str = "", *, max_side: int = 1024) -> Markup:
    """A picture stored in the HTML itself, shrunk to at most `max_side` pixels."""
    picture, side = rgb_copy(image), check_int("max_side", max_side, 1)
    picture.thumbnail((side, side), Image.Resampling.LANCZOS)
    file = io.BytesIO()
    # Full-resolution chroma keeps thin coloured lines and labels sharp.
    picture.save(file, "JPEG", quality=90, subsampling=0)
    data = base64.b64encode(file.getvalue()).decode()
    return Markup('<figure><img src="data:image/jpeg;base64,{}" alt="{}">{}</figure>').format(
        data, _text(str(caption)), _element("figcaption", caption)
    )


def table(header: Sequence[object], rows: Iterable[Sequence[object]], *, dense: bool = False) -> Markup:
    """A table whose cells are text, numbers or figures. Columns of numbers are set flush right.

    A `dense` table has small cells that never wrap.
    """
    body = [list(row) for row in rows]
    for index, row in enumerate(body):
        if len(row) != len(header):
            raise InputError(
                f"Row {index} has {len(row)} cells but the header has {len(header)}: give one per column."
            )
    styles = [
        "wb-number" if body and all(_is_number(row[column]) for row in body) else "wb-text"
        for column in range(len(header))
    ]

    def line(tag: str, cells: Sequence[object]) -> Markup:
        cell = Markup('<{0} class="{1}">{2}</{0}>')
        return _element("tr", _join(cell.format(tag, style, _text(v)) for style, v in zip(styles, cells)))

    return Markup('<div class="wb-table{}"><table><thead>{}</thead><tbody>{}</tbody></table></div>').format(
        " wb-dense" * dense, line("th", header), _join(line("td", row) for row in body)
    )


def shaded_text(pieces: Iterable[tuple[str, float, str]]) -> Markup:
    """Running text. Each piece is (text, the strength of its shade from 0 to 1, its tooltip)."""
    span = Markup('<span style="background:rgba(252,150,20,{:.2f})" title="{}">{}</span>')
    spans = (span.format(0.7 * level, _text(str(tip)), _text(str(text))) for text, level, tip in pieces)
    return _element("div", _join(spans), "wb-shaded")


def card(
    title: str,
    prompt: str,
    answer: str,
    figures: Sequence[Markup] = (),
    facts: Mapping[str, str] | None = None,
    edits: Sequence[str] = (),
    start: str = "",
    writing: bool = False,
) -> Markup:
    """A question, any edits and the answer, then the figures side by side, then the facts in small print.

    `start` is the beginning of the answer that the prompt gave. Reasoning is folded away.
    """
    reasoning, final = split_reasoning(str(answer), start)
    # Splitting on a group puts the special tokens at the odd indices. They are shown, but faintly.
    pieces = enumerate(_SPECIAL_TOKEN.split(final or ""))
    marked = _join(_element("span", piece, "wb-token") if index % 2 else piece for index, piece in pieces)
    given = _element("span", split_reasoning(start).final, "wb-given")
    note = "…" if writing else UNFINISHED
    lines = [
        ("Prompt", "wb-prompt", prompt),
        *(("Edit", "wb-edit", edit) for edit in edits),
        *([("Thinking", "wb-thinking", folded(reasoning))] if reasoning else []),
        ("Answer", "wb-answer", given + marked) if final is not None else ("Answer", "wb-unfinished", note),
    ]
    dialogue = [
        _element("dt", role) + Markup('<dd class="{}" dir="auto">{}</dd>').format(style, _text(words))
        for role, style, words in lines
    ]
    pairs = (_element("dt", name) + _element("dd", value) for name, value in (facts or {}).items())
    sections = [
        _element("h2", title),
        _element("dl", _join(dialogue), "wb-dialogue"),
        _element("div", _join(figures), "wb-figures"),
        _element("dl", _join(_element("div", pair) for pair in pairs), "wb-facts"),
    ]
    return _element("section", _join(sections), "wb-card")


def folded(reasoning: str) -> Markup:
    """A model's reasoning, which opens on a click."""
    return Markup(
        '<details class="wb-reasoning"><summary>Reasoning, {:,} characters</summary>'
        '<div dir="auto">{}</div></details>'
    ).format(len(reasoning), _text(reasoning))


def fragment(*parts: str) -> str:
    """The parts with their stylesheet, for `_repr_html_`. Plain text becomes a paragraph."""
    return str(_element("style", _stylesheet()) + _ROOT.format(_blocks(parts)))


def page(title: str, *parts: str) -> str:
    """A whole document that needs no other file and runs no script. Save it as UTF-8."""
    body = _ROOT.format(_element("h1", title) + _blocks(parts))
    return str(_PAGE.format(title=_text(str(title)), style=_stylesheet(), body=body))


def _text(value: object) -> Markup:
    if isinstance(value, Markup):
        return value
    return escape(_UNENCODABLE.sub("\ufffd", "" if value is None else str(value)))


def _element(tag: str, content: object, style: str = "") -> Markup:
    """The content in a tag; nothing at all if there is no content."""
    inner = _text(content)
    attribute = Markup(' class="{}"').format(style) if style else ""
    return Markup("<{0}{1}>{2}</{0}>").format(tag, attribute, inner) if inner else inner


def _join(parts: Iterable[object]) -> Markup:
    return Markup().join(map(_text, parts))


def _blocks(parts: Iterable[str]) -> Markup:
    return _join(part if isinstance(part, Markup) else _element("p", part) for part in parts)


def _is_number(cell: object) -> bool:
    if isinstance(cell, str):
        return bool(re.fullmatch(r"(?:[-+−]?\d[\d,.]*%?)?", cell))
    return cell is None or isinstance(cell, Real)


@cache
def _stylesheet() -> Markup:
    return Markup(Path(__file__).with_name("style.css").read_text(encoding="utf-8"))
