"""Choose what a sweep's grid, page and plots show. `viz` draws them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from workbench.checks import check_int, check_names
from workbench.errors import InputError
from workbench.grounding import Box, Point
from workbench.sweep.cell import Cell
from workbench.sweep.scores.scorer import BUILT_IN
from workbench.sweep.storage.folder import Record
from workbench.sweep.views.table import AVERAGED, Table
from workbench.viz import grid, html

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BUDGETS = ("max_pixels", "total_pixels", "min_pixels", "nframes", "fps", "max_frames")
_MAX_COLUMNS = 5
_MAX_LINES = 12
_MAX_MEANS = 40
_TITLES = {
    "iou": "IoU",
    "accuracy": "Accuracy at IoU 0.5",
    "exact_match": "Exact match",
    "answer_tokens": "Answer tokens",
    "image_tokens": "Image tokens",
    "prompt_tokens": "Prompt tokens",
    "logprob": "Log-probability of the answer",
    "seconds": "Seconds",
    "cells": "Cells",
    "failed": "Failed",
}


@dataclass(frozen=True, repr=False)
class Html:
    """Shows itself in a notebook. `str()` gives its markup."""

    parts: Sequence[str]

    def _repr_html_(self) -> str:
        return html.fragment(*self.parts)

    __str__ = _repr_html_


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
    labelled = [[(name, _shown(table, name, value)) for name, value in zip(across, key)] for key in headings]
    fixed = {name: table.places[0].get(name) for name in table.asked if name not in table.varied}
    question = fixed.pop("prompt", None) if "row" not in table.axes else None
    facts = {name: _shown(table, name, value) for name, value in fixed.items() if value is not None}
    models = " · ".join(_shown(table, "model", name) for name in table.names)
    parts: list[str] = [grid.heading(question or _shape(table), {"model": models, **facts})]
    if table.scores and set(table.varied) & set(AVERAGED):
        parts.append(_summary(table))
    return [*parts, grid.answers(labelled, bands), grid.notes(notes)]


def page(table: Table, notes: Sequence[str], columns: Any) -> str:
    heading, *parts = overview(table, notes, columns, None)
    compared = [name for name in table.varied if name not in AVERAGED]
    if table.scores and compared and len(_lines(table, _default_x(table))) <= _MAX_LINES:
        from workbench.viz.plots import as_picture

        figures = [as_picture(plot(table, score, None)) for score in list(table.scores.values())[:2]]
        parts.insert(len(parts) - 2, grid.figures(figures))
    parts += [
        grid.notes([_origin(run.header, session) for session in run.header["sessions"]]) for run in table.runs
    ]
    return html.page("Sweep", heading, *parts)


def _origin(header: Record, session: Record) -> str:
    model = header["model"]
    versions = ", ".join(f"{library} {number}" for library, number in session["versions"].items())
    return (
        f"{model['name']} ({model['fingerprint'][:12]}) in {model['dtype']} on {session['device']}, with "
        f"{session['kernels']} kernels and the run seed {header['seed']}. "
        f"Started {session['started']}; {versions}."
    )


def plot(table: Table, y: str | None, x: str | None) -> Figure:
    from workbench.viz.plots import Series, line_plot

    numeric = {name for row in table.rows for name, value in row.items() if isinstance(value, int | float)}
    if not table.varied or not any(row["error"] is None for row in table.rows):
        raise InputError("There is nothing to plot: a plot needs answers, and an axis of two values or more.")
    y, x = y or next(iter(table.scores.values()), "logprob"), x or _default_x(table)
    check_names("column of numbers", [y], numeric)
    check_names("axis", [x], [*table.axes, "image_tokens"])
    # The tokens differ from picture to picture, so each budget stands at its mean.
    axis = _default_x(table) if x == "image_tokens" else x
    lines = _lines(table, axis)
    if len(lines) > _MAX_LINES:
        raise InputError(f"The other axes make {len(lines)} lines, too many to read: plot from summary().")
    values = table.values(axis)
    on_scale = x == "image_tokens" or all(type(value) in (int, float) for value in values)
    series = []
    for label, rows in lines.items():
        points: dict[Any, list[dict[str, Any]]] = defaultdict(list)
        for row in rows:
            if row.get(y) is not None:
                points[row.get(axis)].append(row)
        samples = {}
        for value, found in points.items():
            by_seed: dict[Any, list[float]] = defaultdict(list)
            for row in found:
                by_seed[row["seed"] if "seed" in table.varied else None].append(row[y])
            at = fmean(row[x] for row in found) if x != axis else value if on_scale else values.index(value)
            samples[value] = (at, [fmean(scores) for scores in by_seed.values()])
        series.append(Series(label, sorted(samples.values())))
    ticks = {v if on_scale else i: _shown(table, axis, v) for i, v in enumerate(values)}
    if x != axis:
        ticks = {at: f"{at:,.0f}" for line in series for at, _ in line.points}
    seeds = len(table.values("seed")) if "seed" in table.varied and axis != "seed" else 0
    caption = f"Mean and range over {seeds} seeds" if seeds else ""
    return line_plot(
        series,
        ticks,
        _TITLES.get(x, x),
        _TITLES.get(y, y),
        caption,
        categories=not on_scale,
        unit=y in BUILT_IN,
    )


def _default_x(table: Table) -> str:
    compared = [name for name in table.varied if name not in AVERAGED]
    numeric = [name for name in compared if isinstance(table.values(name)[0], int | float)]
    return next(name for name in (*_BUDGETS, *numeric, *compared, *table.varied) if name in table.varied)


def _lines(table: Table, x: str) -> dict[str, list[dict[str, Any]]]:
    others = [name for name in table.varied if name != x and name not in AVERAGED]
    lines = defaultdict(list)
    for row in table.rows:
        shown = {name: _shown(table, name, row.get(name)) for name in others}
        lines[", ".join(v if k in ("model", "prompt") else f"{k} {v}" for k, v in shown.items())].append(row)
    return lines


def _across(table: Table, columns: Any) -> list[str]:
    """By default the models or budgets, then whichever other settings still fit."""
    if columns is not None:
        names = [columns] if isinstance(columns, str) else list(columns)
        check_names("axis", names, table.axes)
        return names
    settings = [name for name in table.varied if name not in ("row", "media", "prompt")]
    settings.sort(key=lambda name: (name != "model", name not in _BUDGETS, name == "seed"))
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
    labels = [(name, _shown(table, name, place.get(name))) for name in down if name not in ("row", "prompt")]
    if "row" in table.axes and "row" not in across:
        labels.insert(0, (f"row {place['row']}", _shown(table, "media", place["media"])))
    if "prompt" not in across and ("prompt" in down or "row" in table.axes):
        labels.insert(
            int(bool(labels) and ("row" in table.axes or "media" in down)), ("prompt", cell.question)
        )
    if cell.expected is not None and "row" not in across:
        accepted = [cell.expected] if isinstance(cell.expected, str) else cell.expected
        labels.append(("expected", " | ".join(dict.fromkeys(accepted))))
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
    tile = grid.Tile(cell.text, facts, scores, cut=row["finish_reason"] == "length")
    if with_picture and (picture := cell._preview()):
        regions: list[Box | Point] = [*cell.boxes, *cell.points]
        if timed := len(cell._answer.get("frames", [])):
            regions = []  # they belong to other frames than the preview
            if frames := cell._marked_frames():
                picture, seconds, regions = frames[0]
                tile = replace(tile, facts=[f"at {seconds:.2f} s (1 of {timed} marked frames)", *facts])
        return replace(tile, picture=grid.marked(picture, cell._source_size, regions, cell.expected_box))
    return tile


def _summary(table: Table) -> Markup:
    frame = table.summary(None)
    if not frame["failed"].any():
        del frame["failed"]
    digits = {"image_tokens": 0, "answer_tokens": 1, "seconds": 2, "cells": 0, "failed": 0}
    digits |= dict.fromkeys(table.scores.values(), 3)

    def shown(name: str, value: Any) -> str:
        if value is None or str(value) in ("nan", "<NA>"):
            return "" if name in digits else "default"
        return f"{value:,.{digits[name]}f}" if name in digits else _shown(table, name, value)

    rows = [[shown(*pair) for pair in row.items()] for row in frame.head(_MAX_MEANS).to_dict("records")]
    more = [f"These are {len(rows)} of {len(frame):,} settings: summary() has all."] * (
        len(rows) < len(frame)
    )
    return html.table([_TITLES.get(name, name) for name in frame.columns], rows) + grid.notes(more)


def _shape(table: Table) -> str:
    counts = [f"{len(table.values(name)):,} {_PLURALS.get(name, name)}" for name in table.varied]
    return " × ".join(counts) or f"{len(table.cells)} cell{'s' * (len(table.cells) != 1)}"


_PLURALS = {
    **{name: name + "s" for name in ("row", "prompt", "model", "seed", "temperature")},
    "max_pixels": "pixel budgets",
    "fps": "frame rates",
}


def _shown(table: Table, name: str, value: Any) -> str:
    if value is None:
        return "none" if name == "media" else "default"
    if name in ("media", "model"):
        return table.short_names[name][value]
    if isinstance(value, bool) or name == "seed":
        return str(value)
    if isinstance(value, int | float):
        return f"{int(value):,}" if value == int(value) else f"{value:.6g}"
    return repr(value) if name == "stop" else str(value)
