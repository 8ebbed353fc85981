"""The engine: one thread that owns the device, and takes work from any other."""

import os
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from queue import SimpleQueue
from time import perf_counter
from typing import TypeVar

import torch

from workbench.engine import failures
from workbench.engine.batch import PendingRequest, as_finished
from workbench.engine.in_flight import InFlight
from workbench.engine.job import Job
from workbench.engine.memory.capacity import Capacity
from workbench.engine.request import Completion, Request, Scored
from workbench.engine.runner import Runner
from workbench.engine.scheduling.blocks import SPARE_PAGES, BlockPool
from workbench.engine.scheduling.scheduler import Chunk, Scheduler
from workbench.engine.scheduling.states import StatePool
from workbench.engine.settings import EngineConfig
from workbench.errors import EngineError
from workbench.models.tokenizer import Tokenizer
from workbench_kernels import PAGE_SIZE

T = TypeVar("T")


@dataclass(frozen=True)
class Stats:
    running: int
    waiting: int
    pages_held: int
    pages_allocated: int
    pages_limit: int
    preemptions: int
    tokens_computed: int
    visuals_encoded: int
    steps: int
    host_seconds: float  # in steps, less the wait for a card or, on a CPU, the model and the sampler


class Engine:
    """Every method may be called from any thread. Scheduler and runner are touched only by the engine's."""

    def __init__(
        self, runner: Runner, tokenizer: Tokenizer, config: EngineConfig, capacity: Capacity
    ) -> None:
        self._runner = runner
        self._tokenizer = tokenizer
        self._capacity = capacity
        self._recurrent_layers = runner.cache.recurrent_layers
        self._scheduler: Scheduler[Job] = Scheduler(
            self._new_pool(),
            PAGE_SIZE,
            capacity.most_running,
            config.max_num_batched_tokens,
            config.enable_prefix_caching,
            StatePool(capacity.most_running, capacity.most_snapshots) if self._recurrent_layers else None,
        )
        self._jobs: dict[Future[Completion], Job] = {}
        self._in_flight: InFlight | None = None
        self._tokens_computed = 0
        self._steps = 0
        self._host_seconds = 0.0
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._gate = threading.RLock()  # orders posts against closing
        self._process = os.getpid()
        self.closed = False
        self.failure: str | None = None  # why it closed, if it did so by itself
        self._thread = threading.Thread(target=self._serve, name="workbench-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: Iterable[Request | PendingRequest]) -> list[Future[Completion]]:
        """Queue the requests together. Cancelling a future drops its request."""
        jobs = []
        for given in requests:
            pending = given if isinstance(given, PendingRequest) else PendingRequest(given)
            pending.add_done_callback(self._drop_if_cancelled)
            jobs.append(Job(pending.request, self._tokenizer, pending, self._recurrent_layers))
        self._post(partial(self._accept, jobs))
        return [job.future for job in jobs]

    def run(self, requests: Iterable[Request]) -> list[Completion]:
        """Submit and wait. An error or an interrupt drops them all."""
        pending = [PendingRequest(request) for request in requests]
        with closing(as_finished(self.submit, pending)) as finished:
            completions = {done: done.result() for done in finished}
        return [completions[request] for request in pending]

    def abort(self, future: Future[Completion]) -> None:
        """End a request after the current step. It completes with what it has, as "abort"."""
        self._inbox.put(partial(self._abort, future))

    def call(self, function: Callable[[Runner], T]) -> T:
        """Run `function` on the engine's thread, between two steps."""
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function(self._runner))
            except BaseException as error:
                future.set_exception(error)

        self._post(run)
        return future.result()

    def stats(self) -> Stats:
        """The counters as they stand, possibly in the middle of a step. Through `call`, they are exact."""
        scheduler, pool = self._scheduler, self._scheduler.pool
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages_held=pool.held,
            pages_allocated=pool.size - SPARE_PAGES,
            pages_limit=pool.limit - SPARE_PAGES,
            preemptions=scheduler.preemptions,
            tokens_computed=self._tokens_computed,
            visuals_encoded=0 if self.closed else self._runner.encoder.visuals_encoded,
            steps=self._steps,
            host_seconds=self._host_seconds,
        )

    def reset_caches(self) -> None:
        def reset(runner: Runner) -> None:
            self._scheduler.pool.forget()
            if self._scheduler.states is not None:
                self._scheduler.states.forget()
            runner.encoder.cache.clear()

        self.call(reset)

    def release_cache(self) -> None:
        """Give back the memory of the KV cache, unless requests are running."""

        def release(runner: Runner) -> None:
            if not self._jobs:
                self._scheduler.restart(self._new_pool())
                runner.clear_cache()

        self.call(release)

    def close(self) -> None:
        """Fail what is still running, and let go of the model."""
        with self._gate:
            self.closed = True
            self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    @property
    def forked(self) -> bool:
        """True in a forked child, which has a copy of the engine but not its thread."""
        return os.getpid() != self._process

    def check_open(self) -> None:
        if self.forked:
            raise EngineError(
                "This model was loaded in another process, and a fork does not copy its engine. Load the "
                "model in the child, and start children with multiprocessing.get_context('spawn')."
            )
        if self.closed:
            raise EngineError(self.failure or "This model has been closed: load it again.")

    def _post(self, message: Callable[[], object]) -> None:
        if threading.current_thread() is self._thread:
            raise EngineError("A hook cannot use the model that is running it: compute what it needs first.")
        self.check_open()  # a fork may have copied the lock while it was held
        with self._gate:
            self.check_open()
            self._inbox.put(message)

    def _drop_if_cancelled(self, future: Future[Completion]) -> None:
        if future.cancelled():
            self.abort(future)

    # Everything below runs on the engine's thread.

    def _serve(self) -> None:
        try:
            if self._runner.device.type == "cuda":
                torch.cuda.set_device(self._runner.device)
            with torch.no_grad():
                while self._read_inbox():
                    self._step()
        except Exception as error:
            # Recovery has failed, as after a CUDA fault or a rank's death. Nobody must be left waiting.
            self.failure = (
                str(error)
                if isinstance(error, EngineError)
                else f"The engine has stopped ({type(error).__name__}: {error}): load the model again."
            )
            self.close()
            for message in iter(self._inbox.get, None):
                with suppress(Exception):
                    message()
        reason = self.failure or "The model was closed while this request was running."
        for job in list(self._jobs.values()):
            self._finish(job, EngineError(reason))
        self._in_flight = None
        del self._runner

    def _read_inbox(self) -> bool:
        """Handle messages until there is a step to run. False means that the engine is closing."""
        while not ((self._jobs or self._in_flight) and self._inbox.empty()):
            if (message := self._inbox.get()) is None:
                return False
            message()
            del message  # it would keep its jobs' pictures alive while the engine idles
        return True

    def _accept(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._jobs[job.future] = job
            self._scheduler.add(job)

    def _abort(self, future: Future[Completion]) -> None:
        if job := self._jobs.get(future):
            try:
                job.abort()
                self._finish(job, job.completion())
            except BaseException as error:  # from the caller's `on_update`
                self._finish(job, error)

    def _step(self) -> None:
        """Launch a step, and only then read the one before it, so that the device is never left idle."""
        began = perf_counter() - self._runner.device_seconds
        earlier, self._in_flight = self._in_flight, None
        chunks: list[Chunk[Job]] = []
        try:
            chunks = self._scheduler.schedule()
            launched = self._launch(chunks) if chunks else None
        except Exception as error:
            if earlier is None or self._read(earlier):
                self._recover([chunk.sequence for chunk in chunks] or list(self._jobs.values()), error)
            return
        if (earlier is None or self._read(earlier)) and launched is not None:
            if launched.may_wait:
                self._in_flight = launched
            else:
                self._read(launched)
        self._host_seconds += perf_counter() - self._runner.device_seconds - began

    def _launch(self, chunks: list[Chunk[Job]]) -> InFlight:
        for job, start, stop, admitted in chunks:
            self._tokens_computed += stop - start
            if admitted:
                job.started = job.started or perf_counter()
        self._steps += 1
        states = self._scheduler.states
        self._runner.reserve(self._scheduler.pool.size, 0 if states is None else states.size)
        return self._runner.execute(chunks)

    def _read(self, step: InFlight) -> bool:
        """Hand a step's tokens to their jobs. False means that it failed, which voids any later step too."""
        try:
            tokens = self._runner.read(step)
        except Exception as error:
            self._recover([chunk.sequence for chunk in step.chunks], error)
            return False
        not_finite = _jobs_with_nan(step.chunks, tokens)
        # Through masked attention a NaN reaches the earlier tokens of its chunk, whose pages may be shared.
        # An edited token never shares a chunk with such pages, so its NaN stays within its request.
        if unedited := [
            job for job, _, stop, _ in step.chunks if job in not_finite and stop <= job.shareable
        ]:
            self._recover(unedited, failures.not_finite(self._runner.dtype, self._runner.device))
            return False
        for job, _, stop, _ in step.chunks:
            if job.future not in self._jobs:  # it has ended since the launch
                continue
            if job in not_finite:
                self._finish(job, failures.not_finite_after_edit())
            else:
                self._advance(job, stop, tokens.get(job))
        return True

    def _advance(self, job: Job, stop: int, token: Scored | None) -> None:
        """This runs callers' code. Whatever that raises ends this job and no other."""
        try:
            if job.tapper is not None and job.tapper.error is not None:
                raise failures.without_locals(job.tapper.error)
            if token is not None:
                job.suspect, job.failed_alone = False, 0
                job.append(token)
            if job.finish_reason is None or not job.is_done(stop):
                return
            outcome: Completion | BaseException = job.completion()
        except BaseException as error:
            outcome = error
        self._finish(job, outcome)

    def _finish(self, job: Job, outcome: Completion | BaseException) -> None:
        del self._jobs[job.future]
        self._scheduler.remove(job)
        job.features.clear()
        if job.future.set_running_or_notify_cancel():
            if isinstance(outcome, Completion):
                job.future.set_result(outcome)
            else:
                job.future.set_exception(outcome)

    def _recover(self, suspects: Sequence[Job], error: Exception) -> None:
        """Compute everything again, each suspect alone at first. Only one that fails by itself is lost."""
        traceback.clear_frames(error.__traceback__)  # they hold the step's tensors
        self._runner.check()
        for job in suspects:
            job.failed_alone += job.suspect or len(self._jobs) == 1
        # A lone job is tried twice: the cache may have been what was too large, or the fault may pass.
        guilty = [job for job in suspects if job.failed_alone > 1 and job.future in self._jobs]
        for job in guilty:
            self._finish(job, failures.step_failed(error))
        self._scheduler.restart(self._new_pool(), suspects)
        self._runner.clear_cache()
        for job in self._jobs.values():
            job.start_over()
            if guilty:
                job.failed_batches = 0

    def _new_pool(self) -> BlockPool:
        capacity = self._capacity
        affordable = partial(capacity.affordable_pages, self._runner.device)
        return BlockPool(capacity.first_pages, capacity.most_pages, affordable)


def _jobs_with_nan(chunks: Sequence[Chunk[Job]], tokens: Mapping[Job, Scored]) -> set[Job]:
    scores = [(job, s) for job, _, _, _ in chunks if not job.sampled for s in job.scores.values()]
    return {job for job, scored in chain(tokens.items(), scores) if scored.logprob != scored.logprob}
