"""A dataset's rows: their media, prompt and what is expected. A row that is wrong carries its own error."""

import json
import math
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

from workbench.errors import InputError
from workbench.grounding.regions import XYXY, Box, bounds
from workbench.media.sources import limits
from workbench.media.sources.download import url_name
from workbench.sweep.datasets.tables import ROLES, column_name, has_media_name, read_entries

_CORNERS = ("x1", "y1", "x2", "y2")
_QUOTED = re.compile(r"\{([\w -]+)\}")


@dataclass(frozen=True)
class Row:
    media: tuple[Any, ...] = ()
    names: tuple[str, ...] = ()  # of the media, as the dataset spells them
    prompt: str | None = None
    expected: str | list[str] | None = None
    box: XYXY | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)  # those with no role
    place: str = ""  # empty outside a dataset
    error: str | None = None


def read_dataset(dataset: Any) -> list[Row]:
    """`dataset` is a path, a DataFrame or a list of dicts. Files are found relative to the dataset's."""
    entries, base = read_entries(dataset)
    rows = []
    for place, values in entries:
        try:
            if isinstance(values, str):
                raise InputError(values)
            rows.append(_row(place, values, base))
        except InputError as error:
            rows.append(Row(place=place, error=f"{place}: {error}"))
    if not rows:
        raise InputError(f"The dataset {str(dataset)!r} has no rows, pictures or videos: add some.")
    # A key that a line of JSON leaves out is the same as an empty cell.
    empty = dict.fromkeys(name for row in rows for name in row.columns)
    return [row if row.error else replace(row, columns=empty | dict(row.columns)) for row in rows]


def fill_in(template: str, row: Row) -> str | None:
    """Replace {prompt} and {column} by the row's values. None if it quotes a prompt that the row lacks."""
    if not row.place:
        return template
    values = {**dict.fromkeys(ROLES["prompt"], row.prompt), **row.columns}
    if row.prompt is None and _quoted(template).keys() & set(ROLES["prompt"]) - row.columns.keys():
        return None

    def value(match: re.Match[str]) -> str:
        found = values.get(column_name(match[1]), match[0])
        return "" if found is None else str(found)

    return _QUOTED.sub(value, template)


def unfilled(template: str, row: Row) -> list[str]:
    """What looks like a quoted column, but names none."""
    known = {*ROLES["prompt"], *row.columns}
    return [text for name, text in _quoted(template).items() if name not in known]


def _quoted(template: str) -> dict[str, str]:
    return {column_name(match[1]): match[0] for match in _QUOTED.finditer(template)}


def read_expected(value: Any) -> tuple[str | list[str] | None, XYXY | None]:
    """An answer or several, or else a box."""
    value = _unpacked(value)
    if isinstance(value, Box):
        return None, _box(value)
    if isinstance(value, list | tuple):
        if len(value) == 4 and all(isinstance(entry, Real) for entry in value):
            return None, _box(value)
        return [_text("expected answer", entry) for entry in value] or None, None
    if isinstance(value, str):
        with suppress(InputError):
            return value, _box(value)  # "1, 2, 30, 40" may be either, so it is scored both ways
    return None if value is None else _text("expected answer", value), None


def _row(place: str, values: Mapping[str, Any], base: Path) -> Row:
    for name, value in values.items():
        limits.check_nesting(f"the column {name!r}", value)
    columns = {name: None if _is_empty(value) else value for name, value in values.items()}
    if not columns.keys() & {*ROLES["media"], *ROLES["prompt"]}:
        raise InputError(f"no 'media' or 'prompt' among {', '.join(columns) or 'its keys'}: add one.")

    def take(role: str) -> Any:
        present = [name for name in ROLES[role] if name in columns]
        filled = [name for name in present if columns[name] is not None]
        for name in set(present) - set(filled):
            del columns[name]
        return columns.pop(filled[0]) if filled else None

    has_media = any(name in columns for name in ROLES["media"])
    given, prompt, corners = _unpacked(take("media")), take("prompt"), take("box")
    if has_media and given is None:
        raise InputError("the media is empty: name a file, or write [] for text alone.")
    for name, value in () if has_media else columns.items():
        # Otherwise the model would answer without its picture, and nobody would know.
        if isinstance(value, str) and has_media_name(value):
            raise InputError(f"the column {name!r} names a file, but only 'media' is read: rename it.")
    expected, box = read_expected(take("expected"))
    if corners is None and all(name in columns for name in _CORNERS):
        corners = [columns.pop(name) for name in _CORNERS]
        corners = None if corners == [None] * 4 else corners
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    named = all(isinstance(item, str) and not re.match(r"(?i)\s*data:", item) for item in listed)
    return Row(
        tuple(_located(item, base) for item in listed),
        tuple(_shown(item.strip()) for item in listed) if named else (),
        None if prompt is None else _text("prompt", prompt),
        expected,
        box if corners is None else _box(corners),
        json.loads(json.dumps(columns, default=_plain), parse_constant=lambda _: None),  # JSON has no NaN
        place,
    )


def _is_empty(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return not value.strip() if isinstance(value, str) else isinstance(value, Real) and math.isnan(value)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _shown(item: str) -> str:
    return url_name(item) if re.match(r"(?i)https?://", item) else item


def _located(item: Any, base: Path) -> Any:
    if not isinstance(item, str) or re.match(r"(?i)\s*(https?|file|data):", item):
        return item
    spellings = [base / os.path.expanduser(path) for path in (item.strip(), item.strip().replace("\\", "/"))]
    return str(next((path for path in spellings if os.path.exists(path)), spellings[0]))


def _box(value: Any) -> XYXY:
    corners: Sequence[Any] = value
    if isinstance(value, str):
        inner = value.strip("[]() ")
        corners = re.split(r"\s*;\s*" if ";" in inner else r"[\s,()\[\]]+", inner)
    if isinstance(corners, list | tuple):
        commas = any(isinstance(corner, str) and "," in corner for corner in corners)
        corners = [_decimal(corner, commas) if isinstance(corner, str) else corner for corner in corners]
    try:
        x1, y1, x2, y2 = bounds(corners)
    except InputError:
        raise InputError(f"the box {value!r} is not four numbers: write x1, y1, x2, y2.") from None
    for edge in corners[2:] if isinstance(corners, list) and max(x2, y2) > 1 else ():
        # As a decimal, it would end the box within ten pixels of the picture's corner.
        if isinstance(edge, str) and re.fullmatch(r"[1-9]\.\d{3}", edge):
            raise InputError(f"{edge!r} may have thousands or decimals: write it with no thousands mark.")
    if x2 <= x1 or y2 <= y1:
        raise InputError(f"the box {value!r} is empty: write x1, y1, x2, y2, not a width and height.")
    if max(x2, y2) <= 1:
        raise InputError(f"the box {value!r} is in fractions: write pixels of the original picture.")
    return x1, y1, x2, y2


def _decimal(number: str, commas: bool) -> str:
    """Without thousands marks, and with a decimal point. `commas` is whether its box has any."""
    number = re.sub(r"(?<=\d)[ '](?=\d{3})", "", unicodedata.normalize("NFKC", number))
    if commas and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", number):
        raise InputError(f"{number!r} may have thousands or decimals: write it with no thousands mark.")
    return re.sub(r"[.,](?=\d{3}[.,])", "", number).replace(",", ".")


def _unpacked(value: Any) -> Any:
    """A list, also where a CSV cell spells it as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            with suppress(ValueError):
                value = json.loads(value)
        except RecursionError:
            raise limits.too_deep("a value") from None
    limits.check_nesting("a value", value)
    return value.tolist() if getattr(value, "ndim", None) in (0, 1) else value


def _text(what: str, value: Any) -> str:
    if not isinstance(value, str | Real):
        raise InputError(f"the {what} {value!r} is not text: write a string.")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
