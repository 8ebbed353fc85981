"""Answer tasks on one engine, with a bounded number in flight and the next ones being prepared."""

from __future__ import annotations

import io
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from PIL import Image
from safetensors.torch import save

from workbench.engine.request import Completion
from workbench.errors import EngineError, InputError
from workbench.inspect.layout import backdrops
from workbench.inspect.tensors.capture import (
    CaptureSpec,
    _declared,
    _nbytes,
    captured,
    check_captures_fit,
    with_captures,
)
from workbench.prompt import Visual
from workbench.runtime.core import Runtime
from workbench.runtime.query import MEDIA_NAMES, MediaItem
from workbench.runtime.run import Run
from workbench.sweep.plan import Task
from workbench.sweep.storage.folder import Record
from workbench.sweep.storage.records import answer_record

_PREPARED_AHEAD = 4  # batches
_BYTES_IN_FLIGHT = 512 * 2**20  # of pictures and captures
_PREVIEW_SIDE = 1024


@dataclass(frozen=True)
class Outcome:
    """What became of a task, as plain data."""

    id: str
    answer: Record | None = None
    error: Exception | None = None
    previews: dict[str, bytes] = field(default_factory=dict)  # JPEG files by name
    activations: bytes | None = None  # a safetensors file


@dataclass(frozen=True)
class _Batch:
    """Tasks with the same media under the same budget, which therefore share their encoding."""

    tasks: Sequence[Task]
    items: Sequence[MediaItem]
    previews: dict[str, bytes]  # shared by all batches of these media


@dataclass(frozen=True)
class _Prepared:
    task: Task
    run: Run
    previews: dict[str, bytes]
    memory: dict[int, int]  # bytes by object, so that what cells share counts once


def by_media(tasks: Iterable[Task]) -> list[list[Task]]:
    """Tasks that share their media, in groups. In each, those that share a budget are neighbours."""
    groups: dict[Any, dict[Any, list[Task]]] = {}
    for task in tasks:
        groups.setdefault(task.inputs, {}).setdefault(budget_of(task), []).append(task)
    return [[task for same in group.values() for task in same] for group in groups.values()]


def budget_of(task: Task) -> tuple[Any, ...]:
    return tuple(task.settings.get(name) for name in MEDIA_NAMES)


def answer_all(
    runtime: Runtime,
    tasks: Iterable[Task],
    captures: Sequence[CaptureSpec] = (),
    stop: Future[None] | None = None,
) -> Generator[Outcome, None, None]:
    """Yield each task's outcome as it finishes. Closing the generator drops what is in flight.

    Another thread, which cannot close it, has the same effect by finishing `stop`.
    """
    stop = stop or Future()
    size = runtime.config.max_num_seqs
    batches = _batches(tasks, size)
    preparing: deque[Future[list[_Prepared | Outcome]]] = deque()
    ready: deque[_Prepared] = deque()
    running: dict[Future[Completion], _Prepared] = {}
    pool = ThreadPoolExecutor(2, "workbench-sweep")
    try:
        while not stop.done():
            while len(preparing) < _PREPARED_AHEAD and (batch := next(batches, None)):
                preparing.append(pool.submit(_prepare, runtime, batch, captures))
            # Together, so that one step can prefill a picture for all that share it.
            if admitted := _admit(ready, list(running.values()), 2 * size):
                running |= zip(runtime.engine.submit(e.run.requests()[0] for e in admitted), admitted)
            if not preparing and not running:
                return
            awaited: list[Future[Any]] = [*running, *([preparing[0]] if preparing and not ready else [])]
            done = wait([*awaited, stop], return_when=FIRST_COMPLETED).done
            for future in [future for future in running if future in done]:
                yield _outcome(running.pop(future), future)
            if preparing and preparing[0] in done:
                for entry in preparing.popleft().result():
                    if isinstance(entry, Outcome):
                        yield entry
                    else:
                        ready.append(entry)
    finally:
        for future in running:
            future.cancel()
        pool.shutdown(wait=False, cancel_futures=True)


def _admit(ready: deque[_Prepared], running: list[_Prepared], most: int) -> list[_Prepared]:
    """Take from `ready` for as long as what is in flight stays small. One alone may be of any size."""
    held = {key: size for entry in running for key, size in entry.memory.items()}
    admitted: list[_Prepared] = []
    while ready and len(running) + len(admitted) < most:
        more = held | ready[0].memory
        is_free = len(more) == len(held)  # its pictures are there already, and it captures nothing
        if held and not is_free and sum(more.values()) > _BYTES_IN_FLIGHT:
            break
        held = more
        admitted.append(ready.popleft())
    return admitted


def _batches(tasks: Iterable[Task], size: int) -> Iterator[_Batch]:
    for group in by_media(tasks):
        items = [known.open() for known in group[0].inputs]
        previews: dict[str, bytes] = {}
        batch: list[Task] = []
        for task in group:
            if batch and (len(batch) == size or budget_of(task) != budget_of(batch[0])):
                yield _Batch(batch, items, previews)
                batch = []
            batch.append(task)
        yield _Batch(batch, items, previews)


def _prepare(runtime: Runtime, batch: _Batch, captures: Sequence[CaptureSpec]) -> list[_Prepared | Outcome]:
    entries: list[_Prepared | Outcome] = []
    for task in batch.tasks:
        try:
            run = Run.prepare(runtime, with_captures(task.query(batch.items), captures), task.seed)
            if captures:
                check_captures_fit([run])
        except (InputError, MemoryError) as error:
            entries.append(Outcome(task.id, error=InputError(str(error) or "Out of memory while loading.")))
            continue
        names = _preview_names(task, run)
        for name, span in zip(names, run.prompt.spans):
            if name not in batch.previews:
                batch.previews[name] = _preview(span.visual)
        entries.append(_Prepared(task, run, {name: batch.previews[name] for name in names}, _memory(run)))
    return entries


def _outcome(entry: _Prepared, future: Future[Completion]) -> Outcome:
    try:
        run = entry.run.answered([future.result()])
    except (InputError, EngineError) as error:
        if entry.run.runtime.engine.closed:
            raise
        return Outcome(entry.task.id, error=type(error)(str(error)))  # a traceback would hold the picture
    answer = answer_record(run) | {"previews": _preview_names(entry.task, run)}
    if not (tensors := captured(run)):
        return Outcome(entry.task.id, answer, None, entry.previews)
    file = save({name: tensor.contiguous() for name, tensor in tensors.items()})
    return Outcome(entry.task.id, answer | {"captured": list(tensors)}, None, entry.previews, file)


def _memory(run: Run) -> dict[int, int]:
    sizes = {id(tap): _nbytes(run, tap) for tap in _declared(run)}
    for visual in (span.visual for span in run.prompt.spans):
        sizes[id(visual)] = visual.nbytes
    return sizes


def _preview_names(task: Task, run: Run) -> list[str]:
    """A picture has one preview. A video's is its first sampled frame, which depends on the settings."""
    return [
        (known.sha256 if known.kind == "image" else span.visual.digest.hex())[:20]
        for known, span in zip(task.inputs, run.prompt.spans)
    ]


def _preview(visual: Visual) -> bytes:
    picture = backdrops(visual)[0]
    scale = min(1, _PREVIEW_SIDE / max(picture.size))
    size = (max(1, round(picture.width * scale)), max(1, round(picture.height * scale)))
    file = io.BytesIO()
    picture.resize(size, Image.Resampling.BICUBIC, reducing_gap=2).save(
        file, "JPEG", quality=90, subsampling=0
    )
    return file.getvalue()
