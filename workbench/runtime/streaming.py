"""An answer as it is written."""

from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from workbench.engine.batch import PendingRequest
from workbench.engine.request import Update
from workbench.errors import InputError
from workbench.runtime.run import Run


class Streamer(Iterator[str]):
    """Pieces that join to the whole answer. The request starts at once, and ends if this is dropped."""

    def __init__(self, run: Run) -> None:
        if run.params.n != 1:
            raise InputError(f"A stream has one answer, but n={run.params.n}: use chat() for several.")
        self._run = run
        self._updates: SimpleQueue[Update | None] = SimpleQueue()
        # The engine holds only the queue, so that an abandoned stream is collected.
        put = self._updates.put
        self._future = PendingRequest(run.requests(put)[0])
        self._future.add_done_callback(lambda _: put(None))
        with self._closing_on_interrupt():
            run.runtime.engine.submit([self._future])

    def __next__(self) -> str:
        with self._closing_on_interrupt():
            while (update := self._updates.get()) is not None:
                if update.text:
                    return update.text
        self._updates.put(None)
        self._future.result()
        raise StopIteration

    def close(self) -> None:
        """Stop after the current step, keeping what has been written. Any thread may call this."""
        if hasattr(self, "_future") and not self._future.done():
            self._run.runtime.engine.abort(self._future)

    __del__ = close

    def _finished(self) -> Run:
        with self._closing_on_interrupt():
            return self._run.answered([self._future.result()])

    @contextmanager
    def _closing_on_interrupt(self) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.close()
            raise
