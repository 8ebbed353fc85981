"""From an answered run to its saved record, and from a record back to a result that can be looked into."""

import hashlib
import io
import json
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from workbench.engine.request import Completion, Scored
from workbench.grounding import Box, Point
from workbench.result import Result
from workbench.runtime.answer import regions_of
from workbench.runtime.core import Runtime
from workbench.runtime.run import Run
from workbench.sweep.cell import Cell
from workbench.sweep.storage.folder import Record, RunFolder
from workbench.sweep.tasks import Task
from workbench.viz.frames import by_frame, frame_of


def answer_record(run: Run) -> Record:
    result, done = Result(run), run.completions[0]
    regions, warning = result._reading
    seen = hashlib.sha256(repr(run.prompt.token_ids).encode())
    for span in run.prompt.spans:
        seen.update(span.visual.digest)
    record: Record = {
        "text": done.text,
        "tokens": result.tokens,
        "token_ids": done.token_ids,
        "logprobs": [token.logprob for token in done.tokens],
        "ranks": [token.rank for token in done.tokens],
        "finish_reason": done.finish_reason,
        "stop_reason": done.stop_reason,
        "boxes": [asdict(box) for box in regions if isinstance(box, Box)],
        "points": [asdict(point) for point in regions if isinstance(point, Point)],
        "prompt_tokens": len(run.prompt),
        "cached_tokens": done.num_cached_tokens,
        "input_digest": seen.hexdigest()[:20],
        "settings": result.settings,
        "timings": {stage: round(seconds, 6) for stage, seconds in result.timings.items()},
    }
    if warning:
        record["box_warning"] = warning
    if run.given_start:
        record["given_start"] = run.given_start
    if names := _frame_names(run):
        times = run.prompt.spans[-1].visual.timestamps or ()
        record["frames"] = [[times[index], name] for index, name in names.items()]
    if run.params.logprobs:
        record["top_logprobs"] = [token.top for token in done.tokens]
    if run.params.logprobs is not None:
        # So that the alternatives can be read with no tokenizer.
        tables = result.outputs[0].logprobs or []
        record["decoded"] = {token: entry.decoded_token for table in tables for token, entry in table.items()}
    if done.scores:
        record["prompt_logprobs"] = [[t.token_id, t.logprob, t.rank, t.top] for t in done.scores]
    # As it will read back, so that a live sweep and a loaded one cannot differ.
    return json.loads(json.dumps(record))


def frame_previews(run: Run) -> dict[str, bytes]:
    """JPEG files, by name, of the frames that the answer's timed regions lie on."""
    previews = {}
    for index, name in _frame_names(run).items():
        file = io.BytesIO()
        frame_of(run.prompt.spans[-1].visual, index).save(file, "JPEG", quality=90, subsampling=0)
        previews[name] = file.getvalue()
    return previews


def _frame_names(run: Run) -> dict[int, str]:
    if not run.prompt.spans or not (visual := run.prompt.spans[-1].visual).timestamps:
        return {}
    frames = by_frame(regions_of(run), visual.timestamps)
    return {index: hashlib.sha256(b"%b %d" % (visual.digest, index)).hexdigest()[:20] for index in frames}


class LiveCell(Cell, Result):
    """A cell that is also a `Result`. Its picture is loaded when something needs it, and freed with it."""

    def __init__(self, record: Record, folder: RunFolder, runtime: Runtime, task: Task) -> None:
        Cell.__init__(self, record, folder)
        self._runtime, self._task = runtime, task

    @cached_property
    def _run(self) -> Run:  # type: ignore[override]
        answer, task = self._answer, self._task
        query = task.edits.applied(self._runtime, task.query([known.open() for known in task.inputs]))
        seed = answer["settings"]["seed"]
        run = Run.prepare(self._runtime, query, task.seed if seed is None else seed)
        tops = answer.get("top_logprobs") or [()] * len(answer["token_ids"])
        done = Completion(
            tokens=tuple(map(_scored, answer["token_ids"], answer["logprobs"], answer["ranks"], tops)),
            text=answer["text"],
            finish_reason=answer["finish_reason"],
            stop_reason=answer["stop_reason"],
            scores=tuple(_scored(*token) for token in answer.get("prompt_logprobs", [])),
            recordings={},
            num_cached_tokens=answer["cached_tokens"],
            timings={k: v for k, v in answer["timings"].items() if k not in ("prepare", "total")},
        )
        return replace(run, id=task.id, prepare_seconds=answer["timings"]["prepare"]).answered([done])

    __getattr__ = object.__getattribute__  # it lacks nothing that Cell's would explain
    draw = Result.draw
    _repr_html_ = Result._repr_html_


def _scored(token_id: int, logprob: float, rank: int, top: Any) -> Scored:
    return Scored(token_id, logprob, rank, tuple(map(tuple, top)))
