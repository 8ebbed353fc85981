"""From a sweep's arguments to its tasks. Every setting is checked here, before any compute."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

from workbench.cautions import caution
from workbench.checks import check_bool, check_names
from workbench.errors import InputError
from workbench.grammar import check_constraint, check_structured_outputs
from workbench.params import ANSWER_NAMES, SAMPLING_NAMES
from workbench.runtime.query import MEDIA_NAMES
from workbench.sweep.datasets.rows import READING_OPTIONS, Row, check_box_format, read_dataset
from workbench.sweep.datasets.templates import unfilled
from workbench.sweep.datasets.values import read_expected
from workbench.sweep.edits import plan_edits
from workbench.sweep.tasks import Combination, Tasks

MAX_CELLS = 1_000_000
OPTIONS = ("dataset", "expected", "score", "out", "capture", "executor", "workers", "use_tqdm")
_EDIT_OPTIONS = ("edits", "controls")


def plan_sweep(
    media: Any, prompt: Any, dataset: Any, expected: Any, settings: Mapping[str, Any]
) -> tuple[list[str], Tasks]:
    """The names of the axes, and the tasks. In the tasks' indices, the last axis varies fastest."""
    check_names(
        "setting",
        settings,
        ("system", *SAMPLING_NAMES, *MEDIA_NAMES, *ANSWER_NAMES, *OPTIONS, *READING_OPTIONS, *_EDIT_OPTIONS),
    )
    reading = {name: settings[name] for name in READING_OPTIONS if settings.get(name) is not None}
    edits, controls = settings.get("edits"), check_bool("controls", settings.get("controls", False))
    settings = {k: value for k, value in settings.items() if k not in (*READING_OPTIONS, *_EDIT_OPTIONS)}
    rows = _rows(media, dataset, expected, reading)
    if prompt is None and not any(row.prompt or row.error for row in rows):
        column = "" if dataset is None else ", or name the dataset's column, as in columns={'prompt': 'text'}"
        raise InputError(f"The sweep has no prompt: give prompt={column}.")
    given = {**({} if prompt is None else {"prompt": prompt}), **settings}
    values = {name: _values(name, value) for name, value in given.items()}
    _check_count(count := len(rows) * math.prod(map(len, values.values())))
    combinations = [Combination.of(dict(zip(values, chosen))) for chosen in product(*values.values())]
    if dataset is not None and (valid := next((row for row in rows if not row.error), None)):
        _check_columns(valid, values.get("prompt", []))

    planned = plan_edits(edits, controls, rows)
    _check_count(count * len(planned))
    if planned:
        combinations = [c._replace(asked=c.asked | {"edits": name}) for c in combinations for name in planned]
        given["edits"] = list(planned) if isinstance(edits, Mapping) or controls else None

    tasks = Tasks(rows, combinations, planned, strict=dataset is None)
    first = ["row"] if dataset is not None else ["media"] if isinstance(media, list | tuple) else []
    return [*first, *(name for name, value in given.items() if _is_axis(value, name))], tasks


def _check_count(cells: int) -> None:
    if cells > MAX_CELLS:
        raise InputError(f"The sweep has {cells:,} cells, but the limit is {MAX_CELLS:,}: split it.")


def _rows(media: Any, dataset: Any, expected: Any, reading: Mapping[str, Any]) -> list[Row]:
    if dataset is not None:
        for name, value in ("media", media), ("expected", expected):
            if value is not None:
                raise InputError(f"Both {name} and dataset= were given: put {name} in the dataset's rows.")
        rows = read_dataset(dataset, **reading)
        if rows is not dataset:  # else whoever read it has shown this
            print(rows.summary, file=sys.stderr)
        for message in rows.cautions:
            caution(message, stacklevel=5)
        return rows
    entries = media if isinstance(media, list | tuple) else [media]
    if not entries:
        raise InputError("media is an empty list, so there are no cells: give None for text alone.")
    check_box_format(reading.get("box_format"))
    answer, boxes = read_expected(expected, reading.get("box_format"))
    for name in reading.keys() - ({"box_format"} if boxes else set()):
        raise InputError(
            f"{name} says how to read a dataset, but there is none: give dataset=, or remove it."
        )
    requests = [() if e is None else tuple(e) if isinstance(e, list | tuple) else (e,) for e in entries]
    return [Row(request, expected=answer, boxes=boxes) for request in requests]


def _check_columns(row: Row, templates: Sequence[str]) -> None:
    """Warn of columns and templates that do less than they seem to."""
    if unused := row.columns.keys() & {"system", *SAMPLING_NAMES, *MEDIA_NAMES}:
        caution(
            f"Dataset columns are only copied to the table: to apply {', '.join(sorted(unused))}, "
            "give it as a keyword.",
            stacklevel=5,
        )
    if unknown := dict.fromkeys(text for template in templates for text in unfilled(template, row)):
        caution(
            f"The model gets {', '.join(unknown)} as written, because a prompt can quote only "
            + ", ".join(f"{{{name}}}" for name in dict.fromkeys(["prompt", *row.columns]))
            + ".",
            stacklevel=5,
        )


def _is_axis(value: Any, name: str = "") -> bool:
    is_list = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0
    # A flat list of choices is one value.
    return is_list and (name != "choices" or any(map(_is_axis, value)))


def _values(name: str, value: Any) -> list[Any]:
    if isinstance(value, set | frozenset | Iterator):
        raise InputError(f"{name} is a {type(value).__name__}, which has no lasting order: give a list.")
    if _is_axis(value) and not 0 < len(value) <= MAX_CELLS:
        raise InputError(f"{name} lists {len(value):,} values: give between 1 and {MAX_CELLS:,}.")
    values = [_plain(entry) for entry in (value if _is_axis(value, name) else [value])]
    if name in ("json_schema", "structured_outputs"):
        # As text, a schema can be saved and grouped by, and it keeps the order of its properties.
        check = partial(check_constraint, "json") if name == "json_schema" else check_structured_outputs
        return [None if v is None else json.dumps(check(name, v), ensure_ascii=False) for v in values]
    if name == "stop_token_ids":
        return [[entry] if isinstance(entry, int) else entry for entry in values]
    return values


def _plain(value: Any) -> Any:
    """With numpy's and torch's numbers as Python's."""
    if isinstance(value, Mapping):
        return {_plain(key): _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple | range | set | frozenset):
        return [_plain(entry) for entry in (sorted(value) if isinstance(value, set | frozenset) else value)]
    return value.tolist() if hasattr(value, "tolist") else value
