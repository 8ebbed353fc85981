"""What the server keeps for each browser tab. It depends on no connection, so it outlives a reload."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from workbench.cautions import collecting
from workbench.errors import EngineError, InputError
from workbench.webui.tab import Tab

T = TypeVar("T")

MAX_VISITS = 32
MAX_BYTES = 2 * 2**30
ABANDONED_SECONDS = 60.0


class Fill(NamedTuple):
    """New text for a field. The browser takes it only if the field still holds `expected`."""

    number: int
    name: str
    text: str
    expected: str


@dataclass(eq=False)
class Job:
    status: str
    stop: Callable[[], object] | None


class Visit:
    def __init__(self) -> None:
        self.tab = Tab()
        self.errors: list[str] = []
        self.warnings: list[str] = []
        self.jobs: list[Job] = []
        self.fills: list[Fill] = []  # until the page says that it has had them
        self.seen_at = monotonic()
        self.lock = threading.Lock()  # held while an action runs or the page is drawn
        self.last_action: tuple[str, dict[str, Any]] = ("", {})  # its id and outcome, in case it comes again
        self.fill_count = 0
        self._states: dict[type, Any] = {}

    def state(self, kind: type[T]) -> T:
        """This visitor's one object of a class. Its `nbytes`, if it has any, counts towards MAX_BYTES."""
        if kind not in self._states:
            self._states[kind] = kind()
        return self._states[kind]

    def start(
        self, status: str, work: Callable[[], object], stop: Callable[[], object] | None = None
    ) -> None:
        """Do `work` on a thread, while the page shows `status` and keeps itself up to date.

        `stop` is called if the panel closes or forgets this visit.
        """
        job = Job(status, stop)

        def run() -> None:
            try:
                with self.reporting():
                    work()
            finally:
                self.jobs.remove(job)

        self.jobs.append(job)
        threading.Thread(target=run, name="workbench-panel-job", daemon=True).start()

    def stop(self) -> None:
        for job in list(self.jobs):
            if job.stop:
                job.stop()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Show this thread's cautions in the page, and any exception in place of raising it."""
        try:
            with collecting(self.warnings):
                yield
        except (InputError, EngineError) as error:
            self.fail(str(error))
        except Exception as error:
            logging.getLogger("workbench.webui").error("The panel failed", exc_info=error)
            self.fail(f"{type(error).__name__}: {error}")

    def fail(self, message: str) -> None:
        if message not in self.errors:
            self.errors.append(message)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def fill(self, texts: Mapping[str, str], expected: Mapping[str, str]) -> None:
        """Write in those of the fields that still hold what is expected, so that no typing is overwritten."""
        for name, text in texts.items():
            self.fill_count += 1
            self.fills.append(Fill(self.fill_count, name, text, expected.get(name, "")))

    @property
    def abandoned(self) -> bool:
        return monotonic() - self.seen_at > ABANDONED_SECONDS

    @property
    def nbytes(self) -> int:
        return sum(getattr(kept, "nbytes", 0) for kept in (self.tab, *self._states.values()))


class Visits:
    """By the random key that each browser tab makes for itself."""

    def __init__(self) -> None:
        self._visits: dict[str, Visit] = {}
        self._lock = threading.Lock()

    def __contains__(self, key: str) -> bool:
        return key in self._visits

    def open(self, key: str) -> Visit:
        with self._lock:
            if key not in self._visits:
                self._visits[key] = Visit()
            visit = self._visits[key]
        visit.seen_at = monotonic()
        return visit

    def trim(self, keep: Visit) -> None:
        """Forget visits until the rest are within the limits: empty ones first, then the longest unused."""
        with self._lock:
            sizes = {key: visit.nbytes for key, visit in self._visits.items()}
            ranks = {
                key: (bool(v.jobs), bool(v.last_action[0]), v.seen_at) for key, v in self._visits.items()
            }
            for key in sorted(ranks, key=ranks.__getitem__):
                too_large = sizes[key] and sum(sizes.values()) > MAX_BYTES
                if self._visits[key] is not keep and (too_large or len(sizes) > MAX_VISITS):
                    self._visits.pop(key).stop()
                    del sizes[key]

    def stop(self) -> None:
        for visit in list(self._visits.values()):
            visit.stop()
