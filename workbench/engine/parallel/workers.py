"""Start the worker processes, send them steps, notice when one dies, and stop them."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait

import torch

from workbench.engine.parallel.group import Group, LostContactError
from workbench.errors import EngineError
from workbench.layers.quantized.linear_integer import Rounding
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.shards import Shard

_NOTICE_SECONDS = 3.0  # how long a broken collective waits for the cause to be found


@dataclass(frozen=True)
class WorkerSetup:
    """A worker's first message. It answers with `WorkerMemory`, and after that only to report a fault."""

    checkpoint: Checkpoint
    shard: Shard
    device: torch.device
    dtype: torch.dtype | None
    rounding: Rounding | None
    kernels: str
    batch_invariant: bool | None
    memory_share: float
    threads: int


@dataclass(frozen=True)
class WorkerMemory:
    weight_bytes: int
    room: int  # bytes left for the engine on the worker's device
    warnings: list[str]


class Workers:
    """Ranks 1 and up. A failure among them is final: it ends them all, and `check` raises from then on."""

    def __init__(self, setups: Sequence[WorkerSetup]) -> None:
        """The workers load in the background until `connect`."""
        self.processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[Connection] = []
        self._folder = tempfile.mkdtemp(prefix="workbench-ranks-")
        self._group: Group | None = None
        self._failure: str | None = None
        self._failing = threading.RLock()
        self._watcher = threading.Thread(target=self._watch, name="workbench-ranks", daemon=True)
        try:
            for setup in setups:
                self._start(setup)
        except BaseException:
            self.close()
            raise

    def connect(self, device: torch.device) -> list[WorkerMemory]:
        reports, waiting = [], list(self._pipes)
        while waiting:
            for pipe in _readable(waiting):
                if not isinstance(report := _receive(pipe), WorkerMemory):
                    raise EngineError(f"While the model was loading, {self._describe(pipe, report)}.")
                reports.append(report)
                waiting.remove(pipe)
        for message in sorted({message for report in reports for message in report.warnings}):
            warnings.warn(f"In a worker: {message}", RuntimeWarning, stacklevel=2)
        self._watcher.start()
        store_path, ranks = os.path.join(self._folder, "store"), len(self._pipes) + 1
        with self._guard():
            # Sent only once every rank has loaded, so that none waits in the store for one that never will.
            self._send((store_path, ranks))
            self._group = self._form_group(store_path, ranks, device)
        return reports

    @contextmanager
    def following(self, step: object) -> Iterator[Group]:
        """Have the workers run a step beside the caller."""
        self.check()
        with self._guard():
            assert self._group is not None
            self._send(step)
            yield self._group

    def check(self) -> None:
        if self._failure is None and self._group is not None and (fault := self._group.fault()):
            self._fail(fault)
        if self._failure is not None:
            raise EngineError(f"This model has stopped, because {self._failure}. Load it again.")

    def close(self) -> None:
        self._fail("it was closed")
        for process in self.processes:
            process.wait()
        if self._watcher.is_alive() and threading.current_thread() is not self._watcher:
            self._watcher.join()
        for pipe in self._pipes:
            pipe.close()
        self._group = None
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, setup: WorkerSetup) -> None:
        ours, theirs = Pipe()
        self._pipes.append(ours)
        arguments = str(theirs.fileno()), str(os.getpid()), self._folder
        # `-m` never imports the caller's script again, and in a session of its own a worker gets no Ctrl-C.
        command = [sys.executable, "-P", "-m", __package__, *arguments]
        paths = os.pathsep.join(os.path.abspath(path) for path in sys.path)
        with theirs:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": paths, "TQDM_DISABLE": "1"},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.processes.append(process)
        with suppress(OSError):  # `connect` says what became of it
            ours.send(setup)

    def _form_group(self, store_path: str, ranks: int, device: torch.device) -> Group:
        """On a thread of its own, since a group that is still forming cannot be told of a death."""
        made: Future[Group] = Future()

        def make() -> None:
            try:
                made.set_result(Group(store_path, 0, ranks, device))
            except Exception as error:
                made.set_exception(LostContactError(str(error)))

        maker = threading.Thread(target=make, name="workbench-rendezvous", daemon=True)
        maker.start()
        while maker.is_alive():
            self.check()
            maker.join(0.1)
        return made.result()

    def _send(self, message: object) -> None:
        try:
            for pipe in self._pipes:
                pipe.send(message)
        except OSError as error:
            raise LostContactError(str(error)) from error

    @contextmanager
    def _guard(self) -> Iterator[None]:
        """After any error the ranks are at different collectives, and cannot be brought back into step."""
        try:
            yield
        except Exception as error:
            if isinstance(error, LostContactError):
                self._watcher.join(_NOTICE_SECONDS)
            self._fail(f"rank 0 failed ({type(error).__name__}: {error})")
            self.check()

    def _watch(self) -> None:
        errors = {pipe: _receive(pipe) for pipe in _readable(self._pipes)}
        # Blame a rank that sent no error: it died, and the others only report losing contact with it.
        pipe = min(errors, key=lambda pipe: errors[pipe] is not None)
        self._fail(self._describe(pipe, errors[pipe]))

    def _fail(self, cause: str) -> None:
        with self._failing:
            if self._failure is None:
                self._failure = cause
                for process in self.processes:
                    process.kill()
                if self._group is not None:
                    self._group.abort()

    def _describe(self, pipe: Connection, error: object) -> str:
        index = self._pipes.index(pipe)
        if error is not None:
            return f"rank {index + 1} failed ({error})"
        try:
            code = self.processes[index].wait(1)
        except subprocess.TimeoutExpired:
            return f"rank {index + 1} died"
        if code == -signal.SIGKILL:
            return f"rank {index + 1} was killed, as happens when the machine runs out of memory"
        return f"rank {index + 1} died with exit code {code}"


def _readable(pipes: list[Connection]) -> list[Connection]:
    """Waits until there is one."""
    ready = wait(pipes)
    return [pipe for pipe in pipes if pipe in ready]


def _receive(pipe: Connection) -> object:
    """None if the other end has gone."""
    try:
        return pipe.recv()
    except (EOFError, OSError):
        return None
