"""Run a sweep: plan it, resume what is saved, and answer, score and save the rest."""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any

from workbench.cautions import caution
from workbench.checks import check_bool, check_int, check_names
from workbench.errors import InputError
from workbench.inspect.tensors.capture import declarations
from workbench.progress import ProgressBar
from workbench.runtime.core import Runtime
from workbench.runtime.query import check_thinking
from workbench.sweep.cell import Cell
from workbench.sweep.executors.local import answer_all
from workbench.sweep.plan import plan_sweep
from workbench.sweep.results import Sweep
from workbench.sweep.scores.notes import box_notes, yes_no_notes
from workbench.sweep.scores.scorer import Scorer
from workbench.sweep.storage.folder import Record, RunFolder, Scratch
from workbench.sweep.storage.provenance import describe_capture, describe_model, describe_session
from workbench.sweep.storage.records import LiveCell
from workbench.sweep.storage.resume import resume_run
from workbench.sweep.storage.saved import SavedRun
from workbench.sweep.tasks import Task
from workbench.sweep.views.effects import axes_without_effect


@dataclass
class Monitor:
    """Lets another thread watch a local sweep. Once it finishes `stop`, the sweep returns what it has."""

    total: int = 0
    done: int = 0  # the failed and the resumed cells included
    failed: int = 0
    stop: Future[None] = field(default_factory=Future)


def run_sweep(
    runtime: Runtime,
    media: Any = None,
    prompt: Any = None,
    *,
    dataset: Any = None,
    expected: Any = None,
    score: Any = None,
    out: str | os.PathLike[str] | None = None,
    capture: Any = (),
    executor: str = "local",
    workers: int | None = None,
    use_tqdm: bool = True,
    _monitor: Monitor | None = None,
    **settings: Any,
) -> Sweep:
    """Answer every combination of the listed media, prompts and settings. See docs/sweeps.md."""
    check_names("executor", [executor], ("local", "ray"))
    check_bool("use_tqdm", use_tqdm)
    if workers is not None and executor != "ray":
        raise InputError(f"workers={workers!r} needs executor='ray': add that, or remove workers.")
    if executor == "ray" and find_spec("ray") is None:
        raise InputError("executor='ray' needs Ray: run pip install '.[ray]' in the vlm-workbench folder.")
    workers = None if workers is None else check_int("workers", workers, 1)
    captures = declarations(capture or ())
    if any(declared.out is not None for declared in captures):
        raise InputError("A sweep saves captures in its own folder: move out= from wb.capture to the sweep.")
    runtime.engine.check_open()
    folder, scorer = RunFolder(Scratch() if out is None else out), Scorer(score)
    axes, planned = plan_sweep(media, prompt, dataset, expected, settings)
    for thinking in {combination.settings.get("thinking") for combination in planned.combinations}:
        check_thinking(runtime.family, thinking)
    scorer.check(planned.expectations())
    header: Record = {
        "model": describe_model(runtime),
        "axes": axes,
        "cells": len(planned),
        "capture": [describe_capture(declared) for declared in captures],
        "seed": runtime.seeds.getrandbits(31),
        "sessions": [describe_session(runtime) | {"executor": executor}],
    }

    with folder.locked():
        left, resumed = resume_run(folder, header, planned)
        tasks = {task.id: task.seeded(header["seed"]) for task, _ in resumed}

        def cell(record: Record) -> Cell:
            if "answer" not in record or not tasks[record["id"]].has_inputs:
                return Cell(record, folder)
            return LiveCell(record, folder, runtime, tasks[record["id"]])

        def scored(task: Task, answer: Record) -> Record:
            record = task.answered(answer)
            return record | {"scores": scorer(cell(record))}

        def save(record: Record) -> None:
            folder.add_cell(record)
            records.append(record)
            monitor.done, monitor.failed = len(records), monitor.failed + ("error" in record)
            bar.update()

        def to_answer() -> Iterator[Task]:
            for task in left:
                if "error" in task.record:
                    save(task.record)
                else:
                    tasks[task.id] = task.seeded(header["seed"])
                    yield tasks[task.id]

        records = [scored(task, answer) for task, answer in resumed]
        folder.start(header, records)
        monitor = _monitor or Monitor()
        monitor.total, monitor.done = len(planned), len(records)
        bar = ProgressBar(
            None, "Sweep", len(planned), initial=len(records), unit="cell", delay=1, disable=not use_tqdm
        )
        if executor == "ray":
            from workbench.sweep.executors.distributed import answer_on_ray

            outcomes = answer_on_ray(runtime, to_answer(), captures, workers)
        else:
            outcomes = answer_all(runtime, to_answer(), captures, monitor.stop)
        first_error = None
        with closing(outcomes), bar:
            for outcome in outcomes:
                task = tasks[outcome.id]
                folder.add_files(task.id, outcome.previews, outcome.activations)
                if outcome.answer is None:
                    first_error = first_error or outcome.error
                    save(task.record | {"error": str(outcome.error)})
                else:
                    save(scored(task, outcome.answer))

    ordered = sorted(records, key=lambda record: record["index"])
    errors = [record["error"] for record in ordered if "error" in record]
    if first_error is not None and dataset is None and len(errors) == len(ordered):
        raise first_error
    run = SavedRun(folder, folder.read_header(), ordered, cell)
    if errors:
        caution(f"{len(errors)} of {len(ordered)} cells failed. The first: {errors[0]}", stacklevel=3)
    for message in *box_notes(run), *yes_no_notes(run), *axes_without_effect(run):
        caution(message, stacklevel=3)
    return Sweep([run])
