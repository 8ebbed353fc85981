"""From a sweep's arguments to its list of tasks. Every setting is checked here, before any compute."""

from __future__ import annotations

import hashlib
import json
import math
import sys
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

from workbench.checks import check_bool, check_names
from workbench.errors import InputError
from workbench.grammar import check_constraint, check_structured_outputs
from workbench.params import ANSWER_NAMES, SAMPLING_NAMES
from workbench.runtime.parsing import from_settings
from workbench.runtime.query import MEDIA_NAMES, MediaItem, Query
from workbench.sweep.datasets.inputs import Input, StoredInput
from workbench.sweep.datasets.pictures import StoredPicture
from workbench.sweep.datasets.rows import READING_OPTIONS, Row, check_box_format, read_dataset
from workbench.sweep.datasets.templates import as_asked, unfilled
from workbench.sweep.datasets.values import read_expected
from workbench.sweep.edits import CellEdits, plan_edits
from workbench.sweep.storage.folder import Record, Scratch

MAX_CELLS = 1_000_000
OPTIONS = ("dataset", "expected", "score", "out", "capture", "executor", "workers", "use_tqdm")
_EDIT_OPTIONS = ("edits", "controls")
_NO_EDITS = CellEdits()

Inputs = tuple[Input | StoredInput, ...]
_sorted_json = json.JSONEncoder(sort_keys=True).encode


@dataclass(frozen=True)
class Task:
    """One cell before it has run."""

    id: str  # the same in every sweep that makes this request
    inputs: Inputs
    prompt: str
    settings: Mapping[str, Any]  # for `llm.ask`, the system prompt included
    record: Record = field(default_factory=dict)  # what is saved, apart from the answer
    seed: int = 0  # serves if the settings have none
    edits: CellEdits = _NO_EDITS

    @property
    def has_inputs(self) -> bool:
        """False if its row names a file that cannot be read."""
        return len(self.inputs) == len(self.record["media"])

    def query(self, items: Sequence[MediaItem]) -> Query:
        return from_settings(list(items), self.prompt, self.settings)

    def answered(self, answer: Record) -> Record:
        """Its record with an answer, and with the hashes of pictures that were read only for that."""
        media = [entry | {"sha256": item.sha256} for entry, item in zip(self.record["media"], self.inputs)]
        unhashed = any("sha256" not in entry for entry in self.record["media"])
        return self.record | ({"media": media} if unhashed else {}) | {"answer": answer}

    def seeded(self, run_seed: int) -> Task:
        """A question keeps its seed over the settings, so noise does not pass for their effect."""
        question = _hash([run_seed, [item.key for item in self.inputs], self.prompt])
        seed = int(question, 16) % 2**31
        return Task(self.id, self.inputs, self.prompt, self.settings, self.record, seed, self.edits)


class _Combination(NamedTuple):
    """One value of each axis, in the forms that its cells need. They are made once, and shared."""

    asked: Record  # as it is saved
    settings: Mapping[str, Any]  # as `llm.ask` takes them
    canonical: Record  # as they are hashed

    @classmethod
    def of(cls, asked: Record) -> _Combination:
        settings = {name: value for name, value in asked.items() if name != "prompt"}
        if (n := from_settings(None, asked.get("prompt", ""), settings).params.n) != 1:
            raise InputError(f"n={n}, but a cell holds one answer: use seed=range({n}) for {n} samples.")
        canonical = {name: _canonical(value) for name, value in settings.items() if value is not None}
        return cls(json.loads(json.dumps(asked)), settings, canonical)


def plan_sweep(
    media: Any, prompt: Any, dataset: Any, expected: Any, settings: Mapping[str, Any]
) -> tuple[list[str], list[Task]]:
    """The names of the axes, and the tasks. The last axis varies fastest."""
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
    combinations = [_Combination.of(dict(zip(values, chosen))) for chosen in product(*values.values())]
    if dataset is not None and (valid := next((row for row in rows if not row.error), None)):
        _check_columns(valid, values.get("prompt", []))

    planned = plan_edits(edits, controls, rows)
    _check_count(count * len(planned))
    if planned:
        combinations = [c._replace(asked=c.asked | {"edits": name}) for c in combinations for name in planned]
        given["edits"] = list(planned) if isinstance(edits, Mapping) or controls else None

    tasks: list[Task] = []
    seen: Counter[str] = Counter()
    for number, (row, inputs) in enumerate(_with_inputs(rows, strict=dataset is None), 1):
        for combination in combinations:
            own = planned[combination.asked["edits"]][number - 1] if planned else _NO_EDITS
            tasks.append(_task(len(tasks), number, row, inputs, combination, own, seen))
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
        print(rows.summary, file=sys.stderr)
        for message in rows.cautions:
            warnings.warn(message, stacklevel=5)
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
        warnings.warn(
            f"Dataset columns are only copied to the table: to apply {', '.join(sorted(unused))}, "
            "give it as a keyword.",
            stacklevel=5,
        )
    if unknown := dict.fromkeys(text for template in templates for text in unfilled(template, row)):
        warnings.warn(
            f"The model gets {', '.join(unknown)} as written, because a prompt can quote only "
            + ", ".join(f"{{{name}}}" for name in dict.fromkeys(["prompt", *row.columns]))
            + ".",
            stacklevel=5,
        )


def _with_inputs(rows: list[Row], strict: bool) -> Iterator[tuple[Row, Inputs]]:
    """Read each file once. Unless `strict`, one that cannot be read fails only its own rows."""
    scratch = Scratch()

    def key(given: Any) -> Any:
        return given if isinstance(given, str) else id(given)

    def known(given: Any) -> Input | StoredInput:
        return StoredInput(given) if isinstance(given, StoredPicture) else read[key(given)].result()

    listed = (given for row in rows if not row.error for given in row.media)
    distinct = {key(given): given for given in listed if not isinstance(given, StoredPicture)}
    pool = ThreadPoolExecutor(8)
    try:
        read = {
            name: pool.submit(Input.of, given, f"media {number}", scratch)
            for number, (name, given) in enumerate(distinct.items(), 1)
        }
        for row in rows:
            try:
                inputs = () if row.error else tuple(map(known, row.media))
            except InputError as error:
                if strict:
                    raise
                row, inputs = replace(row, error=f"{row.place}: {error}"), ()
            yield row, inputs
    finally:
        pool.shutdown(cancel_futures=True)


def _task(
    index: int,
    number: int,
    row: Row,
    inputs: Inputs,
    combination: _Combination,
    edits: CellEdits,
    seen: Counter[str],
) -> Task:
    asked, settings, canonical = combination
    row = as_asked(row, asked.get("prompt"))
    prompt, error = row.prompt, row.error or edits.error
    if prompt is None:
        prompt, error = "", error or f"{row.place} has no prompt: fill it in."
    # A failed row must not take the id of one that asks the same with text alone.
    content = None if error else [[item.kind, item.key, _own_options(item)] for item in inputs]
    request = _hash([content, prompt, canonical | {"edits": edits.digest} if edits.digest else canonical])
    seen[request] += 1
    names = row.names or [item.name for item in inputs]
    media = [{"name": name} for name in names]
    for entry, item in zip(media, inputs):
        if isinstance(item, Input):
            entry["sha256"] = item.sha256
    boxes = list(row.box) if row.box else list(map(list, row.boxes))  # as JSON reads them back
    columns = dict(row.columns)
    optional = {"expected": row.expected, "expected_box": boxes, "columns": columns, "error": error}
    optional["edits"] = edits.record
    record: Record = {
        "id": _hash([request, seen[request]]),
        "index": index,
        "row": number,
        "media": media,
        "prompt": prompt,
        "asked": asked,
        **{name: value for name, value in optional.items() if value},
    }
    return Task(record["id"], inputs, prompt, settings, record, edits=edits)


def _own_options(item: Input | StoredInput) -> Record:
    return item.options.given() if isinstance(item, Input) else {}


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


def _canonical(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _hash(value: Any) -> str:
    return hashlib.sha256(_sorted_json(value).encode()).hexdigest()[:20]
