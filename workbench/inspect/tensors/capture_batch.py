"""Run a batch with declared captures, and stream them to files."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file
from tqdm.auto import tqdm

from workbench.engine.request import Completion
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
from workbench.runtime.run import Run, prepare_all

# Captures of the requests in flight stay below this, unless one alone is larger.
_BYTES_IN_FLIGHT = 512 * 2**20


def run_capturing(runtime: Runtime, queries: Sequence[Query], capture: object, progress: bool) -> list[Run]:
    """Answer a batch, with only as many requests in flight as keeps their captures small."""
    runs = prepare_all(runtime, [with_captures(query, capture) for query in queries])
    check_captures_fit(runs)
    first_numbers = {d.out: _open_folder(d.out) for d in declarations(capture) if d.out is not None}
    sizes = [sum(capture_nbytes(run, tap) for tap in capture_taps(run)) for run in runs]
    flying: dict[int, list[Future[Completion]]] = {}
    started = 0
    try:
        with tqdm(desc="Generating", total=len(runs), delay=1, disable=not progress) as bar:
            while flying or started < len(runs):
                while started < len(runs) and len(flying) < 2 * runtime.config.max_num_seqs:
                    if flying and sum(sizes[index] for index in (*flying, started)) > _BYTES_IN_FLIGHT:
                        break
                    flying[started] = runtime.engine.submit(runs[started].requests())
                    started += 1
                # Each request's first unfinished sample, or its last if it has none.
                heads = [next((f for f in group if not f.done()), group[-1]) for group in flying.values()]
                wait(heads, return_when=FIRST_COMPLETED)
                for index in [i for i, group in flying.items() if all(future.done() for future in group)]:
                    runs[index] = runs[index].answered([future.result() for future in flying.pop(index)])
                    for folder, first in first_numbers.items():
                        runs[index] = _write(runs[index], folder, first + index)
                    bar.update()
    finally:
        for group in flying.values():
            for future in group:
                future.cancel()
    return runs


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
