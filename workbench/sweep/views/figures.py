"""Choose what a sweep's grid and page show. `viz` draws them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from markupsafe import Markup

from workbench.checks import check_int, check_names
from workbench.grounding import Box, Point
from workbench.sweep.cell import Cell
from workbench.sweep.scores.scorer import accepted_answers
from workbench.sweep.storage.folder import Record
from workbench.sweep.views import curves, statistics
from workbench.sweep.views.labels import BUDGETS, TITLES, shown
from workbench.sweep.views.table import AVERAGED, Table
from workbench.viz import grid, html

if TYPE_CHECKING:
    import pandas as pd

_MAX_COLUMNS = 5
_MAX_MEANS = 40


@dataclass(frozen=True, repr=False)
class Html:
    """Shows itself in a notebook. `str()` gives its markup."""

    parts: Sequence[str]

    def _repr_html_(self) -> str:
        return html.fragment(*self.parts)

    __str__ = _repr_html_


class Means(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def overview(table: Table, notes: Sequence[str], columns: Any, limit: int | None) -> list[str]:
    limit = len(table.cells) if limit is None else check_int("limit", limit, 1)
    across = _across(table, columns)
    down = [name for name in table.varied if name not in across]
    headings = list(dict.fromkeys(tuple(place.get(name) for name in across) for place in table.places))
    rows: dict[tuple[Any, ...], dict[tuple[Any, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, place in enumerate(table.places):
        key = (*(place.get(name) for name in down), *_subject(table, index, across))
        rows[key][tuple(place.get(name) for name in across)].append(index)
    kept = list(rows.values())[: max(1, limit // max(1, len(headings)))]
    cells = {
        index: Cell(table.cells[index][1], table.cells[index][0].folder)
        for row in kept
        for indices in row.values()
        for index in indices
    }
    bands: list[grid.Band] = []
    previous = None
    for row in kept:
        indices = [index for stack in row.values() for index in stack]
        cell = next((cells[index] for index in indices if not cells[index].error), cells[indices[0]])
        # Where nothing is marked, one picture beside the row says all that a copy in each cell would.
        in_tiles = bool({"media", "row"} & set(across)) or any(_is_marked(cells[i]) for i in indices)
        labels = _row_labels(table, table.places[indices[0]], cell, down, across)
        picture = None if in_tiles or cell._record["media"] == previous else cell._preview()
        previous = cell._record["media"]
        tiles = [[_tile(cells[i], table.rows[i], in_tiles) for i in row.get(key, [])] for key in headings]
        bands.append(grid.Band(labels, tiles, picture))
    if any(cell.expected_box for cell in cells.values()):
        notes = ["Dashed boxes are the expected ones.", *notes]
    if len(cells) < len(table.cells):
        more = "grid(limit=None), to_html(path) and df have all"
        notes = [*notes, f"These are {len(cells):,} of {len(table.cells):,} cells: {more}."]
    labelled = [[(name, shown(table, name, value)) for name, value in zip(across, key)] for key in headings]
    parts: list[str] = [heading(table)]
    # The mean of cells that were picked by their score would mislead.
    if table.scores and set(table.varied) & set(AVERAGED) and len(table.cells) == table.total:
        header, lines, remarks = means(table, statistics.summary(table, None))
        parts.append(html.table(header, lines) + grid.notes(remarks))
    return [*parts, grid.answers(labelled, bands), grid.notes(notes)]


def heading(table: Table) -> Markup:
    """The sweep's shape, its models and the settings that it holds fixed."""
    fixed = {name: table.values(name)[0] for name in table.asked if len(table.values(name)) == 1}
    question = fixed.pop("prompt", None) if "row" not in table.axes else None
    facts = {name: shown(table, name, value) for name, value in fixed.items() if value is not None}
    models = " · ".join(shown(table, "model", name) for name in table.names)
    return grid.heading(question or _shape(table), {"model": models, **facts})


def cell_by_cell(table: Table) -> Markup:
    """A band for each cell, in order, with its picture and its value on every axis."""
    bands = []
    for (run, record), place, row in zip(table.cells, table.places, table.rows):
        cell = Cell(record, run.folder)
        bands.append(grid.Band(_row_labels(table, place, cell, table.axes, ()), [[_tile(cell, row, True)]]))
    return grid.answers([[]], bands)


def page(table: Table, notes: Sequence[str], columns: Any) -> str:
    top, *parts = overview(table, notes, columns, None)
    compared = [name for name in table.varied if name not in AVERAGED]
    scored = [name for name in table.scores.values() if any(name in row for row in table.rows)]
    if scored and compared and len(curves.lines(table, curves.default_x(table))) <= curves.MAX_LINES:
        from workbench.viz.plots import as_picture

        figures = [as_picture(curves.plot(table, score, None)) for score in scored[:2]]
        parts.insert(len(parts) - 2, grid.figures(figures))
    parts += [
        grid.notes([_origin(run.header, session) for session in run.header["sessions"]]) for run in table.runs
    ]
    return html.page("Sweep", top, *parts)


def _origin(header: Record, session: Record) -> str:
    model = header["model"]
    name = model["name"] + (f" with the adapter {model['adapter']}" if "adapter" in model else "")
    weights = f" with {model['quantization']} weights," if model.get("quantization") else ""
    versions = ", ".join(f"{library} {number}" for library, number in session["versions"].items())
    return (
        f"{name} ({model['fingerprint'][:12]}){weights} in {model['dtype']} on {session['device']}, with "
        f"{session['kernels']} kernels and the run seed {header['seed']}. "
        f"Started {session['started']}; {versions}."
    )


def _across(table: Table, columns: Any) -> list[str]:
    """By default the models or budgets, then whichever other settings still fit."""
    if columns is not None:
        names = [columns] if isinstance(columns, str) else list(columns)
        check_names("axis", names, table.axes)
        return names
    if list(table.picked) != sorted(table.picked):
        return []  # ranked cells are read from the top down
    settings = [name for name in table.varied if name not in ("row", "media", "prompt")]
    settings.sort(key=lambda name: (name != "model", name not in BUDGETS, name == "seed"))
    names = []
    for name in settings or [name for name in ("prompt", "media") if name in table.varied][:1]:
        if math.prod(len(table.values(axis)) for axis in (*names, name)) <= _MAX_COLUMNS + (not names):
            names.append(name)
    return names


def _subject(table: Table, index: int, across: Sequence[str]) -> tuple[Any, ...]:
    """What a band's cells must share beyond its labels: two runs' row 1 or "media 1" need not be the same."""
    if {"media", "row"} & set(across):
        return ()
    record = table.cells[index][1]
    pictures = (item.get("sha256") for item in record["media"])
    return (*pictures, None if "prompt" in across else record["prompt"])


def _row_labels(
    table: Table, place: dict[str, Any], cell: Cell, down: Sequence[str], across: Sequence[str]
) -> list[tuple[str, str]]:
    labels = [(name, shown(table, name, place.get(name))) for name in down if name not in ("row", "prompt")]
    if "row" in table.axes and "row" not in across:
        labels.insert(0, (f"row {place['row']}", shown(table, "media", place["media"])))
    if "prompt" not in across and ("prompt" in down or "row" in table.axes):
        labels.insert(
            int(bool(labels) and ("row" in table.axes or "media" in down)), ("prompt", cell.question)
        )
    if cell.expected is not None and "row" not in across:
        labels.append(("expected", " | ".join(dict.fromkeys(accepted_answers(cell.expected)))))
    return labels


def _is_marked(cell: Cell) -> bool:
    return bool(cell.boxes or cell.points or cell.expected_box)


def _tile(cell: Cell, row: dict[str, Any], with_picture: bool) -> grid.Tile:
    if cell.error:
        return grid.Tile(cell.error, failed=True)
    facts = [f"{row['frames']} frames"] if row["frames"] else []
    facts += [f"{row['image_tokens']:,} image tokens"] if row["image_tokens"] else []
    facts += [f"{row['answer_tokens']:,} out", f"{row['seconds']:.2f} s"]
    scores = {"IoU" if name == "iou" else name: value for name, value in cell.scores.items()}
    if "IoU" in scores:
        scores.pop("accuracy", None)  # it says no more than the IoU does
    facts += ["coordinates not read"] if cell.box_warning else []
    facts = facts + ["ended inside its reasoning"] * (cell._parts.final is None)
    cut = row["finish_reason"] == "length"
    tile = grid.Tile(cell.final_text, facts, scores, cut=cut, reasoning=cell.reasoning)
    if with_picture and (picture := cell._preview()):
        regions: list[Box | Point] = [*cell.boxes, *cell.points]
        if timed := len(cell._answer.get("frames", [])):
            regions = []  # they belong to other frames than the preview
            if frames := cell._marked_frames():
                picture, seconds, regions = frames[0]
                tile = replace(tile, facts=[f"at {seconds:.2f} s (1 of {timed} marked frames)", *facts])
        return replace(tile, picture=grid.marked(picture, cell._source_size, regions, cell.expected_boxes))
    return tile


def means(table: Table, frame: pd.DataFrame) -> Means:
    """The table's summary as text, with each interval beside its mean."""
    scores = [*table.scores.values(), *statistics.pope_measures(table)]
    hidden = {f"{name}_{end}" for name in scores for end in ("low", "high")}
    hidden |= set() if frame["failed"].any() else {"failed"}
    columns = [name for name in frame.columns if name not in hidden]
    digits = {"image_tokens": 0, "answer_tokens": 1, "seconds": 2, "cells": 0, "failed": 0}
    digits |= dict.fromkeys(scores, 3)

    def text(name: str, row: dict[Any, Any]) -> str:
        if (value := row[name]) is None or str(value) in ("nan", "<NA>"):
            return "" if name in digits else "default"
        if name in scores and not math.isnan(low := row[f"{name}_low"]):
            return f"{value:,.3f} [{low:,.3f}, {row[f'{name}_high']:,.3f}]"
        return f"{value:,.{digits[name]}f}" if name in digits else shown(table, name, value)

    rows = [[text(name, row) for name in columns] for row in frame.head(_MAX_MEANS).to_dict("records")]
    more = [f"These are {len(rows)} of {len(frame):,} settings: summary() has all."] * (
        len(rows) < len(frame)
    )
    if frame[[f"{name}_low" for name in scores]].notna().any(axis=None):
        more.append(f"In brackets are 95% intervals over {statistics.resampled(table)}.")
    return Means([TITLES.get(name, name) for name in columns], rows, more)


def _shape(table: Table) -> str:
    counts = [f"{len(table.values(name)):,} {_PLURALS.get(name, name)}" for name in table.varied]
    return " × ".join(counts) or f"{len(table.cells)} cell{'s' * (len(table.cells) != 1)}"


_PLURALS = {
    **{name: name + "s" for name in ("row", "prompt", "model", "seed", "temperature")},
    "max_pixels": "pixel budgets",
    "fps": "frame rates",
}
