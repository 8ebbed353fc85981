"""Lay the cells of one or more runs out as rows with named columns."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from workbench.errors import InputError
from workbench.sweep.storage.folder import Record
from workbench.sweep.storage.saved import MEASURES, SavedRun, coordinates, measures

if TYPE_CHECKING:
    import pandas as pd

# A mean is taken over these. The other axes are what is being compared.
AVERAGED = ("row", "media", "seed")
_OWN = ("model", "row", "media", "prompt", "question", "seed", "text", "expected", "expected_box", "error")


class Table:
    def __init__(
        self, runs: Sequence[SavedRun], names: Sequence[str] | None, picked: Sequence[int] | None = None
    ) -> None:
        """`picked` keeps only these of the runs' cells, in this order. The columns stay the same."""
        self.runs = runs
        self._values: dict[str, list[Any]] = {}
        self.names = _names(runs) if names is None else list(names)
        if isinstance(names, str) or len(set(self.names)) != len(runs) or len(self.names) != len(runs):
            raise InputError(f"names={names!r}: give {len(runs)} different names, one for each run.")
        self.cells = [(run, record) for run in runs for record in run.records]
        self.places = [
            {"model": name, **coordinates(record)}
            for run, name in zip(runs, self.names)
            for record in run.records
        ]
        self.asked = _union(record["asked"] for _, record in self.cells)
        self.axes = _union(run.header["axes"] for run in runs)
        if len(runs) > 1:
            # What each run held fixed is an axis too, if they held it at different values.
            fixed = [*([] if "row" in self.axes else ["media"]), *self.asked]
            self.axes = _union([["model"], self.axes, [name for name in fixed if len(self.values(name)) > 1]])
        self.total = len(self.cells)
        self.picked = range(self.total) if picked is None else picked
        self.cells, self.places = [self.cells[i] for i in self.picked], [self.places[i] for i in self.picked]
        self._values.clear()

    def values(self, name: str) -> list[Any]:
        if name not in self._values:
            self._values[name] = list(dict.fromkeys(place.get(name) for place in self.places))
        return list(self._values[name])

    @cached_property
    def short_names(self) -> dict[str, dict[Any, str]]:
        """Media and models without their folders, if that still tells them apart."""
        found = {}
        for axis, names in ("media", self.values("media")), ("model", self.names):
            full = {name: name for name in names if name}
            short = {name: " + ".join(PurePath(part).name for part in name.split(" + ")) for name in full}
            found[axis] = short if len(set(short.values())) == len(full) else full
        return found

    @cached_property
    def varied(self) -> list[str]:
        return [name for name in self.axes if len(self.values(name)) > 1]

    @cached_property
    def pictures(self) -> list[Hashable]:
        """What each cell asks about: its media's content, or its row if it is text alone."""
        return [
            tuple(item.get("sha256", item["name"]) for item in record["media"]) or record["row"]
            for _, record in self.cells
        ]

    @cached_property
    def scores(self) -> dict[str, str]:
        """The column of each score."""
        names = _union(record.get("scores", {}) for run in self.runs for record in run.records)
        return {name: f"score_{name}" if name in (*_OWN, *MEASURES, *self.asked) else name for name in names}

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        taken = {*_OWN, *MEASURES, *self.asked, *self.scores.values()}
        return [self._row(place, record, taken) for place, (_, record) in zip(self.places, self.cells)]

    def frame(self) -> pd.DataFrame:
        import pandas as pd

        filled = _union([k for k, v in row.items() if v is not None] for row in self.rows)
        first = ["model", *["row"] * ("row" in self.axes), "media", "prompt", *self.axes, *self.asked]
        optional = [n for n in ("question", "seed") if n in filled]
        expected = [n for n in ("expected", "expected_box") if n in filled]
        measured = [n for n in MEASURES if n in filled or n not in ("size", "frames")]
        columns = _union([first, optional, ["text"], expected, self.scores.values(), measured, ["error"]])
        frame = pd.DataFrame(self.rows, columns=_union([columns, [n for n in filled if n != "row"]]))
        for name in frame.columns:
            # pandas would make floats of whole numbers that have gaps, and so round a large seed.
            values = [row.get(name) for row in self.rows]
            if None in values and {type(v) for v in values} == {int, type(None)}:
                wide = any(v is not None and not -(2**63) <= v < 2**63 for v in values)
                frame[name] = pd.Series(values, dtype=object if wide else "Int64")
        return frame

    def first_score(self) -> str:
        if not self.scores:
            raise InputError("The sweep has no scores: add one with evaluate(), or name a column as score=.")
        return next(iter(self.scores.values()))

    def _row(self, place: dict[str, Any], record: Record, taken: set[str]) -> dict[str, Any]:
        answer = record.get("answer", {})
        row = {**place, "text": answer.get("text"), **measures(record), "error": record.get("error")}
        if row.get("seed") is None and "seed" not in self.axes:
            row["seed"] = answer.get("settings", {}).get("seed")
        if record["prompt"] != place["prompt"]:
            row["question"] = record["prompt"]
        row |= {name: record.get(name) for name in ("expected", "expected_box")}
        row |= {self.scores[name]: value for name, value in record.get("scores", {}).items()}
        return row | {f"dataset_{k}" if k in taken else k: v for k, v in record.get("columns", {}).items()}


def _names(runs: Sequence[SavedRun]) -> list[str]:
    """The models' names, with whatever first tells apart runs of the same model."""
    models = [run.header["model"] for run in runs]
    folders = [f"run {n}" if run.folder.temporary else run.folder.path.name for n, run in enumerate(runs, 1)]
    adapters = [model.get("adapter") and PurePath(model["adapter"]).name for model in models]
    widths, dtypes = ([model.get(name) for model in models] for name in ("quantization", "dtype"))
    for details in [None] * len(runs), adapters, widths, dtypes, folders:
        names = [model["name"] + (f" ({more})" if more else "") for model, more in zip(models, details)]
        if len(set(names)) == len(names):
            return names
    return [f"{model['name']} (run {number})" for number, model in enumerate(models, 1)]


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))
