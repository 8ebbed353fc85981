"""Run one scheduled step on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter

import numpy as np
import torch
from torch import Tensor

from workbench.engine.encoder_cache import EncoderCache
from workbench.engine.graphs import DecodeGraphs
from workbench.engine.inputs import StepInputs
from workbench.engine.job import Job
from workbench.engine.kv_cache import KVCache
from workbench.engine.replay import DecodeReplay
from workbench.engine.request import Scored
from workbench.engine.sampler import read_summary, sample, summarise
from workbench.engine.scheduler import Chunk
from workbench.engine.transfer import upload
from workbench.layers.rotary import Rotary
from workbench.layers.step import Step, Tapped
from workbench.models.model import Model
from workbench_kernels import Ops, PagedBatch

# Logits for scores and captures are made this many rows at a time.
_LOGIT_ROWS = 128


class Runner:
    def __init__(
        self, model: Model, ops: Ops, dtype: torch.dtype, device: torch.device, encoder_cache_bytes: int
    ) -> None:
        self.model = model
        self.ops = ops
        self.dtype = dtype
        self.device = device
        self.cache = KVCache(replace(model.spec, kv_heads=model.shard.kv_heads.size), dtype, device)
        self.encoder_cache = EncoderCache(encoder_cache_bytes)
        self.rotary = Rotary(model.spec.rope, model.spec.head_dim, model.spec.context, device)
        self.graphs: DecodeGraphs | DecodeReplay | None = None  # on a card, and on a CPU
        self.visuals_encoded = 0

    def check(self) -> None:
        """Raises an EngineError if no step can ever run again."""

    def reserve(self, pages: int) -> None:
        if self.graphs is not None and pages > self.cache.pages:
            self.graphs.drop()
        self.cache.reserve(pages)

    def clear_cache(self) -> None:
        if self.graphs is not None:
            self.graphs.drop()
        self.cache.clear()

    def execute(self, chunks: Sequence[Chunk[Job]]) -> dict[Job, Scored]:
        """Compute the chunks, and return the next token of each job that wants one."""
        inputs = StepInputs.of(chunks)
        hidden = self.forward(chunks, inputs)
        for chunk, first in zip(chunks, inputs.query_starts):
            self._read_given_tokens(chunk, hidden, first)
        rows = {
            c.sequence: end - 1 for c, end in zip(chunks, inputs.query_starts[1:]) if c.sequence.wants_token
        }
        if not rows:
            return {}
        if len(rows) < len(hidden):
            hidden = hidden.index_select(0, upload(list(rows.values()), np.int64, self.device))
        summaries = self.choose(hidden, list(rows)).tolist()
        return {job: read_summary(row, job.request.params.logprobs or 0) for job, row in zip(rows, summaries)}

    def forward(self, chunks: Sequence[Chunk[Job]], inputs: StepInputs) -> Tensor:
        """The normed last hidden states, [tokens, width]."""
        serves = self.graphs is not None and self.graphs.serves(len(chunks))
        graphs = self.graphs if serves and all(map(_is_plain_decode, chunks)) else None
        if isinstance(graphs, DecodeGraphs):
            return graphs.run(self._decode, inputs)
        tokens, batch = inputs.to(self.device)
        embeddings = self._embed(tokens)
        if graphs is not None:
            return graphs.run(self.model.model, embeddings, self._step(tokens, batch))
        deepstack = self._place_visuals(chunks, inputs.query_starts, embeddings)
        tapped = [
            Tapped(
                tapper, row, slice(*inputs.query_starts[row : row + 2]), np.arange(chunk.start, chunk.stop)
            )
            for row, chunk in enumerate(chunks)
            if (tapper := chunk.sequence.tapper) is not None
        ]
        return self._run_layers(embeddings, self._step(tokens, batch, deepstack, tapped), inputs)

    def choose(self, hidden: Tensor, jobs: Sequence[Job]) -> Tensor:
        """Sample from one row per job. The result, still on the device, is the step's only host read."""
        logits = self.model.logits(hidden, self.ops)
        for row, job in enumerate(jobs):
            if job.tapper is not None and "logits" in job.tapper.sites:
                own = slice(row, row + 1)
                logits[own] = job.tapper.apply("logits", 0, logits[own], np.array([len(job) - 1]))
        top = max(job.request.params.logprobs or 0 for job in jobs)
        return summarise(logits, sample(logits, jobs), top)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.model.model.embed_tokens(tokens[0]).to(self.dtype)

    def _step(
        self,
        tokens: Tensor,
        batch: PagedBatch,
        deepstack: Tensor | None = None,
        tapped: Sequence[Tapped] = (),
    ) -> Step:
        cos, sin = self.rotary(tokens[3:], tokens[2])
        scale = self.rotary.query_scale(tokens[3:])
        return Step(self.ops, cos, sin, tokens[1], batch, self.cache.layers, deepstack, tapped, scale)

    def _run_layers(self, embeddings: Tensor, step: Step, inputs: StepInputs) -> Tensor:
        return self.model.model(embeddings, step)

    def _decode(self, tokens: Tensor, batch: PagedBatch) -> Tensor:
        return self.model.model(self._embed(tokens), self._step(tokens, batch))

    def _place_visuals(
        self, chunks: Sequence[Chunk[Job]], query_starts: Sequence[int], embeddings: Tensor
    ) -> Tensor | None:
        """Write picture features over their placeholders' embeddings, and return the DeepStack levels."""
        spec, deepstack = self.model.spec, None
        for chunk, first in zip(chunks, query_starts):
            job = chunk.sequence
            for media, span in enumerate(job.request.prompt.spans):
                if span.stop <= chunk.start or chunk.stop <= span.start:
                    continue
                low, high = np.searchsorted(span.indices, [chunk.start, chunk.stop]).tolist()
                rows = upload(span.indices[low:high] + (first - chunk.start), np.int64, self.device)
                levels = self._features(job, media)[low:high].unflatten(1, (-1, spec.width)).transpose(0, 1)
                embeddings.index_copy_(0, rows, levels[0])
                if spec.deepstack:
                    if deepstack is None:
                        deepstack = embeddings.new_zeros(spec.deepstack, *embeddings.shape)
                    deepstack.index_copy_(1, rows, levels[1:])
                if span.stop <= chunk.stop:
                    del job.features[media]
        return deepstack

    def _features(self, job: Job, media: int) -> Tensor:
        if media in job.features:
            return job.features[media]
        visual = job.request.prompt.spans[media].visual
        # A tapped tower has to run, and what it makes may be edited, so it bypasses the cache both ways.
        tapped = any(tap.in_vision and tap.media == media for tap in job.request.taps)
        features = None if tapped else self.encoder_cache.get(visual.digest)
        if features is None:
            began = perf_counter()
            features = self.model.visual.encode(
                visual, self.ops, self.dtype, job.tapper if tapped else None, media
            )
            if self.device.type == "cuda" and torch.cuda.is_initialized():
                torch.cuda.current_stream().synchronize()  # or the time would be booked as prefill
            job.encode_seconds += perf_counter() - began
            self.visuals_encoded += 1
            if not tapped:
                self.encoder_cache.put(visual.digest, features)
        job.features[media] = features
        return features

    def _read_given_tokens(self, chunk: Chunk[Job], hidden: Tensor, first: int) -> None:
        """Make the logits that scores and captures want. The row that is sampled from is `choose`'s."""
        job, request = chunk.sequence, chunk.sequence.request
        if request.score_from is None and (job.tapper is None or "logits" not in job.tapper.sites):
            return
        indices = np.arange(chunk.start, chunk.stop - job.wants_token)
        predicts = (indices + 1 >= (request.score_from or job.num_given)) & (indices + 1 < job.num_given)
        wanted = predicts.copy()
        if job.tapper is not None:
            for _, rows in job.tapper.wanted_rows("logits", 0, indices, _LOGIT_ROWS):
                wanted[rows] = True
        top, every_row = request.params.prompt_logprobs or 0, np.flatnonzero(wanted)
        for start in range(0, len(every_row), _LOGIT_ROWS):
            rows = every_row[start : start + _LOGIT_ROWS]
            logits = self.model.logits(hidden[upload(rows + first, np.int64, self.device)], self.ops)
            if job.tapper is not None:
                logits = job.tapper.apply("logits", 0, logits, indices[rows])
            if following := (indices[rows][predicts[rows]] + 1).tolist():
                given = upload([job.token_ids[index] for index in following], np.int64, self.device)
                scored = logits[upload(np.flatnonzero(predicts[rows]), np.int64, self.device)]
                for index, row in zip(following, summarise(scored, given, top).tolist()):
                    job.scores[index] = read_summary(row, top)


def _is_plain_decode(chunk: Chunk[Job]) -> bool:
    """One token, past the prompt and so past every picture, with no taps."""
    job = chunk.sequence
    return chunk.stop - chunk.start == 1 and chunk.start >= len(job.request.prompt) and job.tapper is None
