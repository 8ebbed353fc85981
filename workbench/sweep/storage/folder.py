"""The folder that a run is saved in. docs/saved-runs.md is its specification."""

import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from workbench.cautions import caution
from workbench.errors import InputError

FORMAT, VERSION = "vlm-workbench-run", 1
Record = dict[str, Any]  # one line of cells.jsonl

_HEADER = {"model": dict, "axes": list, "cells": int, "seed": int, "sessions": list}
_CELL = {"id": str, "index": int, "row": int, "media": list, "prompt": str, "asked": dict}
_ANSWER = {
    **dict.fromkeys(("tokens", "token_ids", "logprobs", "ranks", "boxes", "points"), list),
    **dict.fromkeys(("text", "finish_reason", "input_digest"), str),
    "prompt_tokens": int,
    "settings": dict,
    "timings": dict,
}


class SaveError(OSError):
    """The run's folder could not be written."""


class Scratch:
    """A temporary folder that lasts for as long as something refers to this object."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="workbench-sweep-"))
        weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


class RunFolder:
    def __init__(self, path: str | os.PathLike[str] | Scratch) -> None:
        self._scratch = path if isinstance(path, Scratch) else None
        if not isinstance(path, str | os.PathLike | Scratch) or path == "":
            raise InputError(f"{path!r} is not a folder's name: give one such as 'runs/mug'.")
        self.path = path.path if isinstance(path, Scratch) else Path(os.path.expanduser(path)).absolute()
        self._header, self._cells = self.path / "run.json", self.path / "cells.jsonl"

    @property
    def temporary(self) -> bool:
        return self._scratch is not None

    def exists(self) -> bool:
        return self._header.exists() or self._cells.exists()

    def check_writable(self) -> None:
        """Refuse a folder that could not be made or written in, and make nothing."""
        if os.path.isfile(self.path):
            raise InputError(f"{self.path} is a file, but a run is saved as a folder: give another name.")
        try:
            for folder in self.path, *self.path.parents:
                with suppress(FileNotFoundError):
                    folder.lstat()
                    break
            tempfile.TemporaryFile(dir=folder).close()
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(
                f"Cannot save the sweep in {str(self.path)!r} ({cause}): give a folder that you can write in."
            ) from None

    def read_header(self) -> Record:
        try:
            header = json.loads(self._header.read_bytes())
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise InputError(
                f"Cannot read {self._header} ({cause}). Give the folder that a sweep had as out=."
            ) from None
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise InputError(f"{self._header} was not written by a sweep: give another folder.")
        if header.get("version") not in range(1, VERSION + 1):
            raise InputError(
                f"{self.path} is in version {header.get('version')!r} of the format, and this release reads "
                f"up to version {VERSION}: upgrade vlm-workbench."
            )
        if missing := _missing_fields(header, _HEADER):
            raise InputError(f"{self._header} is damaged: it has no {missing[0]!r}. Restore it from a copy.")
        return header

    def read_cells(self) -> list[Record]:
        """In the sweep's order. A last line that was cut short is a cell that never finished."""
        records: dict[str, Record] = {}
        if not self._cells.exists():
            return []
        with self._cells.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                if (record := _parse(line)) is not None:
                    records[record["id"]] = record
                elif line.endswith(b"\n") and line.strip():
                    caution(
                        f"Line {number} of {self._cells} is damaged, so its cell is left out. "
                        "Running the sweep again restores it.",
                        stacklevel=2,
                    )
        return sorted(records.values(), key=lambda record: record["index"])

    def preview(self, name: str) -> Path:
        return self._file("previews", name, ".jpg")

    def activations(self, cell_id: str) -> Path:
        return self._file("activations", cell_id, ".safetensors")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Two writers would repeat each other's cells. The system drops the lock when a process dies."""
        from filelock import FileLock, Timeout

        self.check_writable()
        lock = FileLock(self.path / ".lock", timeout=0)
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise InputError(
                    f"Another sweep is writing to {self.path}: wait for it, or give another folder."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def start(self, header: Record, kept: Iterable[Record]) -> None:
        """Write the header, and leave only `kept` in the list of cells."""
        text = json.dumps({"format": FORMAT, "version": VERSION, **header}, indent=2)
        self._replace(self._header, [text.encode(), b"\n"], sync=True)
        self._replace(self._cells, map(_line, kept), sync=True)

    def add_files(self, cell_id: str, previews: Mapping[str, bytes], activations: bytes | None) -> None:
        for name, data in previews.items():
            if not self.preview(name).exists():
                self._replace(self.preview(name), [data])
        if activations is not None:
            self._replace(self.activations(cell_id), [activations])

    def add_cell(self, record: Record) -> None:
        """After its files, so that a cell that is listed is whole."""
        with self._writing(), self._cells.open("ab") as file:
            file.write(_line(record))

    def _file(self, kind: str, name: str, suffix: str) -> Path:
        # Runs get passed around, and one must not be able to name a file outside its folder.
        if not re.fullmatch(r"[0-9a-f]+", name):
            raise InputError(f"{self._cells} names the file {name!r}, which no sweep writes: it is damaged.")
        return self.path / kind / (name + suffix)

    def _replace(self, path: Path, chunks: Iterable[bytes], sync: bool = False) -> None:
        partial = path.with_name(path.name + ".partial")
        with self._writing():
            path.parent.mkdir(exist_ok=True)
            try:
                with partial.open("wb") as file:
                    file.writelines(chunks)
                    if sync and not self.temporary:
                        file.flush()
                        os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            remedy = (
                "Give out= a folder on a disk with room."
                if self.temporary
                else "The cells saved so far are kept: make room or allow writing, then run it again."
            )
            raise SaveError(
                error.errno, f"Cannot save the sweep in {self.path}: {error.strerror}. {remedy}"
            ) from error


def _line(record: Record) -> bytes:
    # Half a surrogate pair has no UTF-8, and its backslash escape happens to be valid JSON.
    text = json.dumps(record, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="backslashreplace") + b"\n"


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    if _missing_fields(record, _CELL):
        return None
    whole = not _missing_fields(record["answer"], _ANSWER) if "answer" in record else "error" in record
    return record if whole else None


def _missing_fields(found: Any, kinds: Mapping[str, type]) -> list[str]:
    return [
        k for k, kind in kinds.items() if not (isinstance(found, dict) and isinstance(found.get(k), kind))
    ]
