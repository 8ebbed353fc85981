"""A sweep's cells before they have run. Each is made when its turn comes, so a long sweep starts at once."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from workbench.errors import InputError
from workbench.runtime.parsing import from_settings
from workbench.runtime.query import MediaItem, Query
from workbench.sweep.datasets.inputs import Input, StoredInput
from workbench.sweep.datasets.pictures import StoredPicture
from workbench.sweep.datasets.rows import Row
from workbench.sweep.datasets.templates import as_asked
from workbench.sweep.edits import CellEdits
from workbench.sweep.storage.folder import Record, Scratch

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


class Combination(NamedTuple):
    """One value of each axis, in the forms that its cells need. They are made once, and shared."""

    asked: Record  # as it is saved
    settings: Mapping[str, Any]  # as `llm.ask` takes them
    canonical: Record  # as they are hashed

    @classmethod
    def of(cls, asked: Record) -> Combination:
        settings = {name: value for name, value in asked.items() if name != "prompt"}
        if (n := from_settings(None, asked.get("prompt", ""), settings).params.n) != 1:
            raise InputError(f"n={n}, but a cell holds one answer: use seed=range({n}) for {n} samples.")
        canonical = {name: _canonical(value) for name, value in settings.items() if value is not None}
        return cls(json.loads(json.dumps(asked)), settings, canonical)


class Tasks:
    """Every row under every combination. Making this reads and hashes the files that the rows name."""

    def __init__(
        self,
        rows: Sequence[Row],
        combinations: Sequence[Combination],
        edits: Mapping[str, Sequence[CellEdits]],
        strict: bool,
    ) -> None:
        """`edits` has each row's edits by name. Unless `strict`, an unreadable file fails only its rows."""
        self.combinations, self._edits = combinations, edits
        self._rows, self._files = _read_files(rows, strict)

    def __len__(self) -> int:
        return len(self._rows) * len(self.combinations)

    def __iter__(self) -> Iterator[Task]:
        """In the order to run them: bad rows first, and then rows with the same media as neighbours."""
        first: dict[tuple[str, ...], int] = {}
        turns = [
            -1 if row.error else first.setdefault(tuple(map(self._key, row.media)), position)
            for position, row in enumerate(self._rows)
        ]
        seen: Counter[str] = Counter()
        for position in sorted(range(len(turns)), key=turns.__getitem__):
            row = self._rows[position]
            inputs = () if row.error else tuple(map(self._input, row.media))
            for index, combination in enumerate(self.combinations, position * len(self.combinations)):
                edits = self._edits[combination.asked["edits"]][position] if self._edits else _NO_EDITS
                yield _task(index, position + 1, row, inputs, combination, edits, seen)

    def expectations(self) -> Iterator[tuple[Any, Sequence[Any]]]:
        """Each cell's expected answer and boxes. Only the answer to a choice depends on the prompt."""
        for row in self._rows:
            for combination in self.combinations:
                asked = as_asked(row, combination.asked.get("prompt")) if row.choice else row
                yield asked.expected or None, asked.boxes

    def _input(self, given: Any) -> Input | StoredInput:
        return StoredInput(given) if isinstance(given, StoredPicture) else self._files[_identity(given)]

    def _key(self, given: Any) -> str:
        return given.place if isinstance(given, StoredPicture) else self._files[_identity(given)].key


def _read_files(rows: Sequence[Row], strict: bool) -> tuple[list[Row], dict[Any, Input]]:
    """The rows, with an error in each whose file cannot be read, and the files. Each is read once."""

    def named(row: Row) -> list[Any]:
        return [] if row.error else [given for given in row.media if not isinstance(given, StoredPicture)]

    scratch, checked, files = Scratch(), [], {}
    distinct = {_identity(given): given for row in rows for given in named(row)}
    pool = ThreadPoolExecutor(8)
    try:
        read = {
            key: pool.submit(copy_context().run, Input.of, given, f"media {number}", scratch)
            for number, (key, given) in enumerate(distinct.items(), 1)
        }
        for row in rows:
            try:
                for key in map(_identity, named(row)) if read else ():
                    files[key] = read[key].result()
            except InputError as error:
                if strict:
                    raise
                row = replace(row, error=f"{row.place}: {error}")
            checked.append(row)
    finally:
        pool.shutdown(cancel_futures=True)
    return checked, files


def _identity(given: Any) -> Any:
    return given if isinstance(given, str) else id(given)


def _task(
    index: int,
    number: int,
    row: Row,
    inputs: Inputs,
    combination: Combination,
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


def _canonical(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _hash(value: Any) -> str:
    return hashlib.sha256(_sorted_json(value).encode()).hexdigest()[:20]
