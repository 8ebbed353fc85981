"""One request's sequences in the engine, as the event loop sees them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from workbench.engine.batch import PendingRequest
from workbench.engine.request import Update
from workbench.runtime.run import Run

# A choice and its update. The last update comes with the choice's run, answered by that sample alone.
Progress = tuple[int, Update, Run | None]


class Generation:
    """Starts at once. Whoever makes one must await `stop`."""

    def __init__(self, runs: Sequence[Run], stream: bool) -> None:
        self._runs = runs
        self._engine = runs[0].runtime.engine
        self._loop = asyncio.get_running_loop()
        # A choice's updates, and then its future once that is done.
        self._events: asyncio.Queue[tuple[int, Any]] = asyncio.Queue()
        self._futures: list[PendingRequest] = []
        for run in runs:
            for request in run.requests():
                post = partial(self._post, len(self._futures))
                future = PendingRequest(replace(request, on_update=post if stream else None), run)
                future.add_done_callback(post)
                self._futures.append(future)
        self._engine.submit(self._futures)

    async def progress(self) -> AsyncIterator[list[Progress]]:
        """Whatever has happened since the last batch, until all choices have ended or one has failed.

        Without `stream`, the batches are empty.
        """
        running = len(self._futures)
        last: dict[int, Update] = {}  # held until the completion is there, for its boxes
        while running:
            events = [await self._events.get()]
            events += [self._events.get_nowait() for _ in range(self._events.qsize())]
            batch: list[Progress] = []
            for choice, event in events:
                if isinstance(event, PendingRequest):
                    running -= 1
                    finished = event.owner.answered([event.result()])
                    if choice in last:
                        batch.append((choice, last.pop(choice), finished))
                elif event.finish_reason is None:
                    batch.append((choice, event, None))
                else:
                    last[choice] = event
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
        return [run.answered([next(completions) for _ in range(run.params.n)]) for run in self._runs]

    def _post(self, choice: int, event: object) -> None:
        """Runs on the engine's thread."""
        with contextlib.suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._events.put_nowait, (choice, event))
