"""Run checks in processes of their own, so that a failure, a crash or a hang costs only that check."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections import Counter, deque
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

PASSED, FAILED, UNFINISHED, NOT_RUN = "passed", "FAILED", "unfinished", "not run"
# Seconds for an interrupted process to print where it was, or for pytest to print its failures.
GRACE = 4
# The exit status of a check that cannot run here. Its last line says why.
CANNOT_RUN = 77


@dataclass(frozen=True)
class Check:
    name: str
    command: Sequence[str]
    patience: float = 120  # seconds without any output, after which it counts as hung
    required: bool = False  # the whole run fails unless this passes
    is_pytest: bool = False  # run with -v, so that the results so far can be read after a stop


@dataclass(frozen=True)
class Outcome:
    check: Check
    status: str
    note: str = ""
    seconds: float = 0
    output: str = ""


def run_checks(
    checks: Sequence[Check], workers: int, deadline: float, scratch: Path, env: Mapping[str, str]
) -> Generator[Outcome, None, None]:
    """Start them in order, `workers` at a time, and stop at `deadline`, which is on `time.monotonic`."""
    waiting = deque(checks)
    running: list[_Process] = []
    try:
        while waiting or running:
            late = time.monotonic() > deadline
            if waiting and late:
                yield Outcome(waiting.popleft(), NOT_RUN, "no time was left: raise --minutes")
            elif waiting and len(running) < workers:
                running.append(_Process(waiting.popleft(), scratch, env))
            else:
                time.sleep(0.05)
                for process in list(running):
                    if outcome := process.poll(late):
                        running.remove(process)
                        yield outcome
    finally:
        for process in running:
            process.signal(signal.SIGKILL)


class _Process:
    def __init__(self, check: Check, scratch: Path, env: Mapping[str, str]) -> None:
        self.check, self.log = check, scratch / (re.sub(r"\W", "-", check.name) + ".log")
        self.started = self.last_output = time.monotonic()
        self.size = 0
        self.stopped: tuple[str, str] | None = None  # the status and its reason, once we interrupt it
        self.kill_at = float("inf")
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                check.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,  # so that a signal also reaches the processes that it starts
            )

    def poll(self, late: bool) -> Outcome | None:
        if (code := self.process.poll()) is not None:
            self.signal(signal.SIGKILL)  # what it left behind would hold the card's memory
            return self._outcome(code)
        now, size = time.monotonic(), self.log.stat().st_size
        if size != self.size:
            self.size, self.last_output = size, now
        hung = now - self.last_output > self.check.patience
        if now > self.kill_at:
            self.signal(signal.SIGKILL)
        elif self.stopped is None and (hung or late):
            silence = f"hung: no output for {self.check.patience:g} s"
            self.stopped = (FAILED, silence) if hung else (UNFINISHED, "out of time: raise --minutes")
            self.kill_at = now + GRACE
            self.signal(signal.SIGINT)
        return None

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def _outcome(self, code: int) -> Outcome:
        output = self.log.read_text(encoding="utf-8", errors="replace")
        if self.stopped:
            status, note = self.stopped
        elif code == CANNOT_RUN:
            status, note = NOT_RUN, output.strip().rpartition("\n")[2]
        elif code < 0:
            status, note = FAILED, f"crashed: {signal.strsignal(-code)}"
        else:
            status, note = (FAILED, f"exit status {code}") if code else (PASSED, "")
        if self.check.is_pytest:
            counts = count_tests(output)
            status = FAILED if counts["failed"] else status
            note = "; ".join(filter(None, [", ".join(f"{n} {kind}" for kind, n in counts.items()), note]))
        return Outcome(self.check, status, note, time.monotonic() - self.started, output)


def count_tests(output: str) -> Counter[str]:
    """From the lines of `pytest -v`. A test that passes and then fails in its teardown has two."""
    results = dict(re.findall(r"(?m)^(\S+::.+?) (PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS)\b", output))
    counts = Counter("failed" if result == "ERROR" else result.lower() for result in results.values())
    if found := re.search(r"collected (\d+) items?(?: / (\d+) deselected)?", output):
        counts["not finished"] = int(found[1]) - int(found[2] or 0) - len(results)
    return +counts
