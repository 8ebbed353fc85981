"""Choose the lines, points and intervals of a sweep's plot. `viz` draws them."""

from __future__ import annotations

from collections import defaultdict
from statistics import fmean
from typing import TYPE_CHECKING, Any

from workbench.checks import check_names
from workbench.errors import InputError
from workbench.sweep.scores.scorer import BUILT_IN
from workbench.sweep.views import statistics
from workbench.sweep.views.labels import BUDGETS, TITLES, shown
from workbench.sweep.views.table import AVERAGED, Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_LINES = 12
_COSTS = ("image_tokens", "seconds")


def plot(
    table: Table, y: str | None, x: str | None, ax: Axes | None = None, width: float | None = None
) -> Figure:
    from workbench.viz.plots import Series, line_plot

    if not table.varied or not any(row["error"] is None for row in table.rows):
        raise InputError("There is nothing to plot: a plot needs answers, and an axis of two values or more.")
    y, x = y or next(iter(table.scores.values()), "logprob"), x or default_x(table)
    statistics.check_measure(table, y)
    check_names("axis", [x], [*table.axes, *_COSTS])
    # A cost differs from picture to picture, so each budget stands at its mean.
    axis = default_x(table) if x in _COSTS else x
    if len(found := lines(table, axis)) > MAX_LINES:
        raise InputError(f"The other axes make {len(found)} lines, too many to read: plot from summary().")
    values = table.values(axis)
    on_scale = x in _COSTS or all(type(value) in (int, float) for value in values)
    series = []
    for label, cells in found.items():
        groups: dict[Any, list[int]] = defaultdict(list)
        for cell in cells:
            if table.rows[cell]["error"] is None:
                groups[table.rows[cell].get(axis)].append(cell)
        points = []
        for value, members in groups.items():
            at = value if on_scale else values.index(value)
            at = fmean(table.rows[cell][x] for cell in members) if x in _COSTS else at
            points.append((at, statistics.estimate(table, y, members)))
        points.sort()
        series.append(Series(label, [(at, [e.value]) for at, e in points], [e[1:] for _, e in points]))
    ticks = {v if on_scale else i: shown(table, axis, v) for i, v in enumerate(values)}
    if x in _COSTS:
        form = "{:,.0f}" if x == "image_tokens" else "{:.3g}"
        ticks = {at: form.format(at) for line in series for at, _ in line.points}
    has_intervals = any(low <= high for line in series for low, high in line.intervals)
    return line_plot(
        series,
        ticks,
        TITLES.get(x, x),
        TITLES.get(y, y),
        f"95% intervals over {statistics.resampled(table)}" if has_intervals else "",
        categories=not on_scale,
        unit=y in (*BUILT_IN, *statistics.pope_measures(table)),
        axes=ax,
        width=width,
    )


def default_x(table: Table) -> str:
    compared = [name for name in table.varied if name not in AVERAGED]
    numeric = [name for name in compared if isinstance(table.values(name)[0], int | float)]
    return next(name for name in (*BUDGETS, *numeric, *compared, *table.varied) if name in table.varied)


def lines(table: Table, x: str) -> dict[str, list[int]]:
    """The cells of each line, by its label."""
    others = [name for name in table.varied if name != x and name not in AVERAGED]
    found = defaultdict(list)
    for cell, row in enumerate(table.rows):
        texts = {name: shown(table, name, row.get(name)) for name in others}
        found[", ".join(v if k in ("model", "prompt") else f"{k} {v}" for k, v in texts.items())].append(cell)
    return found
