"""One request's sequences in the engine, as the event loop sees them."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import NamedTuple

from workbench.engine.request import Update
from workbench.runtime.run import Run


class Progress(NamedTuple):
    choice: int
    update: Update
    finished: Run | None  # with a choice's last update: its run, answered by that sample alone


class Generation:
    """Starts at once. Whoever makes one must await `stop`."""

    def __init__(self, runs: Sequence[Run], stream: bool) -> None:
        self._runs = runs
        self._samples = runs[0].params.n
        self._engine = runs[0].runtime.engine
        self._loop = asyncio.get_running_loop()
        # A choice's updates, and then None once its future is done.
        self._events: asyncio.Queue[tuple[int, Update | None]] = asyncio.Queue()
        self._futures = self._engine.submit(
            request
            for number, run in enumerate(runs)
            for request in run.requests(partial(self._on_update, number) if stream else None)
        )
        for choice, future in enumerate(self._futures):
            future.add_done_callback(partial(self._on_done, choice))

    async def progress(self) -> AsyncIterator[list[Progress]]:
        """Whatever has happened since the last batch, until all choices have ended or one has failed.

        Without `stream`, the batches are empty.
        """
        running = len(self._futures)
        last: dict[int, Update] = {}  # held until the completion is there, for its boxes
        while running:
            events = [await self._events.get()]
            events += [self._events.get_nowait() for _ in range(self._events.qsize())]
            batch = []
            for choice, update in events:
                if update is None:
                    running -= 1
                    finished = self._runs[choice // self._samples].answered([self._futures[choice].result()])
                    if choice in last:
                        batch.append(Progress(choice, last.pop(choice), finished))
                elif update.finish_reason is None:
                    batch.append(Progress(choice, update, None))
                else:
                    last[choice] = update
            yield batch

    async def stop(self) -> list[Run]:
        """Abort what still runs, and wait until its pages are free. No runs come back if any failed."""
        for future in self._futures:
            if not future.done():
                self._engine.abort(future)
        while not all(future.done() for future in self._futures):
            await self._events.get()
        if any(future.exception() for future in self._futures):
            return []
        completions = (future.result() for future in self._futures)
        return [run.answered([next(completions) for _ in range(self._samples)]) for run in self._runs]

    # These run on the engine's thread.

    def _on_update(self, number: int, update: Update) -> None:
        self._post(number * self._samples + update.sample, update)

    def _on_done(self, choice: int, _: object) -> None:
        self._post(choice, None)

    def _post(self, choice: int, update: Update | None) -> None:
        with contextlib.suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._events.put_nowait, (choice, update))
