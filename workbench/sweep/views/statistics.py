"""A table's means with their intervals, and paired comparisons of an axis's values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.checks import check_names
from workbench.errors import InputError
from workbench.sweep.scores import uncertainty
from workbench.sweep.scores.scorer import accepted_answers
from workbench.sweep.scores.text import expects_yes
from workbench.sweep.views.table import AVERAGED, Table

if TYPE_CHECKING:
    import pandas as pd

# Each as a cell's part of the numerator and of the denominator, from whether it said yes and should have.
_POPE = {
    "precision": lambda said, truth: (said * truth, said),
    "recall": lambda said, truth: (said * truth, truth),
    "f1": lambda said, truth: (2 * said * truth, said + truth),
    "yes_ratio": lambda said, truth: (said, 1),
}


def pope_measures(table: Table) -> list[str]:
    """The measures that a yes_no score brings. They exist for a set of cells, and so are not in `df`."""
    return [name for name in _POPE if "yes_no" in table.scores and name not in table.scores]


def check_measure(table: Table, name: str) -> None:
    numeric = {key for row in table.rows for key, value in row.items() if isinstance(value, int | float)}
    check_names("column of numbers", [name], [*sorted(numeric), *pope_measures(table)])


def resampled(table: Table) -> str:
    """What the intervals take to be a random sample. Seeds are, only if there is a single picture."""
    return "seeds" if "seed" in table.varied and len(set(table.pictures)) == 1 else "pictures"


def estimate(table: Table, measure: str, cells: Sequence[int]) -> uncertainty.Estimate:
    parts = _parts(table, measure, cells)
    return uncertainty.estimate(_array(list(parts.values())), _clusters(table, list(parts)))


def summary(table: Table, by: str | Sequence[str] | None) -> pd.DataFrame:
    frame = table.frame()
    default = [name for name in table.varied if name not in AVERAGED] or ["model"]
    keys = _names(by) or default
    check_names("column", keys, frame.columns)
    costs = [name for name in ("image_tokens", "answer_tokens", "seconds") if name not in keys]
    groups = frame.astype(dict.fromkeys(costs, float)).groupby(keys, sort=False, dropna=False)
    result = groups.agg(cells=("model", "size"), failed=("error", "count")).reset_index()
    members: list[list[int]] = [[] for _ in range(len(result))]
    for cell, group in enumerate(groups.ngroup()):
        members[group].append(cell)
    for name in (*table.scores.values(), *pope_measures(table)):
        if name not in keys:
            found = np.array([estimate(table, name, cells) for cells in members]).reshape(-1, 3)
            result[[name, f"{name}_low", f"{name}_high"]] = found
    result[costs] = groups[costs].mean().to_numpy()
    return result


def compare(table: Table, axis: str, score: str | None, by: str | Sequence[str] | None) -> pd.DataFrame:
    import pandas as pd

    check_names("axis", [axis], table.axes)
    if axis in ("row", "media"):
        raise InputError(f"Cells that differ in {axis} cannot be paired: use summary(by={axis!r}).")
    if len(values := table.values(axis)) < 2:
        raise InputError(f"{axis} has fewer than two values in these cells, so there is nothing to compare.")
    score, keys = score or table.first_score(), _names(by)
    check_measure(table, score)
    check_names("column", keys, [name for name in table.frame() if name != axis] if keys else [])
    parts, held = _parts(table, score, range(len(table.cells))), _held_axes(table, axis)
    # For each group of `by`, and each value of the axis: its cells, by what they must share to be a pair.
    groups: dict[str, dict[Any, dict[Hashable, int]]] = defaultdict(lambda: defaultdict(dict))
    labels = {}
    for cell, (place, row) in enumerate(zip(table.places, table.rows)):
        label = {key: row.get(key) for key in keys}
        labels[repr(label)] = label
        question = table.cells[cell][1]["prompt"] if "prompt" in held else None
        shared = (table.pictures[cell], place["row"], question, *(place.get(name) for name in held))
        groups[repr(label)][place.get(axis)][shared] = cell
    rows = []
    for group, sides in groups.items():
        for value in values[1:]:
            ours, theirs = sides[value], sides[values[0]]
            pairs = [(c, theirs[key]) for key, c in ours.items() if c in parts and theirs.get(key) in parts]
            found, p = uncertainty.difference(
                _array([parts[cell] for cell, _ in pairs]),
                _array([parts[cell] for _, cell in pairs]),
                _clusters(table, [cell for cell, _ in pairs]),
            )
            counts = {"pairs": len(pairs), "dropped": len(ours.keys() | theirs.keys()) - len(pairs)}
            figures = dict(zip(("difference", "low", "high", "p"), (*found, p)))
            rows.append(
                labels[group] | {axis: value, "baseline": values[0], "score": score} | counts | figures
            )
    if not any(row["pairs"] for row in rows):
        raise InputError(
            f"No question has a {score} under both {axis}={values[0]!r} and another value. A pair needs the "
            "same row, pictures and other settings: for unpaired means, use summary()."
        )
    found = pd.DataFrame(rows)
    return found.assign(p_holm=uncertainty.holm(found["p"].tolist()))


def _held_axes(table: Table, axis: str) -> list[str]:
    """What a pair must share. In joined runs, a setting may change together with the axis, and is let go."""

    def follows(name: str) -> bool:
        both = {(place.get(axis), place.get(name)) for place in table.places}
        return len(table.values(name)) > 1 and len(both) == len(table.values(axis))

    names = dict.fromkeys(["prompt", *table.varied])
    return [name for name in names if name not in (axis, "row", "media") and not follows(name)]


def _parts(table: Table, measure: str, cells: Sequence[int]) -> dict[int, tuple[float, float]]:
    """What each cell that has the measure adds to its numerator and its denominator."""
    rows = {cell: table.rows[cell] for cell in cells}
    if measure not in pope_measures(table):
        return {cell: (row[measure], 1) for cell, row in rows.items() if row.get(measure) is not None}
    parts = {}
    for cell, row in rows.items():
        truth = expects_yes(accepted_answers(row["expected"]))
        if row.get("yes_no") is not None and truth is not None:
            parts[cell] = _POPE[measure](int(truth == bool(row["yes_no"])), int(truth))
    return parts


def _clusters(table: Table, cells: Sequence[int]) -> np.ndarray:
    by_seed = resampled(table) == "seeds"
    keys = (table.places[cell].get("seed") if by_seed else table.pictures[cell] for cell in cells)
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)


def _array(parts: Sequence[tuple[float, float]]) -> np.ndarray:
    return np.array(parts, float).reshape(-1, 2)


def _names(by: str | Sequence[str] | None) -> list[str]:
    return [by] if isinstance(by, str) else [] if by is None else list(by)
