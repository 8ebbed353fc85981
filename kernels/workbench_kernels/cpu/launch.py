"""Kernels, and the threads that share their tasks.

torch's OpenMP pool will not do. Once two threads have used it, as a notebook and its engine do, it sleeps
between calls, and waking it takes longer than a small matmul. Here the caller posts a job and starts on it,
and helpers claim tasks as they arrive. Nobody waits for a helper that is asleep or has no core.
"""

import atexit
import ctypes
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from queue import SimpleQueue
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import register_jitable

from workbench_kernels.cpu.emit import I32, I64, Emitter, Value
from workbench_kernels.cpu.target import IS_X86, compile_function
from workbench_kernels.cpu.vectors import INT, NOTHING, primitive

# Byte offsets in the board that describes the current job. The counters have cache lines of their own.
_UNCLAIMED, _UNFINISHED, _FUNCTION, _ARGUMENTS, _TASKS, _HELPERS, _FAULTS = 0, 128, 256, 264, 272, 280, 288
_BOARD_BYTES = 296
# A waiting thread offers its core to others after each round of pauses, which takes about a microsecond.
_PAUSES = 32
# A helper sleeps after this many idle rounds: enough to bridge the Python between two ops.
_IDLE_ROUNDS = 400


@primitive(INT, INT)
def _get(emit: Emitter, address: Value) -> Value:
    return emit.builder.load_atomic(emit.pointer(address, I64), "acquire", 8)


@primitive(NOTHING, INT, INT)
def _set(emit: Emitter, address: Value, value: Value) -> None:
    emit.builder.store_atomic(value, emit.pointer(address, I64), "release", 8)


@primitive(INT, INT, INT)
def _fetch_add(emit: Emitter, address: Value, value: Value) -> Value:
    return emit.builder.atomic_rmw("add", emit.pointer(address, I64), value, "acq_rel")


@primitive(INT, INT, INT, INT)
def _call_task(emit: Emitter, function: Value, arguments: Value, task: Value) -> Value:
    return emit.builder.call(emit.pointer(function, ir.FunctionType(I64, [I64, I64])), [arguments, task])


@primitive(NOTHING, INT)
def _call(emit: Emitter, function: Value) -> None:
    emit.builder.call(emit.pointer(function, ir.FunctionType(I32, [])), [])


@primitive(NOTHING)
def _pause(emit: Emitter) -> None:
    if IS_X86:
        emit.call("llvm.x86.sse2.pause", ir.VoidType())


@register_jitable
def _share(board: int, give_way: int, helpers: int, function: int, tasks: int, arguments: int) -> int:
    """Post a launch, work on it, and return the number of failed tasks once all have ended."""
    _set(board + _FUNCTION, function)
    _set(board + _ARGUMENTS, arguments)
    _set(board + _TASKS, tasks)
    _set(board + _HELPERS, helpers)
    _set(board + _FAULTS, 0)
    _set(board + _UNFINISHED, tasks)
    _set(board + _UNCLAIMED, tasks)
    faults = done = 0
    while True:
        left = _fetch_add(board + _UNCLAIMED, -1)
        if left <= 0:
            break
        faults += _call_task(function, arguments, tasks - left)
        done += 1
    _fetch_add(board + _UNFINISHED, -done)
    waits = 0
    while _get(board + _UNFINISHED):
        _pause()
        waits += 1
        if waits > _PAUSES * _IDLE_ROUNDS:
            _call(give_way)
    return faults + _get(board + _FAULTS)


def _lead(job: int) -> int:
    """Run launches until one fails. At `job` lie the fields of `_JOB`, then each launch and its arguments."""
    board, give_way, helpers, launch = _get(job), _get(job + 8), _get(job + 16), job + 32
    end = launch + _get(job + 24)
    while launch < end:
        function, tasks, arguments = _get(launch), _get(launch + 8), launch + 24
        if tasks == 1:
            faults = _call_task(function, arguments, 0)
        else:
            faults = _share(board, give_way, helpers, function, tasks, arguments)
        if faults:
            return faults
        launch = arguments + _get(launch + 16)
    return 0


def _help(board: int, give_way: int, rank: int) -> None:
    """Work on whatever is posted, and return when nothing has been for a while."""
    waits = 0
    while waits < _PAUSES * _IDLE_ROUNDS:
        wanted = _get(board + _UNCLAIMED) > 0 and rank < _get(board + _HELPERS)
        left = _fetch_add(board + _UNCLAIMED, -1) if wanted else 0
        if left > 0:
            # The job is read after the claim: it cannot be replaced until this task has ended.
            if _call_task(_get(board + _FUNCTION), _get(board + _ARGUMENTS), _get(board + _TASKS) - left):
                _fetch_add(board + _FAULTS, 1)
            _fetch_add(board + _UNFINISHED, -1)
            waits = 0
        else:
            _pause()
            waits += 1
            if waits % _PAUSES == 0:
                _call(give_way)


@cache
def _native() -> tuple[Any, ...]:
    """`_lead` and `_help` as calls that release the GIL, the system's yield, and what keeps them loaded."""
    lead = compile_function(_lead, INT(INT))
    serve = compile_function(_help, NOTHING(INT, INT, INT))
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    call_lead = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(lead.address)
    return call_lead, serve.ctypes, ctypes.cast(give_way, ctypes.c_void_p).value, lead, serve


class _Pool:
    """The helper threads. They hold nothing between jobs, so all engines share them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._busy = threading.Lock()
        self._board = (ctypes.c_int64 * (_BOARD_BYTES // 8))()
        self._threads: list[threading.Thread] = []
        self._alarms: list[SimpleQueue[None]] = []
        self._asleep: set[int] = set()
        self._wanted = 0
        self._closed = False

    def run(self, launches: bytes, tasks: int) -> int:
        """`tasks` is the most that any of the launches has."""
        helpers = min(torch.get_num_threads(), tasks) - 1
        if not helpers or self._closed or self._busy.locked():
            return self._lead((ctypes.c_int64 * (_BOARD_BYTES // 8))(), 0, launches)
        with self._busy:
            try:
                self._wanted = helpers
                if self._asleep or len(self._threads) < helpers:
                    self._wake(helpers)
                return self._lead(self._board, helpers, launches)
            finally:
                self._wanted = 0

    @staticmethod
    def _lead(board: Any, helpers: int, launches: bytes) -> int:
        native = _native()
        return native[0](_JOB(ctypes.addressof(board), native[2], helpers, len(launches)) + launches)

    def _wake(self, helpers: int) -> None:
        _native()
        for rank in range(helpers):
            if rank == len(self._threads):
                self._alarms.append(SimpleQueue())
                thread = threading.Thread(target=self._serve, args=(rank,), name="cpu-kernels", daemon=True)
                thread.start()
                self._threads.append(thread)
            elif rank in self._asleep:
                self._asleep.discard(rank)
                self._alarms[rank].put(None)

    def _serve(self, rank: int) -> None:
        _, serve, give_way, *_ = _native()
        while not self._closed:
            serve(ctypes.addressof(self._board), give_way, rank)
            self._asleep.add(rank)
            # A job may have started while this thread waited for the GIL, and taken it to be awake.
            if rank >= self._wanted:
                self._alarms[rank].get()
            self._asleep.discard(rank)

    def close(self) -> None:
        """Get the helpers out of compiled code before the interpreter frees it."""
        self._closed = True
        with self._busy:
            for alarm, thread in zip(self._alarms, self._threads):
                alarm.put(None)
                thread.join()


class Launches:
    """Launches with their arguments, to be run again in one call. Their tensors must be kept alive."""

    def __init__(self) -> None:
        self._packed, self._tasks = b"", 1

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Hold what this thread launches. It also runs as usual."""
        made: list[tuple[int, bytes]] = []
        token = _RECORDED.set(made)
        try:
            yield
        finally:
            _RECORDED.reset(token)
        self._packed = b"".join(launch for _, launch in made)
        self._tasks = max((tasks for tasks, _ in made), default=1)

    def __call__(self) -> None:
        if _POOL.run(self._packed, self._tasks):
            raise IndexError("A replayed launch met a slot, page or length outside the cache.")


_JOB = struct.Struct("4q").pack  # the board, the system's yield, the helpers, and the launches' bytes
_LAUNCH = struct.Struct("3q").pack  # the function, its tasks, and its arguments' bytes
_RECORDED: ContextVar[list[tuple[int, bytes]] | None] = ContextVar("launches", default=None)
_POOL = _Pool()
atexit.register(_POOL.close)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_POOL.reset)


class Kernel:
    """`function(arguments, task)`, compiled at first use.

    `arguments[0]` is the tuple of launch arguments: an int for each q in `layout`, a float for each d.
    Tasks run in any order. One returns 1 if it met an index out of range, and otherwise 0.
    """

    def __init__(self, function: Callable[[Any, int], int], layout: str) -> None:
        self._function, self._layout = function, layout
        self._pack = struct.Struct(layout).pack
        self._compiling = threading.Lock()
        self._address = 0

    def _compile(self) -> None:
        with self._compiling:
            if not self._address:
                fields = types.Tuple([INT if code == "q" else types.float64 for code in self._layout])
                self._compiled = compile_function(self._function, INT(types.CPointer(fields), INT))
                prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64)
                self._with_gil = prototype(self._compiled.address)
                self._address = self._compiled.address

    def __call__(self, tasks: int, *arguments: float) -> int:
        """Run every task, and return how many failed. A lone task is taken to be brief, and keeps the GIL."""
        if not self._address:
            self._compile()
        if not tasks:
            return 0
        packed = self._pack(*arguments)
        if (recorded := _RECORDED.get()) is not None:
            recorded.append((tasks, self._launch(tasks, packed)))
        return self._with_gil(packed, 0) if tasks == 1 else _POOL.run(self._launch(tasks, packed), tasks)

    def _launch(self, tasks: int, packed: bytes) -> bytes:
        return _LAUNCH(self._address, tasks, len(packed)) + packed


def kernel(layout: str) -> Callable[[Callable[[Any, int], int]], Kernel]:
    return lambda function: Kernel(function, layout)


def even_share(total: int, most: int, unit: int) -> int:
    """The size of near-equal parts of about `most` at most, rounded up to a multiple of `unit`."""
    parts = -(-total // most)
    return -(-total // (parts * unit)) * unit
