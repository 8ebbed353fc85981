"""Read a folder, a CSV file or JSON Lines into rows. A row that is wrong carries its own error."""

from __future__ import annotations

import csv
import io
import json
import mimetypes
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

from workbench.errors import InputError
from workbench.grounding.regions import XYXY, Box, bounds
from workbench.media import formats

# What a column may be called. Of two names for one role, the earlier wins.
_ROLES = {
    "media": (
        *("media", "image", "images", "video", "picture", "photo", "image_path", "video_path", "image_file"),
        *("file_name", "filename", "file_path", "file", "path", "image_url", "url"),
    ),
    "prompt": ("prompt", "question", "query"),
    "expected": ("expected", "expected_answer", "answer", "answers"),
    "box": ("box", "expected_box", "bbox"),
}
_CORNERS = ("x1", "y1", "x2", "y2")
_HEADER_WITHIN = 30  # rows
_INDEXES = ("metadata.csv", "metadata.jsonl")

Entry = tuple[str, "Mapping[str, Any] | str"]  # where a row is, and its values or what is wrong with it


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
    entries: Iterator[Entry]
    if isinstance(dataset, str | os.PathLike):
        path = Path(dataset).expanduser()
        path = next((path / name for name in _INDEXES if os.path.isfile(path / name)), path)
        entries, base = (_folder(path), path) if os.path.isdir(path) else (_file(path), path.parent)
    else:
        if hasattr(dataset, "notna"):
            dataset = dataset.astype(object).where(dataset.notna(), None).to_dict("records")
        if not isinstance(dataset, list | tuple):
            raise InputError(
                f"dataset is a {type(dataset).__name__}: give a folder, a CSV or JSON Lines file, "
                "a DataFrame or a list of dicts."
            )
        entries, base = (_entry(f"Row {n}", values) for n, values in enumerate(dataset, 1)), Path()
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
    return rows


def fill_in(template: str, row: Row) -> str:
    """Replace {prompt} and {column} by the row's values. All other braces are text."""
    values = {**row.columns, **dict.fromkeys(_ROLES["prompt"] if row.prompt else (), row.prompt)}

    def value(match: re.Match[str]) -> str:
        found = values.get(_name(match[1]), match[0])
        return "" if found is None else str(found)

    return re.sub(r"\{([\w -]+)\}", value, template)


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


def _folder(folder: Path) -> Iterator[Entry]:
    def natural(path: Path) -> list[Any]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", str(path)))]

    for path in sorted(folder.rglob("*"), key=natural):
        relative = path.relative_to(folder)
        hidden = any(part.startswith(".") for part in relative.parts)
        # A run that is saved inside the folder must not add its previews to the dataset.
        preview = path.parent.name == "previews" and path.parent.with_name("run.json").exists()
        if path.is_file() and not hidden and not preview and _is_media(path):
            yield str(relative), {"media": relative.as_posix(), "folder": relative.parent.name or None}


def _is_media(path: Path) -> bool:
    """By name, so that a damaged picture is reported, or else by content."""
    if _has_media_name(path.name):
        return True
    with suppress(OSError), path.open("rb") as file:
        head = file.read(1024)
        return bool(formats.picture_format(head) or formats.video_format(head))
    return False


def _has_media_name(name: str) -> bool:
    kind = mimetypes.guess_type("file" + os.path.splitext(name)[1])[0]
    return (kind or "").startswith(("image/", "video/"))


def _file(path: Path) -> Iterator[Entry]:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as 'CSV UTF-8', or as JSON Lines.") from None
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise InputError(f"Cannot open the dataset '{path}': {cause}. Check the path.") from None
    text = re.sub(r"\r\n?", "\n", text)
    if fenced := re.fullmatch(r"(?s)\s*```\w*(\n.*\n)```\s*", text):  # as pasted from a chat
        text = fenced[1]
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r"\s*(\[\s*)?\{", text)
    return _json(path.name, text) if is_json else _csv(path.name, text)


def _json(name: str, text: str) -> Iterator[Entry]:
    decoder, start = json.JSONDecoder(), 0
    line, counted = 1, 0
    # Value by value rather than line by line, so that an array or indented objects read as well.
    while found := re.compile(r"[^\s\ufeff,]").search(text, start):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, start = decoder.raw_decode(text, found.start())
        except ValueError as error:
            start = text.find("\n", found.start()) + 1 or len(text)
            if not text.startswith(("#", "//"), found.start()):
                yield f"{name}, line {line}", f"not valid JSON ({getattr(error, 'msg', error)}): mend it."
            continue
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield from (_entry(f"{name}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield _entry(f"{name}, line {line}", value)


def _entry(place: str, values: Any) -> Entry:
    if not isinstance(values, Mapping):
        return place, f'a {type(values).__name__} is not a row: write {{"media": ..., "prompt": ...}}.'
    return place, {_name(str(key)): value for key, value in values.items()}


def _csv(name: str, text: str) -> Iterator[Entry]:
    delimiter, skipped, header = _find_header(name, text)
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise InputError(f"{name} has two columns called {repeated[0]!r}: rename one.")
    lines = io.StringIO(text).readlines()
    # strict would also refuse a space after a closing quote. So an open one shows by swallowing this line.
    end = "\n\0\n"
    reader = csv.reader([*lines[skipped:], *end.splitlines(True)], delimiter=delimiter, skipinitialspace=True)
    while True:
        place = f"{name}, line {skipped + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error as error:
            raise InputError(f"{place}: {error}. Close the quote that opens there.") from None
        if cells == ["\0"]:
            return
        if cells and cells[-1].endswith("\0"):
            raise InputError(f"{place}: a quote opens and never closes. Close it, or double it.")
        if not any(cells) or list(map(_name, cells)) == header:
            continue
        if any(cells[max(i for i, column in enumerate(header) if column) + 1 :]):
            yield place, f"more values than the header has columns: quote any that holds {delimiter!r}."
        else:
            cells += [""] * (len(header) - len(cells))
            yield place, {column: cell for column, cell in zip(header, cells) if column}


def _find_header(name: str, text: str) -> tuple[str, int, list[str]]:
    """The delimiter, the lines up to and including the header, and its names: whatever knows most roles."""
    best, most = None, 0
    top = [*islice(io.StringIO(text), _HEADER_WITHIN)]
    for number, line in enumerate(top, 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
            names = [_name(cell) for cell in cells]
            roles = {role for role, aliases in _ROLES.items() if set(aliases) & set(names)}
            if roles & {"media", "prompt"} and len(roles) > most:
                best, most = (delimiter, number, names), len(roles)
    if best is None:
        first = next((line.strip()[:80] for line in top if line.strip()), "")
        raise InputError(
            f"{name} has no header with a 'media' or 'prompt' column (it starts with {first!r}): "
            "add one, as in media,prompt,expected."
        )
    return best


def _row(place: str, values: Mapping[str, Any], base: Path) -> Row:
    columns = {name: None if isinstance(v, str) and not v.strip() else v for name, v in values.items()}
    if not columns.keys() & {*_ROLES["media"], *_ROLES["prompt"]}:
        raise InputError(f"no 'media' or 'prompt' among {', '.join(columns) or 'its keys'}: add one.")

    def take(role: str) -> Any:
        present = [name for name in _ROLES[role] if name in columns]
        filled = [name for name in present if columns[name] is not None]
        for name in set(present) - set(filled):
            del columns[name]
        return columns.pop(filled[0]) if filled else None

    has_media = any(name in columns for name in _ROLES["media"])
    given, prompt, corners = _unpacked(take("media")), take("prompt"), take("box")
    if has_media and given is None:
        raise InputError("the media is empty: name a file, or write [] for text alone.")
    for name, value in () if has_media else columns.items():
        # Otherwise the model would answer without its picture, and nobody would know.
        if isinstance(value, str) and _has_media_name(value):
            raise InputError(f"the column {name!r} names a file, but only 'media' is read: rename it.")
    expected, box = read_expected(take("expected"))
    if corners is None and all(name in columns for name in _CORNERS):
        corners = [columns.pop(name) for name in _CORNERS]
        corners = None if corners == [None] * 4 else corners
    listed = [] if given is None else given if isinstance(given, list | tuple) else [given]
    named = all(isinstance(item, str) and not re.match(r"(?i)\s*(https?|data):", item) for item in listed)
    return Row(
        tuple(_located(item, base) for item in listed),
        tuple(item.strip() for item in listed) if named else (),
        None if prompt is None else _text("prompt", prompt),
        expected,
        box if corners is None else _box(corners),
        json.loads(json.dumps(columns, default=str)),
        place,
    )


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
        with suppress(ValueError):
            return json.loads(value)
    return value.tolist() if getattr(value, "ndim", None) in (0, 1) else value


def _text(what: str, value: Any) -> str:
    if not isinstance(value, str | Real):
        raise InputError(f"the {what} {value!r} is not text: write a string.")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip("\ufeff \t\n\xa0").casefold())
