"""Give a step's jobs the features of their pictures."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.engine.in_flight import DeviceTime, EncodeTiming
from workbench.engine.job import Job
from workbench.models.tower import VisionTower
from workbench_kernels import Ops


class EncoderCache:
    """Picture features by content, bounded in bytes. The least recently used go first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.nbytes = 0
        self._features: OrderedDict[bytes, Tensor] = OrderedDict()

    def get(self, digest: bytes) -> Tensor | None:
        if digest in self._features:
            self._features.move_to_end(digest)
        return self._features.get(digest)

    def put(self, digest: bytes, features: Tensor) -> None:
        if features.nbytes > self.limit:
            return
        self._features[digest] = features
        self.nbytes += features.nbytes
        while self.nbytes > self.limit:
            self.nbytes -= self._features.popitem(last=False)[1].nbytes

    def clear(self) -> None:
        self._features.clear()
        self.nbytes = 0


class Encoder:
    def __init__(
        self, tower: VisionTower, ops: Ops, dtype: torch.dtype, device: torch.device, cache_bytes: int
    ) -> None:
        self.cache = EncoderCache(cache_bytes)
        self.visuals_encoded = 0
        self._tower = tower
        self._ops = ops
        self._dtype = dtype
        self._device = device
        self._timings: list[EncodeTiming] = []

    def provide(self, wanted: Sequence[tuple[Job, int]]) -> None:
        """Set `job.features[media]` for each pair. The pictures that are not cached are encoded together."""
        missing: dict[bytes, list[tuple[Job, int]]] = defaultdict(list)
        for job, media in wanted:
            digest = job.request.prompt.spans[media].visual.digest
            if media in job.features:
                continue
            if any(tap.in_vision and tap.media == media for tap in job.request.taps):
                self._encode_tapped(job, media)
            elif (features := self.cache.get(digest)) is not None:
                job.features[media] = features
            else:
                missing[digest].append((job, media))
        if missing:
            self._encode_together(list(missing.values()))

    def take_timings(self) -> list[EncodeTiming]:
        timings, self._timings = self._timings, []
        return timings

    def _encode_tapped(self, job: Job, media: int) -> None:
        """A tapped tower has to run, and what it makes may be edited, so it bypasses the cache both ways."""
        visual, began = job.request.prompt.spans[media].visual, DeviceTime(self._device)
        job.features[media] = self._tower.encode(visual, self._ops, self._dtype, job.tapper, media)
        self._timings.append(EncodeTiming(began, DeviceTime(self._device), {job: 1.0}))
        self.visuals_encoded += 1

    def _encode_together(self, pictures: Sequence[Sequence[tuple[Job, int]]]) -> None:
        """Each picture is given by the jobs that want it. The first of them is booked its time."""
        visuals = [job.request.prompt.spans[media].visual for (job, media), *_ in pictures]
        began, tokens = DeviceTime(self._device), sum(visual.num_tokens for visual in visuals)
        encoded = self._tower.encode_many(visuals, self._ops, self._dtype)
        shares: dict[Job, float] = defaultdict(float)
        for users, visual, features in zip(pictures, visuals, encoded):
            self.cache.put(visual.digest, features)
            shares[users[0][0]] += visual.num_tokens / tokens
            for job, media in users:
                job.features[media] = features
        self._timings.append(EncodeTiming(began, DeviceTime(self._device), shares))
        self.visuals_encoded += len(visuals)
