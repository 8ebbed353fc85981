"""Read Parquet files and Hugging Face datasets, leaving their pictures in place until cells need them."""

import json
import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from workbench.errors import InputError
from workbench.media.sources import formats
from workbench.prompt import Kind
from workbench.sweep.datasets.columns import column_name
from workbench.sweep.datasets.pictures import StoredColumn, StoredPicture, holds_media, is_embedded, located

_PIECE_ROWS = 16
_KEPT_PIECES = 4  # cells are prepared by two threads, and so a little out of order
_BUFFER_BYTES = 1 << 20


class ParquetReader:
    """Reads forwards within a row group, which may be the whole file, and keeps the last few pieces."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}
        self._groups: list[tuple[Path, int, int]] = []
        for path in paths:
            metadata = pq.read_metadata(path)
            self._groups += [
                (path, i, metadata.row_group(i).num_rows) for i in range(metadata.num_row_groups)
            ]
        self._starts = [0, *accumulate(rows for _, _, rows in self._groups)]
        self.schema = pq.read_schema(paths[0])
        self._lock = threading.Lock()
        self._cursors: dict[str, tuple[int, int, Iterator[Any]]] = {}  # the group, next piece and pieces
        self._kept: OrderedDict[tuple[str, int, int], Any] = OrderedDict()

    def __len__(self) -> int:
        return self._starts[-1]

    def column(self, name: str, outline: bool) -> Iterator[Any]:
        """The column in pieces. An outline may lack the pictures' bytes."""
        for path in self._stamps:
            with self._open(path) as file:
                leaves = [file.schema.column(i).path for i in range(len(file.schema))]
                own = [leaf for leaf in leaves if leaf == name or leaf.startswith(name + ".")]
                if not own:
                    raise InputError(f"{path} has no column {name!r}, unlike the other files: give one file.")
                paths = [leaf for leaf in own if outline and leaf.endswith(".path")]
                if outline and own == [name] and _has_no_nulls(file.metadata, leaves.index(name)):
                    yield pa.repeat(True, file.metadata.num_rows)
                    continue
                rows = _PIECE_ROWS if outline and not paths else 8192
                for batch in file.iter_batches(rows, columns=paths or [name], use_threads=False):
                    yield batch.column(0)

    def value(self, name: str, row: int) -> Any:
        group = bisect_right(self._starts, row) - 1
        piece, offset = divmod(row - self._starts[group], _PIECE_ROWS)
        with self._lock:
            try:
                if (name, group, piece) not in self._kept:
                    self._read(name, group, piece)
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"Cannot read {self._groups[group][0]}: {error}. Check the file.") from None
            return self._kept[name, group, piece][offset].as_py()

    def _read(self, name: str, group: int, piece: int) -> None:
        path, index, _ = self._groups[group]
        if _stamp(path) != self._stamps[path]:
            raise InputError(f"{path} has changed since the sweep began: run it again.")
        at, upcoming, pieces = self._cursors.pop(name, (-1, 0, iter(())))
        if at != group or upcoming > piece:
            upcoming = 0
            pieces = self._open(path).iter_batches(_PIECE_ROWS, [index], [name], use_threads=False)
        for number in range(upcoming, piece + 1):
            self._kept[name, group, number] = next(pieces).column(0)
            if len(self._kept) > _KEPT_PIECES * (len(self._cursors) + 1):
                self._kept.popitem(last=False)
        self._cursors[name] = group, piece + 1, pieces

    @staticmethod
    def _open(path: Path) -> Any:
        return pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False)


class DatasetReader:
    """A `datasets.Dataset`. Its files are mapped into memory, so only the bytes that are used are read."""

    def __init__(self, dataset: Any) -> None:
        if dataset.format["type"] == "custom":
            raise InputError(
                "The dataset has a transform, which a sweep cannot apply: use its map() instead."
            )
        self._dataset = dataset.with_format("arrow")
        self.schema = dataset.features.arrow_schema

    def __len__(self) -> int:
        return len(self._dataset)

    def column(self, name: str, outline: bool) -> Iterator[Any]:
        for table in self._dataset.select_columns([name]).iter(1024):
            yield from table.column(0).chunks

    def value(self, name: str, row: int) -> Any:
        return self._dataset[row].column(name)[0].as_py()


def read_rows(
    reader: ParquetReader | DatasetReader, base: Path, uploads: Path | None = None
) -> Iterator[dict[str, Any]]:
    """Each row's values by column, with a `StoredPicture` in place of each embedded picture."""
    described = json.loads((reader.schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    columns = {}
    for field in reader.schema if len(reader) else ():
        if (name := column_name(field.name)) in columns:
            raise InputError(f"The dataset has two columns called {name!r}: rename one.")
        if _is_picture_column(reader, field):
            columns[name] = _stored(reader, field.name, base, uploads)
            continue
        values = [value for piece in reader.column(field.name, False) for value in piece.to_pylist()]
        if isinstance(feature := features.get(field.name), dict) and feature.get("_type") == "ClassLabel":
            labels = dict(enumerate(feature["names"]))
            values = [labels.get(value) for value in values]  # -1 marks a hidden label
        columns[name] = values
    return (dict(zip(columns, values)) for values in zip(*columns.values()))


def _is_picture_column(reader: ParquetReader | DatasetReader, field: Any) -> bool:
    kind = field.type.value_type if _is_list(field.type) else field.type
    if pa.types.is_struct(kind):
        if "bytes" not in [child.name for child in kind]:
            return False
        first = reader.value(field.name, 0)
        return not first or holds_media(first)  # sound is stored in the same way
    if pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        return not (first := reader.value(field.name, 0)) or is_embedded(first)
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    return is_text and is_embedded(reader.value(field.name, 0))


def _stored(reader: ParquetReader | DatasetReader, name: str, base: Path, uploads: Path | None) -> list[Any]:
    def read(row: int, item: int | None) -> Any:
        value = reader.value(name, row)
        return located(value if item is None else value[item], base, uploads)

    outlines = [entry for piece in reader.column(name, True) for entry in _outline(piece)]
    kind: Kind = "image"
    for row in islice((row for row, entry in enumerate(outlines) if entry not in (None, [])), 1):
        first = reader.value(name, row)
        first = first[0] if isinstance(first, list) else first
        first = (first["bytes"] or first.get("path")) if isinstance(first, dict) else first
        if formats.video_format(first[:1024]) if isinstance(first, bytes) else "video" in name.lower():
            kind = "video"
    column = StoredColumn(name, kind, read)
    return [
        [StoredPicture(column, path, row, item) for item, path in enumerate(entry) if path is not None]
        if isinstance(entry, list)
        else None
        if entry is None
        else StoredPicture(column, entry, row)
        for row, entry in enumerate(outlines)
    ]


def _outline(array: Any) -> list[Any]:
    """Each picture's file name, "" if it has none, and None where there is no picture."""
    if _is_list(array.type):
        names = iter(_outline(array.flatten()))
        return [None if n is None else [*islice(names, n)] for n in pc.list_value_length(array).to_pylist()]
    has_paths = pa.types.is_struct(array.type) and array.type.get_field_index("path") >= 0
    paths = array.field("path").to_pylist() if has_paths else [""] * len(array)
    return [(path or "") if valid else None for path, valid in zip(paths, array.is_valid().to_pylist())]


def _is_list(kind: Any) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _has_no_nulls(metadata: Any, leaf: int) -> bool:
    found = (metadata.row_group(i).column(leaf).statistics for i in range(metadata.num_row_groups))
    return all(entry is not None and entry.has_null_count and entry.null_count == 0 for entry in found)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
