"""A sweep's cells, as a sequence, a table, a grid and plots."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from workbench.cautions import caution
from workbench.checks import check_int, check_names
from workbench.errors import InputError
from workbench.sweep.cell import Cell
from workbench.sweep.scores.notes import box_notes, yes_no_notes
from workbench.sweep.scores.scorer import Scorer, complete_default_scores
from workbench.sweep.storage.folder import RunFolder
from workbench.sweep.storage.saved import SavedRun
from workbench.sweep.views import curves, statistics
from workbench.sweep.views import figures as views
from workbench.sweep.views.effects import axes_with_one_answer, axes_without_effect
from workbench.sweep.views.export import write_coco, write_csv, write_text
from workbench.sweep.views.table import Table

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class Sweep(Sequence[Cell]):
    """The cells of one run, or of several that were joined. `s[i]` is the cell in row i of `s.df`."""

    def __init__(
        self,
        runs: Sequence[SavedRun],
        names: Sequence[str] | None = None,
        picked: Sequence[int] | None = None,
    ) -> None:
        self._runs = list(runs)
        for run in runs:
            complete_default_scores(run)
        self._table = Table(runs, names, picked)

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
        if len(self) < self._table.total:
            notes.append(f"These {len(self):,} cells were picked from {self._table.total:,}.")
        for run, name in zip(self._runs, self._table.names):
            total, failed = run.header["cells"], sum("error" in record for record in run.records)
            found = [f"{failed} of {total} cells failed, and count in no mean."] if failed else []
            if len(run.records) < total:
                found.append(f"Only {len(run.records)} of {total} cells have finished.")
            found += [*box_notes(run), *yes_no_notes(run)]
            found += [*axes_without_effect(run), *axes_with_one_answer(run)]
            notes += [f"{name}: {note}" if len(self._runs) > 1 else note for note in found]
        return notes

    @property
    def provenance(self) -> list[dict[str, Any]]:
        """Each run's model, seed, kernels and versions, as in its run.json."""
        return [copy.deepcopy(run.header) for run in self._runs]

    def summary(self, by: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Mean scores with 95% intervals, tokens and seconds for each setting. See docs/scores.md."""
        return statistics.summary(self._table, by)

    def compare(
        self, axis: str, score: str | None = None, by: str | Sequence[str] | None = None
    ) -> pd.DataFrame:
        """Each other value of `axis` against its first: the paired difference, its 95% interval, and p.

        A pair in which either cell failed or has no score is left out, and counted under "dropped". "p" and
        the interval hold for one comparison. "p_holm" is corrected for all the rows, by Holm's method.
        Other settings are pooled, unless `by` names them.
        """
        return statistics.compare(self._table, axis, score, by)

    def evaluate(self, score: Any = None) -> Sweep:
        """A new sweep that also has these scores. It needs no model, and leaves the saved run as it is."""
        scorer, table = Scorer(score), self._table
        scorer.check((cell.expected, cell.expected_boxes) for cell in self)
        scored = {}
        for run, record in table.cells:
            if "answer" in record:
                old, new = record.get("scores", {}), scorer(run.cell(record))
                kept = {name: old[name] for name in old if name in new or name not in scorer.names}
                scored[id(record)] = record | {"scores": kept | new}
        runs = [replace(run, records=[scored.get(id(r), r) for r in run.records]) for run in self._runs]
        return Sweep(runs, table.names, table.picked)

    def worst(self, n: int = 12, score: str | None = None) -> Sweep:
        """The `n` cells with the lowest score, lowest first. Failed cells have none, and are left out."""
        n, score = check_int("n", n, 1), score or self._table.first_score()
        frame = self._table.frame()
        check_names(
            "column of numbers", [score], [*self._table.scores.values(), *frame.select_dtypes("number")]
        )
        return self._pick(frame[score].dropna().sort_values(kind="stable").index[:n])

    def grid(self, columns: str | Sequence[str] | None = None, limit: int | None = 60) -> views.Html:
        """The first `limit` answers or so, side by side. `columns` names the axes that run across."""
        return views.Html(views.overview(self._table, self.notes, columns, limit))

    def plot(
        self,
        y: str | None = None,
        x: str | None = None,
        *,
        ax: Axes | None = None,
        width: float | None = None,
    ) -> Figure:
        """A column's mean and 95% interval against an axis, "image_tokens" or "seconds".

        Each other setting gets a line. It is drawn on `ax`, or on a new figure that is `width` inches wide.
        """
        return curves.plot(self._table, y, x, ax, width)

    def join(self, *others: Sweep, names: Sequence[str] | None = None) -> Sweep:
        """These sweeps as one, with the axis "model". `names` has one value for each run."""
        if not all(isinstance(other, Sweep) for other in others):
            raise InputError("Only sweeps can be joined: open a saved one with wb.load_run(folder).")
        picked, start = list[int](), 0
        for sweep in (self, *others):
            picked += [start + index for index in sweep._table.picked]
            start += sweep._table.total
        return Sweep([run for sweep in (self, *others) for run in sweep._runs], names, picked)

    def to_csv(self, path: str | os.PathLike[str]) -> Path:
        """Write `df`. Text that a spreadsheet would run as a formula gets an apostrophe in front."""
        return write_csv(self.df, path)

    def to_html(self, path: str | os.PathLike[str], columns: str | Sequence[str] | None = None) -> Path:
        """Write one page with every cell, which needs no other file and runs no script."""
        return write_text(path, views.page(self._table, self.notes, columns))

    def to_coco(self, path: str | os.PathLike[str]) -> Path:
        """Write the boxes for pycocotools' `loadRes`. A box's score is its probability."""
        return write_coco(list(self), path)

    def __len__(self) -> int:
        return len(self._table.cells)

    @overload
    def __getitem__(self, index: int) -> Cell: ...
    @overload
    def __getitem__(self, index: slice) -> list[Cell]: ...
    @overload
    def __getitem__(self, index: pd.Series | np.ndarray | list[bool]) -> Sweep: ...
    def __getitem__(self, index: Any) -> Cell | list[Cell] | Sweep:
        if isinstance(index, list) or getattr(index, "ndim", 0) > 0:
            return self._pick(self._where(index))
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        if not hasattr(index, "__index__"):
            raise InputError(
                f"Cells are numbered, so {index!r} picks none: for a column, use .df[{index!r}]."
            )
        run, record = self._table.cells[index]
        return run.cell(record)

    def _where(self, mask: Any) -> Iterable[int]:
        import pandas as pd

        flags = (
            pd.Series(mask).sort_index() if np.ndim(mask) == 1 else None
        )  # a sorted table keeps its labels
        if (
            flags is None
            or list(flags.index) != list(range(len(self)))
            or pd.api.types.infer_dtype(flags) not in ("boolean", "empty")
        ):
            raise InputError(
                f"A mask needs True or False for each of these {len(self):,} cells: "
                "make it from this sweep's own table, as in s[s.df['iou'] < 0.5]."
            )
        return flags.index[flags.astype("boolean").fillna(False)]

    def _pick(self, positions: Iterable[int]) -> Sweep:
        return Sweep(self._runs, self._table.names, [self._table.picked[index] for index in positions])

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
            caution(
                f"{found.path} holds {len(run.records)} of its {run.header['cells']} cells: "
                "run the sweep again to finish it.",
                stacklevel=2,
            )
        runs.append(run)
    return Sweep(runs)
