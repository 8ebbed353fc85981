"""A sweep that the tab has started or opened. Its cells are on disk, as any saved run's are."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from workbench.cautions import collecting
from workbench.errors import InputError
from workbench.llm import LLM
from workbench.sweep.driver import Monitor
from workbench.sweep.storage.folder import RunFolder
from workbench.webui.section import Upload
from workbench.webui.study.dataset import Source
from workbench.webui.study.uploads import Uploads

_RUN_FILES = {"run.json", "cells.jsonl"}


@dataclass(eq=False)
class Run:
    title: str
    folder: Path
    uploads: Uploads
    source: Source | None = None  # None for a saved run, whose dataset is not here
    settings: Mapping[str, Any] = field(default_factory=dict)
    key: str = field(default_factory=lambda: secrets.token_hex(4))
    monitor: Monitor = field(default_factory=Monitor)
    running: bool = False
    warnings: list[str] = field(default_factory=list)

    def prepare(self) -> None:
        """Call it before `sweep` gets its thread, so that no Stop can come too early."""
        self.monitor, self.running, self.warnings = Monitor(), True, []

    def sweep(self, llm: LLM) -> None:
        """Answer the cells that are missing or have failed, until all are done or `stop` is called."""
        assert self.source is not None
        try:
            with collecting(self.warnings):
                rows = self.source.rows()
                if "prompt" not in self.settings and not any(row.prompt or row.error for row in rows):
                    raise InputError("There is no prompt: type one under Prompts, or give the Prompt column.")
                llm.sweep(
                    dataset=rows, out=self.folder, use_tqdm=False, _monitor=self.monitor, **self.settings
                )
        except InputError as error:
            raise InputError(self.uploads.shortened(str(error))) from None
        finally:
            self.running = False

    def stop(self) -> None:
        with suppress(InvalidStateError):
            self.monitor.stop.set_result(None)

    @property
    def is_saved(self) -> bool:
        return RunFolder(self.folder).exists()


def is_saved_run(uploads: Sequence[Upload]) -> bool:
    """Whether these are a run's own files, and not a dataset's folder with a run somewhere in it."""
    paths = [PurePosixPath(upload.name) for upload in uploads]
    return {path.name for path in paths if len(path.parts) <= 2} >= _RUN_FILES


def saved_runs(uploads: Sequence[Upload], parent: Path) -> list[Run]:
    """The runs among the uploads, which are kept under `parent`."""
    kept = Uploads.empty(parent).with_files(uploads)
    folders = sorted(path.parent for path in map(PurePosixPath, kept.files) if path.name == "run.json")
    if not folders:
        raise InputError("That folder has no run.json: choose one that a sweep had as out=.")
    runs = [Run(folder.name or "saved run", kept.folder / folder, kept) for folder in folders]
    try:
        for run in runs:
            RunFolder(run.folder).read_header()
    except InputError as error:
        raise InputError(kept.shortened(str(error))) from None
    return runs
