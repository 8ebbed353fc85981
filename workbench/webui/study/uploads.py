"""A study's uploaded files, laid out as they were on the user's machine."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from workbench.errors import InputError
from workbench.webui.section import Upload

TOP = "."
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".xlsm", ".xls")


@dataclass(frozen=True)
class Uploads:
    """The folder holds regular files only, so nothing in it leads outside."""

    folder: Path
    files: Mapping[str, Path] = field(default_factory=dict)  # where each arrived, by its path in `folder`

    @classmethod
    def empty(cls, parent: Path) -> Uploads:
        return cls(Path(tempfile.mkdtemp(prefix="study-", dir=parent)))

    def with_files(self, uploads: Sequence[Upload]) -> Uploads:
        """No file is ever replaced, because an earlier run needs it to resume. A new folder is made then."""
        added = {checked_name(upload.name): upload.path for upload in uploads}
        files, folder = {**self.files, **added}, self.folder
        if any(os.path.lexists(folder / name) for name in added):
            added, folder = files, self.empty(folder.parent).folder
        for name, source in added.items():
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(source, folder / name)
            except OSError as error:
                raise InputError(f"Cannot keep {name!r} ({error.strerror}): rename it.") from None
        return Uploads(folder, files)

    @cached_property
    def tables(self) -> list[str]:
        return tables_among(self.files) + tables_among(self.files, (".txt",))

    @cached_property
    def folders(self) -> list[str]:
        return _top_down({str(parent) for name in self.files for parent in PurePosixPath(name).parents})

    def path(self, name: str) -> str:
        if name not in self.files and name not in self.folders:
            raise InputError(f"{name!r} was not uploaded: choose a table or a folder that was.")
        return str(self.folder / name)

    def shortened(self, text: str) -> str:
        """With files called as the user knows them."""
        return text.replace(f"{self.folder}{os.sep}", "").replace(str(self.folder), "the upload")


def checked_name(name: str) -> str:
    path = PurePosixPath(name.replace("\\", "/"))
    leaves = path.is_absolute() or ".." in path.parts or any(Path(part).drive for part in path.parts)
    if leaves or not path.parts or "\0" in name:
        raise InputError(f"{name!r} is not a name inside the uploaded folder: rename the file.")
    return str(path)


def tables_among(names: Iterable[str], endings: tuple[str, ...] = _TABLES) -> list[str]:
    """Hidden files, such as the ._rows.csv that macOS leaves, are no tables."""
    return _top_down(name for name in names if name.lower().endswith(endings) and "/." not in f"/{name}")


def _top_down(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (name != TOP, name.count("/"), name))
