"""The score under each of many edits, from batched forward passes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.engine.request import Completion, Request
from workbench.inspect.edits.donors import DonorReader
from workbench.inspect.edits.interventions import Intervention
from workbench.inspect.edits.rerun import prepare, taps_of
from workbench.inspect.gradients.objective import Objective, Term
from workbench.runtime.run import Run
from workbench.taps import Capture

_RUNS_AT_ONCE = 32
_PAINTED_AT_ONCE = 8  # each holds a picture of its own


def exact_scores(
    run: Run, cells: Sequence[Sequence[Intervention]], objective: Objective, donors: DonorReader
) -> tuple[float, list[float]]:
    """The score with no further edit, and under the edits of each cell.

    The first pass fills the prefix cache, which then supplies the pages before each cell's first edit.
    """
    own = [tap for tap in run.taps if not isinstance(tap, Capture)]

    def edited(edits: Sequence[Intervention]) -> Run:
        if _paints(edits):
            return prepare(run, [*run.query.edits, *edits], {})
        return replace(run, taps=(*own, *taps_of(edits, run.runtime, run.prompt, own, donors)))

    [baseline], scores = _scores([run], objective), []
    step = _PAINTED_AT_ONCE if any(map(_paints, cells)) else _RUNS_AT_ONCE
    for start in range(0, len(cells), step):
        scores += _scores([edited(edits) for edits in cells[start : start + step]], objective)
    return baseline, scores


def _paints(edits: Sequence[Intervention]) -> bool:
    return any(edit.make_taps is None for edit in edits)


def _scores(runs: Sequence[Run], objective: Objective) -> list[float]:
    passes = objective.passes()
    done = iter(runs[0].runtime.engine.run([_request(run, terms) for run in runs for terms in passes]))
    return [sum(_score(next(done), terms) for terms in passes) for _ in runs]


def _request(run: Run, terms: Sequence[Term]) -> Request:
    """It reads the first term's answer. The logits of one row score a rival's last token as well."""
    rows = [len(run.prompt) - 1 + rival.chosen[-1] for rival in terms[1:]]
    captures = [Capture(site="logits", tokens=np.array([row])) for row in rows]
    answer = terms[0].ids[: max(term.chosen[-1] for term in terms) + 1]
    return run.replay(captures, answer=answer, score_from=len(run.prompt))


def _score(done: Completion, terms: Sequence[Term]) -> float:
    total = terms[0].sign * sum(done.scores[n].logprob for n in terms[0].chosen)
    for rival, recording in zip(terms[1:], done.recordings.values(), strict=True):
        *shared, last = rival.chosen
        logprob = float(recording.values[0][0].log_softmax(-1)[rival.ids[last]])
        total += rival.sign * (logprob + sum(done.scores[n].logprob for n in shared))
    return total
