"""Score cells against what was expected, or by the caller's functions."""

import inspect
import math
import unicodedata
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from workbench.errors import InputError, unknown_name
from workbench.grounding import iou
from workbench.sweep.cell import Cell
from workbench.sweep.storage.saved import SavedRun

Score = Callable[[Cell], Any]

_OVERHANG = 0.05  # of a side: annotators often draw a little past the edge


def exact_match(cell: Cell) -> bool | None:
    """Apart from letter case, spacing and a final full stop."""
    if cell.expected is None:
        return None
    accepted = [cell.expected] if isinstance(cell.expected, str) else cell.expected
    return _normal(cell.final_text) in map(_normal, accepted)


def first_box_iou(cell: Cell) -> float | None:
    """Only the first box counts, so that guessing many earns nothing."""
    if cell.expected_box is None:
        return None
    return iou(cell.boxes[0], cell.expected_box) if cell.boxes else 0.0


def accuracy(cell: Cell) -> bool | None:
    overlap = first_box_iou(cell)
    return None if overlap is None else overlap >= 0.5


BUILT_IN: dict[str, Score] = {"exact_match": exact_match, "iou": first_box_iou, "accuracy": accuracy}


def box_notes(run: SavedRun) -> list[str]:
    """Sentences on boxes that cannot be scored as they were meant."""
    return [*_unread_coordinates(run), *_expected_outside(run)]


def _unread_coordinates(run: SavedRun) -> list[str]:
    found = [warning for record in run.records if (warning := record.get("answer", {}).get("box_warning"))]
    if not found:
        return []
    return [f"Boxes may be missing from {len(found):,} of {len(run.records):,} cells. The first: {found[0]}"]


def _expected_outside(run: SavedRun) -> list[str]:
    """A sentence if expected boxes leave their pictures, as those in other units than pixels do."""
    found = {}
    for record in run.records:
        if (
            "answer" in record
            and "expected_box" in record
            and (media := record["answer"]["settings"]["media"])
        ):
            size, box = media[-1]["source_size"], record["expected_box"]
            if any(edge > side * (1 + _OVERHANG) for edge, side in zip(box[2:], size)):
                found[record["row"]] = "({:g}, {:g}, {:g}, {:g}) on {}x{}".format(*box, *size)
    if not found:
        return []
    row, first = next(iter(found.items()))
    more = f", and so do {len(found) - 1:,} more" if len(found) > 1 else ""
    return [
        f"The expected box of row {row} reaches past its picture{more}: {first}. "
        "Write pixels of the upright original, not thousandths."
    ]


class Scorer:
    """Reads `score=`: a name, a function, a list of them, or a dict from column name to one."""

    def __init__(self, score: Any) -> None:
        self.required = set[str]()
        self._warned = set[str]()
        self._scores = dict(BUILT_IN) if score is None else {}
        listed = [] if score is None else score if isinstance(score, list | tuple) else [score]
        for name, entry in score.items() if isinstance(score, Mapping) else [(_name(e), e) for e in listed]:
            if name in self._scores:
                raise InputError(
                    f"Two scores are called {name!r}: name them, as in score={{'a': f, 'b': g}}."
                )
            self._scores[str(name)] = _function(entry)
            if isinstance(entry, str):
                self.required.add("expected" if entry == "exact_match" else "expected_box")

    def __call__(self, cell: Cell) -> dict[str, float]:
        scores = {}
        for name, function in self._scores.items():
            try:
                value = function(cell)
                if value is not None and math.isfinite(value):
                    scores[name] = float(value)
            except Exception as error:  # the answer took long to make, and outlives a faulty score
                if name not in self._warned:
                    self._warned.add(name)
                    warnings.warn(
                        f"The score {name!r} is left empty where it failed: {type(error).__name__}: {error}",
                        stacklevel=2,
                    )
        return scores


def _name(entry: Any) -> str:
    name = entry if isinstance(entry, str) else getattr(entry, "__name__", "")
    return name if name.isidentifier() else "score"


def _function(entry: Any) -> Score:
    if isinstance(entry, str):
        if entry not in BUILT_IN:
            raise unknown_name("score", entry, BUILT_IN)
        return BUILT_IN[entry]
    try:
        inspect.signature(entry).bind(None)
    except (TypeError, ValueError):
        raise InputError(
            f"score={entry!r}: give a function of one cell, as in lambda cell: cell.expected in cell.text."
        ) from None
    return entry


def _normal(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".。")
