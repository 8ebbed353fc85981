"""Each side of a comparison lives in a process of its own, so that its peak memory is its own."""

from __future__ import annotations

import multiprocessing
import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, Self

from workbench.errors import EngineError

_subject: Any = None  # in a child process


class Isolated:
    """An object built and called in a fresh process, which idles between calls."""

    def __init__(self, name: str, build: Callable[..., Any], *arguments: Any) -> None:
        self._name = name
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._run(_build, build, *arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return self._run(_call, method, *arguments)

    def peak_bytes(self) -> int:
        """Of the card if the process used one, else of RAM. Loading is included."""
        return self._run(_peak_bytes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool as error:
            raise EngineError(
                f"The process for {self._name} died, most likely out of memory: name fewer with --against."
            ) from error


def _build(build: Callable[..., Any], *arguments: Any) -> None:
    global _subject
    _subject = build(*arguments)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_subject, method)(*arguments)


def _peak_bytes() -> int:
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    # On Linux, getrusage would count the parent's peak from before the exec.
    status = Path("/proc/self/status")
    if status.exists() and (found := re.search(r"VmHWM:\s*(\d+) kB", status.read_text())):
        return int(found[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
