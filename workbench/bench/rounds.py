"""Run the work on each side, round by round, and keep going past what a side cannot do."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from statistics import median
from typing import Any

import torch

from workbench.bench.cases import Figures, Work
from workbench.bench.isolation import DoesNotFitError, Isolated, ProcessDiedError
from workbench.bench.table import DOES_NOT_FIT, FAILED
from workbench.errors import EngineError

LOADING = "loading"
# As torch's allocators, our engine and vLLM's check of its KV cache word it.
_MEMORY_WORDS = ("out of memory", "can't allocate memory", "no available memory")


class Side:
    """One engine in a process of its own, and what it has measured."""

    def __init__(self, name: str, ours: bool, build: Callable[..., Any], *arguments: Any) -> None:
        self.name, self.ours = name, ours
        self.figures: dict[str, list[Figures]] = defaultdict(list)  # by work, one for each round
        self.problems: dict[str, tuple[str, str]] = {}  # by work: the cell's text, and the reason
        self.peak_bytes: int | None = None
        self._start = partial(Isolated, name, build, *arguments)
        self._process: Isolated | None = None
        self._has_died = False

    def process(self) -> Isolated:
        self._process = self._process or self._start()
        return self._process

    def run(self, work: Work) -> Figures | None:
        if (work.only_ours and not self.ours) or self.problems.keys() & {LOADING, work.name}:
            return None
        stage = LOADING
        try:
            process, stage = self.process(), work.name
            return process.call(work.method, *work.arguments)
        except Exception as error:
            self.problems[stage] = _describe(error)
            if isinstance(error, ProcessDiedError):  # the next work starts another
                self._has_died = True
                self.close()
            return None

    def read_peak(self) -> None:
        if self._process is not None and not self._has_died:
            with suppress(ProcessDiedError):
                self.peak_bytes = self._process.peak_bytes()

    def figure(self, work: str, name: str) -> float | str | None:
        """The median over the rounds, or what stood in its way, or None if this side has no such figure."""
        if work in self.problems or (not self.figures[work] and LOADING in self.problems):
            return (self.problems.get(work) or self.problems[LOADING])[0]
        values = [figures[name] for figures in self.figures[work] if name in figures]
        return median(values) if values else None

    def close(self) -> None:
        if self._process is not None:
            self._process.close()
            self._process = None


def take_turns(sides: Sequence[Side], works: Callable[[int], Iterable[Work]], rounds: int) -> None:
    """Leaves the sides running. `works` gives each round's, and round 0 is not timed."""
    for turn in range(rounds + 1):
        stage = f"Round {turn} of {rounds}" if turn else "Warming up"
        print(f"{stage}: {', '.join(side.name for side in sides)}", file=sys.stderr)
        for work in works(turn):
            for side in sides:
                figures = side.run(work)
                if not figures:
                    continue
                if turn:
                    side.figures[work.name].append(figures)
                # A run that is cut short thus leaves its figures, and a slow one is not taken for hung.
                shown = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
                print(f"  {side.name}, {work.name}: {shown if turn else 'done'}", file=sys.stderr)
    for side in sides:
        side.read_peak()


def closing_all(sides: Sequence[Side]) -> ExitStack:
    stack = ExitStack()
    for side in sides:
        stack.callback(side.close)
    return stack


def check_same_prompts(sides: Sequence[Side]) -> None:
    for work in list(sides[0].figures):
        counts = {side.name: side.figure(work, "prompt_tokens") for side in sides}
        lengths = {name: count for name, count in counts.items() if isinstance(count, int | float)}
        if len(set(lengths.values())) > 1:
            raise EngineError(f"The prompts differ in length ({lengths}), so the work would not be the same.")


def _describe(error: Exception) -> tuple[str, str]:
    reason = str(error).partition("\n")[0]
    if isinstance(error, DoesNotFitError):
        return DOES_NOT_FIT, reason
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        words in reason.lower() for words in _MEMORY_WORDS
    ):
        return DOES_NOT_FIT, "It ran out of memory."
    return FAILED, f"{type(error).__name__}: {reason}"
