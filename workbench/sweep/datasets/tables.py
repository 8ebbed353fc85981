"""Read a folder, a CSV file, JSON Lines or a table in memory into values by column, however it was saved."""

import csv
import io
import json
import mimetypes
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from workbench.errors import InputError
from workbench.media.sources import formats

# What a column may be called. Of two names for one role, the earlier wins.
ROLES = {
    "media": (
        *("media", "image", "images", "video", "picture", "photo", "image_path", "video_path", "image_file"),
        *("file_name", "filename", "file_path", "file", "path", "image_url", "url"),
    ),
    "prompt": ("prompt", "question", "query"),
    "expected": ("expected", "expected_answer", "answer", "answers"),
    "box": ("box", "expected_box", "bbox"),
}
_HEADER_WITHIN = 30  # rows
_INDEXES = ("metadata.csv", "metadata.jsonl")

Entry = tuple[str, "Mapping[str, Any] | str"]  # where a row is, and its values or what is wrong with it


def read_entries(dataset: Any) -> tuple[Iterator[Entry], Path]:
    """The entries, and the folder that their paths are relative to."""
    if isinstance(dataset, str | os.PathLike):
        path = Path(dataset).expanduser()
        path = next((path / name for name in _INDEXES if os.path.isfile(path / name)), path)
        return (_folder(path), path) if os.path.isdir(path) else (_file(path), path.parent)
    if hasattr(dataset, "notna") and hasattr(dataset, "columns"):
        dataset = dataset.astype(object).where(dataset.notna(), None).to_dict("records")
    if not isinstance(dataset, list | tuple):
        raise InputError(
            f"dataset is a {type(dataset).__name__}: give a folder, a CSV or JSON Lines file, "
            "a DataFrame or a list of dicts."
        )
    return (_entry(f"Row {n}", values) for n, values in enumerate(dataset, 1)), Path()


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
    if has_media_name(path.name):
        return True
    with suppress(OSError), path.open("rb") as file:
        head = file.read(1024)
        return bool(formats.picture_format(head) or formats.video_format(head))
    return False


def has_media_name(name: str) -> bool:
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
        except (ValueError, RecursionError) as error:
            start = text.find("\n", found.start()) + 1 or len(text)
            cause = (
                "it is nested too deeply"
                if isinstance(error, RecursionError)
                else getattr(error, "msg", error)
            )
            if not text.startswith(("#", "//"), found.start()):
                yield f"{name}, line {line}", f"not valid JSON ({cause}): mend it."
            continue
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield from (_entry(f"{name}, item {n}", item) for n, item in enumerate(value, 1))
        else:
            yield _entry(f"{name}, line {line}", value)


def _entry(place: str, values: Any) -> Entry:
    if not isinstance(values, Mapping):
        return place, f'a {type(values).__name__} is not a row: write {{"media": ..., "prompt": ...}}.'
    return place, {column_name(str(key)): value for key, value in values.items()}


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
        if not any(cells) or list(map(column_name, cells)) == header:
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
            names = [column_name(cell) for cell in cells]
            roles = {role for role, aliases in ROLES.items() if set(aliases) & set(names)}
            if roles & {"media", "prompt"} and len(roles) > most:
                best, most = (delimiter, number, names), len(roles)
    if best is None:
        first = next((line.strip()[:80] for line in top if line.strip()), "")
        raise InputError(
            f"{name} has no header with a 'media' or 'prompt' column (it starts with {first!r}): "
            "add one, as in media,prompt,expected."
        )
    return best


def column_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip("\ufeff \t\n\xa0").casefold())
