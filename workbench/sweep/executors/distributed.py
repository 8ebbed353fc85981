"""Answer tasks on Ray: an engine per actor, each given more work as it finishes, and replaced if it dies.

On cards the caller's engine is one of the workers, since its cards may have no room for a second copy.
"""

import warnings
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from operator import methodcaller
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from workbench.errors import EngineError, InputError
from workbench.inspect.tensors.capture import CaptureSpec
from workbench.models.loading.checkpoint import ADAPTER_FOLDER
from workbench.runtime.core import Runtime
from workbench.sweep.executors.cluster import cluster_is_given, connected
from workbench.sweep.executors.local import Outcome, answer_all, by_media
from workbench.sweep.executors.worker import LoadResult, Worker, WorkerConfig, cards_at, cards_of
from workbench.sweep.tasks import Task

_PER_WORKER = 2  # batches, so that a worker prepares one while it runs the other
_MAX_CRASHES = 3
_CAPTURING_BATCH = 8  # cells, whose tensors come back together
_PIECE_BYTES = 32 * 2**20
_POLL_SECONDS = 0.02  # Ray cannot wait for its calls and for the caller's engine at once


@dataclass(frozen=True, eq=False)
class TaskBatch:
    tasks: Sequence[Task]
    crashes: int = 0  # of workers that were running it

    @property
    def runs_alone(self) -> bool:
        """Such a batch is a single cell, so that a cell that kills workers costs no other."""
        return self.crashes >= _MAX_CRASHES - 1


@dataclass(eq=False)
class _Actor:
    handle: Any
    loading: Any  # the pending call, or None once the model is loaded
    batches: dict[Any, TaskBatch] = field(default_factory=dict)  # by pending call

    def takes(self, batch: TaskBatch) -> bool:
        held = [*self.batches.values(), batch]
        most = 1 if any(entry.runs_alone for entry in held) else _PER_WORKER
        return self.loading is None and len(held) <= most


class _CallerEngine:
    """The caller's engine as a worker. It runs batches on threads, as an actor does."""

    def __init__(self, runtime: Runtime, captures: Sequence[CaptureSpec]) -> None:
        self.running: set[Future[list[Outcome]]] = set()
        self._runtime, self._captures = runtime, captures
        self._threads = ThreadPoolExecutor(_PER_WORKER, "workbench-batch")
        self._stop: Future[None] = Future()

    def take_from(self, queue: deque[TaskBatch]) -> None:
        """It leaves any batch under which a worker has died, because that could end the caller's process."""
        while len(self.running) < _PER_WORKER and (batch := next((b for b in queue if not b.crashes), None)):
            queue.remove(batch)
            outcomes = answer_all(self._runtime, batch.tasks, self._captures, self._stop)
            self.running.add(self._threads.submit(list, outcomes))

    def collect(self, timeout: float | None) -> Iterator[Outcome]:
        done, self.running = wait(self.running, timeout, FIRST_COMPLETED)
        for future in done:
            yield from future.result()

    def close(self) -> None:
        self._stop.set_result(None)
        self._threads.shutdown()


def answer_on_ray(
    runtime: Runtime, tasks: Iterable[Task], captures: Sequence[CaptureSpec], workers: int | None
) -> Generator[Outcome, None, None]:
    """As `answer_all`. Closing the generator ends the actors, and the cluster if it was started here."""
    if not (tasks := list(tasks)):
        return
    own = cards_of(runtime)
    spare = [card[1] for card in cards_at(range(torch.cuda.device_count() if own else 0)) if card not in own]
    if own and (workers == 1 or (len(spare) < len(own) and not cluster_is_given())):
        if workers != 1:
            _warn_of_no_spare_card()
        yield from answer_all(runtime, tasks, captures)
        return
    with connected(max(workers or 1, torch.get_num_threads()), spare):
        max_actors, threads = _cluster_size(workers, len(own))
        if not max_actors:
            _warn_of_no_spare_card()
        engines = workers or max_actors + bool(own)
        batches = _split_tasks(tasks, engines, _CAPTURING_BATCH if captures else runtime.config.max_num_seqs)
        pool = _Pool(runtime, captures, threads, len(own), batches)
        try:
            yield from pool.run(min(engines, len(batches)) - bool(own), None if workers else max_actors)
        finally:
            pool.close()


def _warn_of_no_spare_card() -> None:
    warnings.warn(
        "executor='ray' finds no cards for a second engine, so this model's own engine answers every cell. "
        "To use other machines, set RAY_ADDRESS to a cluster that has cards.",
        stacklevel=2,
    )


class _Pool:
    def __init__(
        self,
        runtime: Runtime,
        captures: Sequence[CaptureSpec],
        threads: int,
        cards: int,
        work: list[TaskBatch],
    ) -> None:
        self._runtime, self._checkpoint = runtime, runtime.family.checkpoint
        self._arguments = (WorkerConfig.of(runtime), captures, threads)
        # One call more than the batches, so that `close` gets through to a busy actor.
        self._class = ray.remote(num_cpus=threads, num_gpus=cards, max_concurrency=_PER_WORKER + 1)(Worker)
        self._actors: list[_Actor] = []
        # Ray cannot be told to skip a card. An actor that it puts on the caller's stays idle there instead.
        self._idle: list[_Actor] = []
        self._own = _CallerEngine(runtime, captures) if cards else None
        self._queue = deque(work)
        self._failed_starts = 0
        self._warned: set[str] = set()

    def run(self, actors: int, max_actors: int | None) -> Iterator[Outcome]:
        """Keep that many actors at work, but ask Ray for at most `max_actors`, idle ones included."""
        own = self._own
        while self._queue or any(actor.batches for actor in self._actors) or (own and own.running):
            wanted = actors if max_actors is None else min(actors, max_actors - len(self._idle))
            while self._queue and len(self._actors) < wanted:
                handle = self._class.remote(*self._arguments)
                self._actors.append(_Actor(handle, handle.load.remote()))
            if own:
                own.take_from(self._queue)
            yield from self._assign_batches()
            calls = {
                call: actor for actor in self._actors for call in (actor.loading, *actor.batches) if call
            }
            if calls:
                ready, _ = ray.wait(list(calls), timeout=_POLL_SECONDS if own and own.running else None)
                for call in ready:
                    yield from self._collect(calls[call], call)
            if own:
                yield from own.collect(0 if calls else None)

    def close(self) -> None:
        if self._own is not None:
            self._own.close()
        with suppress(RayError):
            closing = [actor.handle.close.remote() for actor in self._actors if actor.loading is None]
            ray.wait(closing, num_returns=max(len(closing), 1), timeout=10)
        for actor in *self._actors, *self._idle:
            ray.kill(actor.handle)

    def _assign_batches(self) -> Iterator[Outcome]:
        """Files are read only now, so the caller's memory holds no more of them than is in flight."""
        while self._queue and (free := [actor for actor in self._actors if actor.takes(self._queue[0])]):
            actor, batch = min(free, key=lambda actor: len(actor.batches)), self._queue.popleft()
            portable, sent = cache(methodcaller("portable")), {}
            for task in batch.tasks:
                try:
                    edits = task.edits
                    if any(edit.donor for edit in edits.edits):
                        query = task.query([known.open() for known in task.inputs])
                        edits = edits.without_donors(self._runtime, query)
                    inputs = tuple(map(portable, task.inputs))
                    sent[task.id] = replace(task, inputs=inputs, record={}, edits=edits)
                except InputError as error:
                    yield Outcome(task.id, error=error)
            kept = replace(batch, tasks=[task for task in batch.tasks if task.id in sent])
            actor.batches[actor.handle.answer.remote(list(sent.values()))] = kept

    def _collect(self, actor: _Actor, call: Any) -> Iterator[Outcome]:
        try:
            reply = ray.get(call)
            if actor.loading is not None:
                actor.loading = self._send_checkpoint(actor) if reply is LoadResult.NEEDS_CHECKPOINT else None
                if reply is LoadResult.CARD_IN_USE:
                    self._actors.remove(actor)
                    self._idle.append(actor)
                return
        except RayTaskError as error:
            kind = InputError if isinstance(error.cause, InputError) else EngineError
            raise kind(f"On a Ray worker: {error.cause}") from error
        except RayError as error:
            yield from self._requeue_dead_worker(actor, error)
            return
        del actor.batches[call]
        self._failed_starts = 0
        outcomes, messages = reply
        for message in set(messages) - self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)
        yield from outcomes

    def _send_checkpoint(self, actor: _Actor) -> Any:
        folder = self._checkpoint.folder
        adapter = list((folder / ADAPTER_FOLDER).glob("*"))
        weights = self._checkpoint.weight_files + adapter
        for path in [*folder.iterdir(), *adapter]:
            if path.is_file() and (
                path in weights or path.suffix in (".json", ".jinja", ".txt", ".tiktoken")
            ):
                with path.open("rb") as file:
                    while piece := file.read(_PIECE_BYTES):
                        ray.get(actor.handle.receive.remote(path.relative_to(folder).as_posix(), piece))
        return actor.handle.load.remote()

    def _requeue_dead_worker(self, actor: _Actor, error: Exception) -> Iterator[Outcome]:
        """Put a dead actor's work back at the front of the queue."""
        self._actors.remove(actor)
        ray.kill(actor.handle)
        self._failed_starts += actor.loading is not None
        if self._failed_starts >= _MAX_CRASHES + len(self._actors):
            raise EngineError(
                "Ray workers keep dying before their model is loaded. Check that each node has "
                f"vlm-workbench, and memory for its workers. Ray says: {error}"
            ) from error
        for batch in actor.batches.values():
            again = replace(batch, crashes=batch.crashes + 1)
            if again.crashes >= _MAX_CRASHES:
                failure = EngineError("Its worker died each time, even running it alone: lower max_pixels.")
                yield from (Outcome(task.id, error=failure) for task in batch.tasks)
            elif again.runs_alone:
                self._queue.extend(replace(again, tasks=[task]) for task in batch.tasks)
            else:
                self._queue.appendleft(again)


def _cluster_size(workers: int | None, cards: int) -> tuple[int, int]:
    """How many actors, by default one per node or per set of cards, and the CPUs that each gets."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    nodes = [node for node in nodes if node.get("CPU", 0) >= 1 and node.get("GPU", 0) >= cards]
    if not nodes and workers is None and not cards:
        raise InputError(
            "No node of the Ray cluster has a CPU for a worker. "
            "Add one, or give workers= to wait for the cluster to grow."
        )
    workers = workers or sum(int(node["GPU"]) // cards if cards else 1 for node in nodes)
    cpus = [int(node["CPU"]) for node in nodes]
    fitting = (n for n in range(max(cpus, default=1), 0, -1) if sum(count // n for count in cpus) >= workers)
    return workers, next(fitting, 1)


def _split_tasks(tasks: Sequence[Task], workers: int, most: int) -> list[TaskBatch]:
    """Several for each worker. The cells of one picture and size stay together, up to `most`."""
    wanted = min(most, max(1, len(tasks) // (2 * _PER_WORKER * workers)))
    batches: list[list[Task]] = [[]]
    for same in by_media(tasks, most):
        if len(batches[-1]) >= wanted:
            batches.append([])
        batches[-1] += same
    return [TaskBatch(batch) for batch in batches]
