"""Each side of a comparison lives in a process of its own, so that its peak memory is its own."""

import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import psutil

from workbench.errors import EngineError

_subject: Any = None  # in a child process


class DoesNotFitError(EngineError):
    """The work needs more room than the engine has."""


class ProcessDiedError(DoesNotFitError):
    pass


class Isolated(AbstractContextManager["Isolated"]):
    """An object built and called in a fresh process, which idles between calls."""

    def __init__(self, name: str, build: Callable[..., Any], *arguments: Any) -> None:
        self._name = name
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            self._run(_build, build, *arguments)
        except BaseException:
            self._pool.shutdown()  # a half-loaded model would keep its memory
            raise

    def call(self, method: str, *arguments: Any) -> Any:
        return self._run(_call, method, *arguments)

    def peak_bytes(self) -> int:
        """Of the card if the process used one, else of RAM. Loading is included."""
        return self._run(_peak_bytes)

    def close(self) -> None:
        with suppress(RuntimeError):  # the process has died, or was closed before
            self._pool.submit(_close)
        self._pool.shutdown()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool as error:
            raise ProcessDiedError(
                f"The process for {self._name} died, most likely out of memory: free some, or run less."
            ) from error


def _build(build: Callable[..., Any], *arguments: Any) -> None:
    global _subject
    os.dup2(2, 1)  # vLLM logs to the standard output, where the table goes
    _subject = build(*arguments)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_subject, method)(*arguments)


def _close() -> None:
    # This process waits for its own children before it ends, and vLLM's run until they are told to stop.
    if hasattr(_subject, "close"):
        _subject.close()


def _peak_bytes() -> int:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    # On Linux, getrusage would count the parent's peak from before the exec.
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
