"""From a sweep's arguments to its list of tasks. Every setting is checked here, before any compute."""

from __future__ import annotations

import hashlib
import json
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from workbench.checks import check_names
from workbench.errors import InputError
from workbench.params import SAMPLING_NAMES
from workbench.runtime.parsing import from_settings
from workbench.runtime.query import MEDIA_NAMES, MediaItem, Query
from workbench.sweep.datasets.inputs import Input
from workbench.sweep.datasets.rows import Row, fill_in, read_dataset, read_expected, unfilled
from workbench.sweep.storage.folder import Record, Scratch

MAX_CELLS = 1_000_000
OPTIONS = ("dataset", "expected", "score", "out", "capture", "executor", "workers", "use_tqdm")


@dataclass(frozen=True)
class Task:
    """One cell before it has run."""

    id: str  # the same in every sweep that makes this request
    inputs: tuple[Input, ...]
    prompt: str
    settings: Mapping[str, Any]  # for `llm.ask`, the system prompt included
    record: Record = field(default_factory=dict)  # what is saved, apart from the answer
    seed: int = 0  # serves if the settings have none

    @property
    def has_inputs(self) -> bool:
        """False if its row names a file that cannot be read."""
        return len(self.inputs) == len(self.record["media"])

    def query(self, items: Sequence[MediaItem]) -> Query:
        return from_settings(list(items), self.prompt, self.settings)

    def seeded(self, run_seed: int) -> Task:
        """A question keeps its seed over the settings, so noise does not pass for their effect."""
        question = _hash([run_seed, [item.sha256 for item in self.inputs], self.prompt])
        return replace(self, seed=int(question, 16) % 2**31)


def plan_sweep(
    media: Any, prompt: Any, dataset: Any, expected: Any, settings: Mapping[str, Any]
) -> tuple[list[str], list[Task]]:
    """The names of the axes, and the tasks. The last axis varies fastest."""
    check_names("setting", settings, ("system", *SAMPLING_NAMES, *MEDIA_NAMES, *OPTIONS))
    rows = _rows(media, dataset, expected)
    if prompt is None and not any(row.prompt or row.error for row in rows):
        source = (
            "give prompt=" if dataset is None else "give prompt=, or add a 'prompt' column to the dataset"
        )
        raise InputError(f"The sweep has no prompt: {source}.")
    given = {**({} if prompt is None else {"prompt": prompt}), **settings}
    values = {name: _values(name, value) for name, value in given.items()}
    if (count := len(rows) * math.prod(map(len, values.values()))) > MAX_CELLS:
        raise InputError(f"The sweep has {count:,} cells, but the limit is {MAX_CELLS:,}: split it.")
    combinations = [dict(zip(values, chosen)) for chosen in product(*values.values())]
    for asked in combinations:
        _check(asked)
    if dataset is not None and (valid := next((row for row in rows if not row.error), None)):
        _check_columns(valid, values.get("prompt", []))

    tasks: list[Task] = []
    seen: Counter[str] = Counter()
    for number, (row, inputs) in enumerate(_with_inputs(rows, strict=dataset is None), 1):
        for asked in combinations:
            tasks.append(_task(len(tasks), number, row, inputs, asked, seen))
    first = ["row"] if dataset is not None else ["media"] if isinstance(media, list | tuple) else []
    return [*first, *(name for name, value in given.items() if _is_axis(value))], tasks


def _rows(media: Any, dataset: Any, expected: Any) -> list[Row]:
    if dataset is not None:
        for name, value in ("media", media), ("expected", expected):
            if value is not None:
                raise InputError(f"Both {name} and dataset= were given: put {name} in the dataset's rows.")
        return read_dataset(dataset)
    entries = media if isinstance(media, list | tuple) else [media]
    if not entries:
        raise InputError("media is an empty list, so there are no cells: give None for text alone.")
    answer, box = read_expected(expected)
    requests = [() if e is None else tuple(e) if isinstance(e, list | tuple) else (e,) for e in entries]
    return [Row(request, expected=answer, box=box) for request in requests]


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


def _with_inputs(rows: list[Row], strict: bool) -> Iterator[tuple[Row, tuple[Input, ...]]]:
    """Read each file once. Unless `strict`, one that cannot be read fails only its own rows."""
    scratch = Scratch()

    def key(given: Any) -> Any:
        return given if isinstance(given, str) else id(given)

    distinct = {key(given): given for row in rows if not row.error for given in row.media}
    pool = ThreadPoolExecutor(8)
    try:
        read = {
            name: pool.submit(Input.of, given, f"media {number}", scratch)
            for number, (name, given) in enumerate(distinct.items(), 1)
        }
        for row in rows:
            try:
                inputs = () if row.error else tuple(read[key(given)].result() for given in row.media)
            except InputError as error:
                if strict:
                    raise
                row, inputs = replace(row, error=f"{row.place}: {error}"), ()
            yield row, inputs
    finally:
        pool.shutdown(cancel_futures=True)


def _task(
    index: int, number: int, row: Row, inputs: tuple[Input, ...], asked: Record, seen: Counter[str]
) -> Task:
    settings = {name: value for name, value in asked.items() if name != "prompt"}
    prompt, error = fill_in(asked["prompt"], row) if "prompt" in asked else row.prompt, row.error
    if prompt is None:
        prompt, error = "", error or f"{row.place} has no prompt: fill it in."
    # A failed row must not take the id of one that asks the same with text alone.
    content = None if error else [[item.kind, item.sha256, item.options.given()] for item in inputs]
    request = _hash([content, prompt, {k: _canonical(v) for k, v in settings.items() if v is not None}])
    seen[request] += 1
    names = row.names or [item.name for item in inputs]
    media = [{"name": name} for name in names]
    for entry, item in zip(media, inputs):
        entry["sha256"] = item.sha256
    optional = {"expected": row.expected, "expected_box": row.box, "columns": row.columns, "error": error}
    record: Record = {
        "id": _hash([request, seen[request]]),
        "index": index,
        "row": number,
        "media": media,
        "prompt": prompt,
        "asked": asked,
        **{name: value for name, value in optional.items() if value},
    }
    return Task(record["id"], inputs, prompt, settings, json.loads(json.dumps(record)))


def _is_axis(value: Any) -> bool:
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def _values(name: str, value: Any) -> list[Any]:
    if isinstance(value, set | frozenset | Iterator):
        raise InputError(f"{name} is a {type(value).__name__}, which has no lasting order: give a list.")
    if _is_axis(value) and not 0 < len(value) <= MAX_CELLS:
        raise InputError(f"{name} lists {len(value):,} values: give between 1 and {MAX_CELLS:,}.")
    values = [_plain(entry) for entry in (value if _is_axis(value) else [value])]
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


def _check(asked: Record) -> None:
    settings = {name: value for name, value in asked.items() if name != "prompt"}
    if (n := from_settings(None, asked.get("prompt", ""), settings).params.n) != 1:
        raise InputError(f"n={n}, but a cell holds one answer: use seed=range({n}) for {n} samples.")


def _canonical(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]
