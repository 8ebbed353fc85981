"""Run a batch with declared captures, and stream them to files."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from safetensors.torch import save_file

from workbench.engine.batch import PendingRequest
from workbench.errors import InputError
from workbench.inspect.tensors.capture import (
    CaptureTap,
    capture_nbytes,
    capture_taps,
    capture_tensors,
    check_captures_fit,
    declarations,
    with_captures,
)
from workbench.runtime.core import Runtime
from workbench.runtime.query import Query
from workbench.runtime.run import Run, answer_runs, prepare_all

_BYTES_IN_FLIGHT = 512 * 2**20  # of captures and, in a sweep, of pictures


def run_capturing(runtime: Runtime, queries: Sequence[Query], capture: object, progress: bool) -> list[Run]:
    """Answer a batch, with only as many requests in flight as keeps their captures small."""
    runs = prepare_all(runtime, [with_captures(query, capture) for query in queries])
    check_captures_fit(runs)
    first_numbers = {d.out: _open_folder(d.out) for d in declarations(capture) if d.out is not None}

    def store(index: int, run: Run) -> Run:
        for folder, first in first_numbers.items():
            run = _write(run, folder, first + index)
        return run

    return answer_runs(runtime, runs, progress, partial(has_room, runtime), capture_memory, store)


def has_room(runtime: Runtime, new: PendingRequest, running: Collection[PendingRequest]) -> bool:
    """Whether what is in flight stays small with one more request. One alone may be of any size."""
    held = {key: size for other in running for key, size in other.memory.items()}
    fits = not held or sum({**held, **new.memory}.values()) <= max(_BYTES_IN_FLIGHT, sum(held.values()))
    return fits and len(running) < 2 * runtime.config.max_num_seqs


def capture_memory(run: Run) -> dict[int, int]:
    return {id(tap): capture_nbytes(run, tap) for tap in capture_taps(run)}


def _open_folder(folder: Path) -> int:
    """The number of the next file, so that a later batch adds to a folder and overwrites nothing."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write captures to {folder}: {error.strerror}. Give another out=.") from None
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write captures to {folder}: it is read-only. Give another out=.")
    numbers = (file.name.partition("-")[0] for file in folder.glob("*.safetensors"))
    return max((int(number) + 1 for number in numbers if number.isdecimal()), default=0)


def _write(run: Run, folder: Path, number: int) -> Run:
    """Move the tensors meant for this folder into one file, which appears only once it is whole."""
    taps = [tap for tap in capture_taps(run) if tap.out == folder]
    file = folder / f"{number:06d}-{run.id}.safetensors"
    facts = {
        "model": run.runtime.family.checkpoint.name,
        "prompt": run.query.question,
        "text": run.completions[0].text,
    }
    unfinished = file.with_suffix(".partial")
    try:
        save_file(capture_tensors(run, taps), unfinished, facts)
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)
    completions = [
        replace(done, recordings={tap: seen for tap, seen in done.recordings.items() if tap not in taps})
        for done in run.completions
    ]
    moved = tuple(
        replace(tap, file=file) if isinstance(tap, CaptureTap) and tap in taps else tap for tap in run.taps
    )
    return replace(run, taps=moved).answered(completions)
