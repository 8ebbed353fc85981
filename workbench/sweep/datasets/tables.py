"""Read a folder, a file or a table in memory into values by column, however it was saved."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from workbench.errors import InputError
from workbench.sweep.datasets.coco import coco_entries, coco_folder, is_coco
from workbench.sweep.datasets.columns import Roles, column_name
from workbench.sweep.datasets.delimited import Entry, csv_entries, workbook_entries
from workbench.sweep.datasets.pictures import has_media_name, is_media_head

_INDEXES = ("metadata.csv", "metadata.jsonl")


@dataclass
class Table:
    entries: list[Entry]
    base: Path  # what its paths are relative to
    is_coco: bool = False
    cautions: list[str] = field(default_factory=list)


def read_table(dataset: Any, roles: Roles, root: Path | None, uploads: Path | None) -> Table:
    try:
        if isinstance(dataset, str | os.PathLike):
            return _from_path(Path(dataset).expanduser(), roles, root, uploads)
        return Table(
            [_entry(f"Row {n}", row) for n, row in enumerate(_rows(dataset, root), 1)], root or Path()
        )
    except ModuleNotFoundError as error:
        raise InputError(
            f"This dataset needs {error.name}: run pip install '.[datasets]' in the vlm-workbench folder."
        ) from None


def _rows(dataset: Any, root: Path | None) -> Any:
    if hasattr(dataset, "with_format") and hasattr(dataset, "select"):
        from workbench.sweep.datasets.arrow import DatasetReader, read_rows

        return read_rows(DatasetReader(dataset), root or Path())
    if hasattr(dataset, "with_format"):
        remedy = (
            f"choose a split, as in dataset[{next(iter(dataset), 'test')!r}]"
            if isinstance(dataset, Mapping)
            else "load it without streaming, or give list(dataset.take(1000))"
        )
        raise InputError(f"dataset is a {type(dataset).__name__}: {remedy}.")
    if hasattr(dataset, "notna") and hasattr(dataset, "columns"):
        if dataset.columns.has_duplicates:
            twice = dataset.columns[dataset.columns.duplicated()][0]
            raise InputError(f"The dataset has two columns called {twice!r}: rename one.")
        return dataset.astype(object).where(dataset.notna(), None).to_dict("records")
    if not isinstance(dataset, list | tuple):
        raise InputError(
            f"dataset is a {type(dataset).__name__}: give a folder, a CSV, JSON, Parquet or xlsx file, "
            "a Hugging Face dataset, a DataFrame or a list of dicts."
        )
    return dataset


def _from_path(path: Path, roles: Roles, root: Path | None, uploads: Path | None) -> Table:
    path = next((path / name for name in _INDEXES if os.path.isfile(path / name)), path)
    if os.path.isdir(path):
        if not (entries := [*_folder(path)]) and (shards := sorted(path.glob("*.parquet"))):
            return _parquet(path, shards, root or path, uploads)
        if root is not None:
            raise InputError(f"{path} is a folder of pictures, so media_root has no effect: remove it.")
        return Table(entries, path)
    base, cautions = root or path.parent, list[str]()
    try:
        with path.open("rb") as file:
            if (head := file.read(4)) == b"PAR1":
                return _parquet(path, [path], base, uploads)
            if head == b"PK\x03\x04":
                return Table(workbook_entries(path, roles, cautions), base, cautions=cautions)
            data = head + file.read()
    except InputError:
        raise
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot open the dataset '{path}': {cause}. Check the path.") from None
    # A short table has too few letters to tell code pages apart, so Excel's western one is the only one.
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
    if (decoded := from_bytes(data, cp_isolation=encodings, preemptive_behaviour=False).best()) is None:
        raise InputError(f"{path} is not text in a known encoding: save it as 'CSV UTF-8', or as .xlsx.")
    if decoded.encoding == "cp1252" and not data.isascii():
        cautions.append(
            f"{path.name} was read as Windows-1252 text. If its letters are wrong, save it as UTF-8."
        )
    text = re.sub(r"\r\n?", "\n", str(decoded))
    if fenced := re.fullmatch(r"(?s)\s*```\w*(\n.*\n)```\s*", text):  # as pasted from a chat
        text = fenced[1]
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json") and not re.match(r"\s*(\[\s*)?\{", text):
        return Table(csv_entries(path.name, text, roles), base, cautions=cautions)
    entries = [*_json(path.name, text)]
    if len(entries) == 1 and isinstance(whole := entries[0][1], dict) and is_coco(whole):
        first = next((str(image.get("file_name")) for image in whole["images"]), "")
        base = root or coco_folder(path, first, uploads)
        return Table([*coco_entries(path.name, whole)], base, True, cautions)
    return Table(entries, base, cautions=cautions)


def _parquet(path: Path, shards: list[Path], base: Path, uploads: Path | None) -> Table:
    from workbench.sweep.datasets.arrow import ParquetReader, read_rows

    if len(splits := sorted({re.split(r"[-_]?\d", shard.stem)[0] for shard in shards})) > 1:
        raise InputError(f"{path} holds the splits {', '.join(splits)}: give one file, or a folder with one.")
    rows = read_rows(ParquetReader([shard.absolute() for shard in shards]), base.absolute(), uploads)
    name = path.name
    return Table([(f"{name}, row {n}", values) for n, values in enumerate(rows, 1)], base)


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
        return b"\0" in head and is_media_head(head)  # a caption may begin with a format's signature
    return False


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
