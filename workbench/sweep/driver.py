"""Run a sweep: plan it, resume what is saved, and answer, score and save the rest."""

import os
import warnings
from contextlib import closing
from importlib.util import find_spec
from typing import Any

from workbench.checks import check_bool, check_int, check_names
from workbench.errors import InputError
from workbench.inspect.tensors.capture import declarations
from workbench.progress import ProgressBar
from workbench.runtime.core import Runtime
from workbench.runtime.query import check_thinking
from workbench.sweep.cell import Cell
from workbench.sweep.executors.local import answer_all
from workbench.sweep.plan import Task, plan_sweep
from workbench.sweep.results import Sweep
from workbench.sweep.scores.notes import box_notes, yes_no_notes
from workbench.sweep.scores.scorer import Scorer
from workbench.sweep.storage.folder import Record, RunFolder, Scratch
from workbench.sweep.storage.provenance import describe_capture, describe_model, describe_session
from workbench.sweep.storage.records import LiveCell
from workbench.sweep.storage.resume import resume_run
from workbench.sweep.storage.saved import SavedRun
from workbench.sweep.views.effects import axes_without_effect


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
    for thinking in {task.settings.get("thinking") for task in planned}:
        check_thinking(runtime.family, thinking)
    scorer.check(Cell(task.record, folder) for task in planned)
    header: Record = {
        "model": describe_model(runtime),
        "axes": axes,
        "cells": len(planned),
        "capture": [describe_capture(declared) for declared in captures],
        "seed": runtime.seeds.getrandbits(31),
        "sessions": [describe_session(runtime) | {"executor": executor}],
    }

    with folder.locked():
        planned, answers = resume_run(folder, header, planned)
        tasks = {task.id: task.seeded(header["seed"]) for task in planned}

        def cell(record: Record) -> Cell:
            if "answer" not in record or not tasks[record["id"]].has_inputs:
                return Cell(record, folder)
            return LiveCell(record, folder, runtime, tasks[record["id"]])

        def scored(task: Task, answer: Record) -> Record:
            record = task.answered(answer)
            return record | {"scores": scorer(cell(record))}

        records = {key: task.record for key, task in tasks.items() if "error" in task.record}
        records |= {key: scored(tasks[key], answer) for key, answer in answers.items()}
        folder.start(header, records.values())
        left = [task for task in tasks.values() if task.id not in records]
        if executor == "ray":
            from workbench.sweep.executors.distributed import answer_on_ray

            outcomes = answer_on_ray(runtime, left, captures, workers)
        else:
            outcomes = answer_all(runtime, left, captures)
        first_error = None
        bar = ProgressBar(
            None, "Sweep", len(tasks), initial=len(records), unit="cell", delay=1, disable=not use_tqdm
        )
        with closing(outcomes), bar:
            for outcome in outcomes:
                task = tasks[outcome.id]
                folder.add_files(task.id, outcome.previews, outcome.activations)
                if outcome.answer is None:
                    first_error = first_error or outcome.error
                    records[task.id] = task.record | {"error": str(outcome.error)}
                else:
                    records[task.id] = scored(task, outcome.answer)
                folder.add_cell(records[task.id])
                bar.update()

    ordered = [records[key] for key in tasks]
    errors = [record["error"] for record in ordered if "error" in record]
    if first_error is not None and dataset is None and len(errors) == len(ordered):
        raise first_error
    run = SavedRun(folder, folder.read_header(), ordered, cell)
    if errors:
        warnings.warn(f"{len(errors)} of {len(ordered)} cells failed. The first: {errors[0]}", stacklevel=3)
    for message in *box_notes(run), *yes_no_notes(run), *axes_without_effect(run):
        warnings.warn(message, stacklevel=3)
    return Sweep([run])
