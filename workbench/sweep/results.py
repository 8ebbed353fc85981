"""A sweep's cells, as a sequence, a table, a grid and plots."""

from __future__ import annotations

import copy
import os
import warnings
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from workbench.errors import InputError
from workbench.sweep.cell import Cell
from workbench.sweep.scores.scorer import box_notes
from workbench.sweep.storage.folder import RunFolder
from workbench.sweep.storage.saved import SavedRun
from workbench.sweep.views import figures as views
from workbench.sweep.views.effects import axes_with_one_answer, axes_without_effect
from workbench.sweep.views.export import write_csv, write_text
from workbench.sweep.views.table import Table

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Sweep(Sequence[Cell]):
    """The cells of one run, or of several that were joined. `s[i]` is the cell in row i of `s.df`."""

    def __init__(self, runs: Sequence[SavedRun], names: Sequence[str] | None = None) -> None:
        self._runs = list(runs)
        self._table = Table(runs, names)

    @property
    def axes(self) -> dict[str, list[Any]]:
        """Each axis with its values. A dataset's rows are the axis "row"."""
        return {name: self._table.values(name) for name in self._table.axes}

    @cached_property
    def df(self) -> pd.DataFrame:
        """A row per cell: what was asked, "text", scores, token counts and timings."""
        return self._table.frame()

    @property
    def notes(self) -> list[str]:
        """What a reader should know: cells that are missing or failed, and axes that made no difference."""
        notes = []
        for run, name in zip(self._runs, self._table.names):
            total, failed = run.header["cells"], sum("error" in record for record in run.records)
            found = [f"{failed} of {total} cells failed, and count in no mean."] if failed else []
            if len(run.records) < total:
                found.append(f"Only {len(run.records)} of {total} cells have finished.")
            found += [*box_notes(run), *axes_without_effect(run), *axes_with_one_answer(run)]
            notes += [f"{name}: {note}" if len(self._runs) > 1 else note for note in found]
        return notes

    @property
    def provenance(self) -> list[dict[str, Any]]:
        """Each run's model, seed, kernels and versions, as in its run.json."""
        return [copy.deepcopy(run.header) for run in self._runs]

    def summary(self, by: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Mean scores, tokens and seconds for each setting, over the media, the rows and the seeds."""
        return self._table.summary(by)

    def grid(self, columns: str | Sequence[str] | None = None, limit: int | None = 60) -> views.Html:
        """The first `limit` answers or so, side by side. `columns` names the axes that run across."""
        return views.Html(views.overview(self._table, self.notes, columns, limit))

    def plot(self, y: str | None = None, x: str | None = None) -> Figure:
        """A column's mean against an axis, with a line per other setting and the range over the seeds."""
        return views.plot(self._table, y, x)

    def join(self, *others: Sweep, names: Sequence[str] | None = None) -> Sweep:
        """These sweeps as one, with the axis "model". `names` has one value for each run."""
        if not all(isinstance(other, Sweep) for other in others):
            raise InputError("Only sweeps can be joined: open a saved one with wb.load_run(folder).")
        return Sweep([run for sweep in (self, *others) for run in sweep._runs], names)

    def to_csv(self, path: str | os.PathLike[str]) -> Path:
        """Write `df`. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
        return write_csv(self.df, path)

    def to_html(self, path: str | os.PathLike[str], columns: str | Sequence[str] | None = None) -> Path:
        """Write one page with every cell, which needs no other file and runs no script."""
        return write_text(path, views.page(self._table, self.notes, columns))

    def __len__(self) -> int:
        return len(self._table.cells)

    @overload
    def __getitem__(self, index: int) -> Cell: ...
    @overload
    def __getitem__(self, index: slice) -> list[Cell]: ...
    def __getitem__(self, index: int | slice) -> Cell | list[Cell]:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        if not hasattr(index, "__index__"):
            raise InputError(
                f"Cells are numbered, so {index!r} picks none: for a column, use .df[{index!r}]."
            )
        run, record = self._table.cells[index]
        return run.cell(record)

    def __repr__(self) -> str:
        shape = ", ".join(f"{name}: {len(values)}" for name, values in self.axes.items())
        return f"Sweep({len(self)} cells{'; ' * bool(shape)}{shape})"

    def _repr_html_(self) -> str:
        return self.grid()._repr_html_()


def load_run(folder: str | os.PathLike[str], *more: str | os.PathLike[str]) -> Sweep:
    """Open a saved sweep, with no model. Several are joined."""
    runs = []
    for found in map(RunFolder, (folder, *more)):
        run = SavedRun(found, found.read_header(), found.read_cells(), partial(Cell, folder=found))
        if len(run.records) < run.header["cells"]:
            warnings.warn(
                f"{found.path} holds {len(run.records)} of its {run.header['cells']} cells: "
                "run the sweep again to finish it.",
                stacklevel=2,
            )
        runs.append(run)
    return Sweep(runs)
