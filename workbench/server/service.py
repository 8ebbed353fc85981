"""What all of a server's requests share."""

import asyncio
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from workbench.cautions import collecting
from workbench.errors import EngineError
from workbench.runtime.core import Runtime
from workbench.runtime.query import Query
from workbench.runtime.run import Run
from workbench.server.metrics import Metrics
from workbench.server.recent import RecentResults
from workbench.server.refusals import Refusal
from workbench.server.settings import Settings

T = TypeVar("T")


class Service:
    def __init__(self, runtime: Runtime, settings: Settings) -> None:
        self.runtime = runtime
        self.settings = settings
        self.names = list(settings.served_model_name) or [runtime.family.checkpoint.name]
        self.checkpoint_params = runtime.default_params()
        self.stated_sampling = runtime.stated_sampling()
        self.metrics = Metrics(runtime.engine)
        self.recent = RecentResults(settings.keep_results, settings.keep_result_bytes)
        self._in_flight = 0
        # Any request can have a thread, so a slow download delays no other. Decoding takes memory and
        # cores, so it has a few threads of its own, and text never waits for those.
        self._workers = ThreadPoolExecutor(settings.max_concurrent_requests, "workbench-request")
        self._decoders = ThreadPoolExecutor(min(max(os.cpu_count() or 1, 4), 8), "workbench-media")

    def check_open(self) -> None:
        try:
            self.runtime.engine.check_open()
            if self.runtime.workers is not None:
                self.runtime.workers.check()
        except EngineError as error:
            raise Refusal(503, str(error)) from None

    def model_name(self, asked: str | None) -> str:
        if asked is not None and asked not in self.names:
            message = f"The model {asked!r} is not served here: use {self.names[0]!r}."
            raise Refusal(404, message, "model", "model_not_found")
        return asked or self.names[0]

    @contextmanager
    def request_slot(self) -> Iterator[None]:
        """One place in the queue. For the event loop's thread only."""
        self.check_open()
        if self._in_flight >= (limit := self.settings.max_concurrent_requests):
            message = f"The server is full at --max-concurrent-requests={limit}: try again shortly."
            raise Refusal(429, message, code="rate_limit_exceeded")
        self._in_flight += 1
        try:
            with self.metrics.in_flight.track_inprogress():
                yield
        finally:
            self._in_flight -= 1

    async def on_worker(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._workers.submit(work))

    async def prepare(self, query: Query, request_id: str, cautions: list[str]) -> Run:
        """Warnings about the media and the prompt are added to `cautions`."""

        def prepare() -> Run:
            with collecting(cautions):
                return replace(Run.prepare(self.runtime, query), id=request_id)

        pool = self._decoders if query.media else self._workers
        return await asyncio.wrap_future(pool.submit(prepare))

    def close(self) -> None:
        for pool in self._workers, self._decoders:
            pool.shutdown(wait=False, cancel_futures=True)
