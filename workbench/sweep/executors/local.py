"""Answer tasks on one engine, with a bounded number in flight and the next ones being prepared."""

import io
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby, islice
from typing import Any

from PIL import Image
from safetensors.torch import save

from workbench.engine.batch import PendingRequest, as_finished
from workbench.errors import EngineError, InputError
from workbench.inspect.layout import backdrops
from workbench.inspect.tensors.capture import CaptureSpec, captured, check_captures_fit, with_captures
from workbench.inspect.tensors.capture_batch import capture_memory, has_room
from workbench.prompt import Visual
from workbench.runtime.core import Runtime
from workbench.runtime.query import MEDIA_NAMES, MediaItem
from workbench.runtime.run import Run
from workbench.sweep.storage.folder import Record
from workbench.sweep.storage.records import answer_record, frame_previews
from workbench.sweep.tasks import Task

_PREPARED_AHEAD = 4  # batches
_PREVIEW_SIDE = 1024


@dataclass(frozen=True)
class Outcome:
    """What became of a task, as plain data."""

    id: str
    answer: Record | None = None
    error: Exception | None = None
    previews: dict[str, bytes] = field(default_factory=dict)  # JPEG files by name
    activations: bytes | None = None  # a safetensors file


def by_media(tasks: Iterable[Task], most: int) -> Iterator[list[Task]]:
    """Batches of up to `most` tasks with the same media and media settings, which share an encoding.

    Tasks with the same media come as neighbours, and so do their batches.
    """
    for _, neighbours in groupby(tasks, lambda task: [known.key for known in task.inputs]):
        groups: dict[Any, list[Task]] = {}
        for task in neighbours:
            groups.setdefault((task.inputs, *map(task.settings.get, MEDIA_NAMES)), []).append(task)
        for same in groups.values():
            yield from (same[start : start + most] for start in range(0, len(same), most))


def answer_all(
    runtime: Runtime,
    tasks: Iterable[Task],
    captures: Sequence[CaptureSpec] = (),
    stop: Future[None] | None = None,
) -> Generator[Outcome, None, None]:
    """Yield each task's outcome as it finishes. Closing the generator drops what is in flight.

    Another thread, which cannot close it, has the same effect by finishing `stop`.
    """
    pool = ThreadPoolExecutor(2, "workbench-sweep")

    def preparations() -> Iterator[Future[list[PendingRequest | Outcome]]]:
        for inputs, batches in groupby(by_media(tasks, runtime.config.max_num_seqs), lambda b: b[0].inputs):
            # All batches of these media share one decoding and one preview.
            items, previews = [known.open() for known in inputs], dict[str, bytes]()
            for batch in batches:
                yield pool.submit(copy_context().run, _prepare, runtime, batch, items, previews, captures)

    def requests() -> Iterator[Future[Any]]:
        upcoming = preparations()
        ahead = deque(islice(upcoming, _PREPARED_AHEAD))
        while ahead:
            yield ahead[0]
            ready = deque(entry for entry in ahead.popleft().result() if isinstance(entry, PendingRequest))
            ahead.extend(islice(upcoming, 1))
            while ready:
                yield ready.popleft()

    finished = as_finished(runtime.engine.submit, requests(), partial(has_room, runtime), stop)
    try:
        for done in finished:
            if isinstance(done, PendingRequest):
                yield _outcome(done)
            else:
                yield from (entry for entry in done.result() if isinstance(entry, Outcome))
            del done  # it would keep its pictures and captures while the next ones are made
    finally:
        finished.close()
        pool.shutdown(wait=False, cancel_futures=True)


def _prepare(
    runtime: Runtime,
    tasks: Sequence[Task],
    items: Sequence[MediaItem],
    previews: dict[str, bytes],
    captures: Sequence[CaptureSpec],
) -> list[PendingRequest | Outcome]:
    """Each task's request, or its outcome if it cannot be made. Missing previews are added to `previews`."""
    entries: list[PendingRequest | Outcome] = []
    for task in tasks:
        try:
            query = task.edits.applied(runtime, task.query(items))
            run = Run.prepare(runtime, with_captures(query, captures), task.seed)
            if captures:
                check_captures_fit([run])
        except (InputError, MemoryError) as error:
            entries.append(Outcome(task.id, error=InputError(str(error) or "Out of memory while loading.")))
            continue
        names, memory = _preview_names(task, run), capture_memory(run)
        for name, span in zip(names, run.prompt.spans):
            memory[id(span.visual)] = span.visual.nbytes
            if name not in previews:
                previews[name] = _preview(span.visual)
        owner = task, run, {name: previews[name] for name in names}
        entries.append(PendingRequest(run.requests()[0], owner, memory))
    return entries


def _outcome(done: PendingRequest) -> Outcome:
    task, run, previews = done.owner
    try:
        run = run.answered([done.result()])
    except (InputError, EngineError) as error:
        if run.runtime.engine.closed:
            raise
        return Outcome(task.id, error=type(error)(str(error)))  # a traceback would hold the picture
    answer = answer_record(run) | {"previews": _preview_names(task, run)}
    answer |= {"edits": task.edits.digest} if task.edits.digest else {}
    previews = previews | frame_previews(run)
    if not (tensors := captured(run)):
        return Outcome(task.id, answer, None, previews)
    file = save({name: tensor.contiguous() for name, tensor in tensors.items()})
    return Outcome(task.id, answer | {"captured": list(tensors)}, None, previews, file)


def _preview_names(task: Task, run: Run) -> list[str]:
    """A picture has one preview. A video's is its first sampled frame, which depends on the settings.

    An occlusion makes another picture.
    """
    painted = any(edit.make_taps is None for edit in task.edits.edits)
    return [
        (known.sha256 if known.kind == "image" and not painted else span.visual.digest.hex())[:20]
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
