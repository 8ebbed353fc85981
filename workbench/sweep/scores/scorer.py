"""Score cells against what was expected, or by the caller's functions."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from workbench.cautions import caution
from workbench.errors import InputError, unknown_name
from workbench.sweep.cell import Cell
from workbench.sweep.scores import regions, text
from workbench.sweep.storage.saved import SavedRun

Score = Callable[[Cell], Any]


def accepted_answers(expected: Any) -> list[str]:
    listed = [] if expected is None else expected if isinstance(expected, list) else [expected]
    return [str(int(v) if isinstance(v, float) and v.is_integer() else v).strip() for v in listed]


def _of_text(rule: Callable[[str, list[str]], Any]) -> Score:
    def score(cell: Cell) -> Any:
        accepted = accepted_answers(cell.expected)
        return rule(cell.final_text.strip(), accepted) if accepted else None

    return score


def _of_regions(rule: Score) -> Score:
    return lambda cell: rule(cell) if cell.expected_boxes else None


def _choice(cell: Cell) -> Any:
    return _of_text(lambda answer, accepted: text.choice(answer, accepted, _options(cell)))(cell)


def _options(cell: Cell) -> list[str]:
    options = cell.columns.get("options")
    return [str(option) for option in options] if isinstance(options, list) else []


_TEXT_RULES = (text.exact_match, text.contains, text.yes_no, text.vqa, text.anls, text.relaxed)
_OF_REGIONS = {
    "iou": _of_regions(regions.first_box_iou),
    "accuracy": _of_regions(regions.accuracy),
    "box_f1": _of_regions(regions.box_f1),
    "pointing": _of_regions(regions.pointing),
}
BUILT_IN: dict[str, Score] = {
    **{rule.__name__: _of_text(rule) for rule in _TEXT_RULES},
    "choice": _choice,
    **_OF_REGIONS,
}
# Where one of the first three applies, it says more than the rest, and a sweep's first score is its default.
_DEFAULTS: dict[str, Score] = {
    "choice": lambda cell: _choice(cell) if _options(cell) else None,
    "pointing": lambda cell: BUILT_IN["pointing"](cell) if cell.points and not cell.boxes else None,
    "box_f1": lambda cell: regions.box_f1(cell) if len(cell.expected_boxes) > 1 else None,
    **{name: BUILT_IN[name] for name in ("exact_match", "iou", "accuracy")},
}


def complete_default_scores(run: SavedRun) -> None:
    """Give every cell with an expected box the default scores that only some of the cells called for.

    Otherwise an answer with no point would be left out of the mean of `pointing`, and not count as a miss.
    """
    boxed = [record for record in run.records if {"iou", "accuracy"} <= record.get("scores", {}).keys()]
    for name in "box_f1", "pointing":
        if any(name in record["scores"] for record in boxed):
            for record in boxed:
                if name not in record["scores"] and (cell := Cell(record, run.folder)).expected_boxes:
                    record["scores"] = {name: float(BUILT_IN[name](cell)), **record["scores"]}


class Scorer:
    """Reads `score=`: a name, a function, a list of them, or a dict from column name to one."""

    def __init__(self, score: Any) -> None:
        self._built_in: list[str] = []
        self._warned = set[str]()
        self._scores = dict(_DEFAULTS) if score is None else {}
        if isinstance(score, str):
            score = [name.strip() for name in score.split(",")]  # as a flag or a magic lists them
        listed = [] if score is None else score if isinstance(score, list | tuple) else [score]
        for name, entry in score.items() if isinstance(score, Mapping) else [(_name(e), e) for e in listed]:
            if name in self._scores:
                raise InputError(
                    f"Two scores are called {name!r}: name them, as in score={{'a': f, 'b': g}}."
                )
            self._scores[str(name)] = _function(entry)
            if isinstance(entry, str):
                self._built_in.append(entry)

    @property
    def names(self) -> list[str]:
        return list(self._scores)

    def check(self, expectations: Iterable[tuple[Any, Sequence[Any]]]) -> None:
        """Refuse a named score that no cell could get, given each one's expected answer and boxes."""
        answers, has_boxes = Counter[tuple[str, ...]](), False
        for expected, boxes in expectations if self._built_in else ():
            has_boxes = has_boxes or bool(boxes)
            if accepted := accepted_answers(expected):
                answers[tuple(accepted)] += 1
        for name in self._built_in:
            if name in _OF_REGIONS:
                missing = None if has_boxes else "box"
            elif name == "yes_no":
                missing = (
                    None if {text.expects_yes([*a]) for a in answers} - {None} else "answer of yes or no"
                )
            else:
                missing = None if answers else "answer"
            if missing:
                raise InputError(
                    f"score={name!r} needs an expected {missing}: give expected=, or a dataset that has one."
                )
            if name == "vqa" and (few := sum(n for accepted, n in answers.items() if len(accepted) < 4)):
                caution(
                    f"{few:,} cells have fewer than four expected answers, so their 'vqa' score cannot reach "
                    "1. List each person's answer, repeats included, or use 'exact_match'.",
                    stacklevel=3,
                )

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
                    caution(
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
