"""A step that has been launched, and whose results are on their way to the host."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

import torch
from torch import Tensor

from workbench.engine.job import Job
from workbench.engine.request import Scored
from workbench.engine.scheduling.scheduler import Chunk


class DeviceTime:
    """The moment at which the device gets through all the work that it has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = None
        if device.type == "cuda" and torch.cuda.is_initialized():
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record()
        elif device.type == "mps":
            torch.mps.synchronize()
        self._time = perf_counter()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: DeviceTime) -> float:
        """Both must have been reached."""
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        return earlier._event.elapsed_time(self._event) / 1000


@dataclass(frozen=True)
class EncodeTiming:
    began: DeviceTime
    ended: DeviceTime
    shares: Mapping[Job, float]  # of that time


class InFlight:
    def __init__(
        self,
        chunks: Sequence[Chunk[Job]],
        jobs: Sequence[Job],
        summaries: Tensor | None,
        timings: Sequence[EncodeTiming],
        may_wait: bool,
        device: torch.device,
    ) -> None:
        """`summaries` has a row for each of `jobs`, which are those that sampled a token."""
        self.chunks = chunks
        self.may_wait = may_wait  # whether the next step may be launched before this one is read
        self._jobs = jobs
        self._timings = timings
        # The copy is queued now, ahead of the next step's work. From a card it goes to pinned memory.
        self._summaries = None if summaries is None else summaries.to("cpu", non_blocking=summaries.is_cuda)
        self._copied = DeviceTime(device)

    def wait(self) -> None:
        self._copied.wait()
        for timing in self._timings:
            seconds = timing.ended.seconds_since(timing.began)
            for job, share in timing.shares.items():
                job.encode_seconds += seconds * share

    def tokens(self) -> dict[Job, Scored]:
        if self._summaries is None:
            return {}
        wanted = (job.request.params.logprobs or 0 for job in self._jobs)
        return dict(zip(self._jobs, read_summaries(self._summaries, wanted)))


def read_summaries(summaries: Tensor, wanted: Iterable[int]) -> list[Scored]:
    """The rows of `summarise`, on the host, each with its `wanted` likeliest tokens."""
    table = summaries.numpy()
    columns = table[:, 0].astype(int).tolist(), table[:, 1].tolist(), table[:, 2].astype(int).tolist()
    top = (table.shape[1] - 3) // 2
    if not top:
        return list(map(Scored, *columns))
    logprobs, ids = table[:, 3 : 3 + top], table[:, 3 + top :].astype(int)
    likeliest = [
        tuple(zip(ids[row, :count].tolist(), logprobs[row, :count].tolist()))
        for row, count in enumerate(wanted)
    ]
    return list(map(Scored, *columns, likeliest))
