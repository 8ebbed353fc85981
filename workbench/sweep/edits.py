"""A sweep's `edits=`: the edits of each row under each name, and their controls."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from workbench.errors import InputError
from workbench.inspect.edits.interventions import Intervention
from workbench.inspect.edits.rerun import moved_elsewhere, read_edits, with_edits
from workbench.runtime.core import Runtime
from workbench.runtime.query import Query
from workbench.sweep.datasets.columns import ROLES, column_name
from workbench.sweep.datasets.inputs import StoredInput
from workbench.sweep.datasets.pictures import StoredPicture
from workbench.sweep.datasets.rows import Row
from workbench.sweep.storage.edit_digest import EditDigests
from workbench.sweep.storage.folder import Record
from workbench.taps import Tap

_ROLE_OF = {name: role for role in ("media", "prompt", "expected", "box") for name in ROLES[role]}
_ROLE_OF |= {name: "boxes" for name in ROLES["box"] if name.endswith("boxes")}


@dataclass(frozen=True)
class CellEdits:
    edits: Sequence[Intervention] = ()
    control: bool = False  # their boxes are to be moved elsewhere
    digest: str | None = None  # None if there is no edit
    error: str | None = None

    @property
    def has_box(self) -> bool:
        return any(edit.target.box for edit in self.edits)

    @property
    def record(self) -> Record | None:
        if not self.edits:
            return None
        return {"calls": list(map(repr, self.edits)), "control": self.control, "digest": self.digest}

    def applied(self, runtime: Runtime, query: Query) -> Query:
        if not self.edits:
            return query
        edits = moved_elsewhere(self.edits, runtime.prompts.build(query)) if self.control else self.edits
        return with_edits(runtime, query, edits)

    def without_donors(self, runtime: Runtime, query: Query) -> CellEdits:
        """For another process. A donor's model cannot be sent, so its activations are read here."""
        prompt, edits = runtime.prompts.build(query), []
        for edit in self.applied(runtime, query).edits:
            if edit.donor is not None:
                edit = replace(edit, make_taps=_GivenTaps(edit.taps(runtime, prompt)), donor=None)
            edits.append(edit)
        return replace(self, edits=edits, control=False)


@dataclass(frozen=True)
class _GivenTaps:
    taps: list[Tap]

    def __call__(self, *_: Any) -> list[Tap]:
        return self.taps


class RowValues(Mapping[str, Any]):
    """What a function of the row gets. A column with a role answers to each of that role's usual names."""

    def __init__(self, row: Row) -> None:
        self._row = row
        roles = {"media": None, "prompt": row.prompt, "expected": row.expected, "box": row.box}
        self._values = {**roles, "boxes": list(row.boxes), **row.columns}

    def __getitem__(self, key: str) -> Any:
        name = column_name(str(key))
        name = name if name in self._values else _ROLE_OF.get(name, name)
        if name not in self._values:
            raise KeyError(f"The row has no column {key!r}: use one of {', '.join(self._values)}.")
        # An edit would read where=None as everywhere.
        if name == "box" and (count := len(self._row.boxes)) != 1:
            raise InputError(f"It has {count} boxes, so no one 'box': use row['boxes'].")
        if name == "media":
            media = [StoredInput(m).open() if isinstance(m, StoredPicture) else m for m in self._row.media]
            return media[0] if len(media) == 1 else media
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def plan_edits(given: Any, controls: bool, rows: Sequence[Row]) -> dict[str, list[CellEdits]]:
    """By name, the edits of each row. Empty if the sweep has no `edits`."""
    planned: dict[str, list[CellEdits]] = {}
    named = _named(given)
    for name, value in named.items():
        cells = [_of_row(name, value, row) for row in rows] if callable(value) else None
        planned[name] = cells = cells or [CellEdits(read_edits(value))] * len(rows)
        if controls and any(cell.has_box for cell in cells):
            if (control := f"{name} control") in named:
                raise InputError(
                    f"controls=True adds {control!r}, which edits= has already: rename that one."
                )
            planned[control] = [_control(name, cell, row) for cell, row in zip(cells, rows)]
    if controls and len(planned) == len(named):
        raise InputError("controls=True, but no edit has a box to move: add one such as wb.occlude(box).")
    digest = EditDigests()
    for cells in planned.values():
        for index, cell in enumerate(cells):
            if cell.edits:
                cells[index] = replace(cell, digest=digest((cell.edits, cell.control)).hex()[:20])
    if digest.unreadable:
        warnings.warn(
            f"A hook refers to a {digest.unreadable[0]}, which cannot be compared with a saved one, so this "
            "sweep cannot be resumed: let the hook use only tensors, plain values and functions.",
            stacklevel=5,
        )
    return planned


def _named(given: Any) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        if not given or not all(isinstance(name, str) and name for name in given):
            raise InputError(f"edits= has the names {list(given)}: give at least one, and each as text.")
        return given
    if callable(given):
        return {getattr(given, "__name__", type(given).__name__): given}
    if isinstance(given, list | tuple) and len(given) > 1:
        raise InputError(
            f"edits= lists {len(given)} entries, which could be compared or applied together: "
            "name them, as in {'a': a, 'b': b} or {'both': [a, b]}."
        )
    return {repr(edit): edit for edit in read_edits(given)}


def _of_row(name: str, function: Any, row: Row) -> CellEdits:
    """Bad input fails only its own row. Any other exception is the function's, and ends the sweep."""
    if row.error:
        return CellEdits()
    try:
        made = function(RowValues(row))
    except InputError as error:
        return CellEdits(error=f"{row.place or 'The row'}, edit {name!r}: {error}")
    return CellEdits(read_edits(made))


def _control(name: str, cell: CellEdits, row: Row) -> CellEdits:
    if cell.edits and not cell.has_box:
        return CellEdits(error=f"{row.place or 'The row'}, edit {name!r}: it has no box, and so no control.")
    return replace(cell, control=True)
