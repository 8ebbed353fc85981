"""Run one scheduled step on the device."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.engine.encoder import Encoder
from workbench.engine.graphs import DecodeGraphs
from workbench.engine.in_flight import InFlight, read_summaries
from workbench.engine.inputs import InputTables, StepInputs, fill_unread_ids
from workbench.engine.job import Job
from workbench.engine.memory.kv_cache import KVCache
from workbench.engine.replay import DecodeReplay
from workbench.engine.request import Request, Scored
from workbench.engine.rounds import copies_nothing, upload_rounds
from workbench.engine.sampler import Sampler, summarise
from workbench.engine.scheduling.scheduler import Chunk
from workbench.layers.recurrent.recurrence import Round
from workbench.layers.step import Step, Tapped
from workbench.layers.transfer import upload
from workbench.models.protocol import EngineModel
from workbench_kernels import Ops, PagedBatch

# Logits for scores and captures are made this many rows at a time.
_LOGIT_ROWS = 128


class Runner:
    def __init__(
        self, model: EngineModel, ops: Ops, dtype: torch.dtype, device: torch.device, encoder_cache_bytes: int
    ) -> None:
        self.model = model
        self.ops = ops
        self.dtype = dtype
        self.device = device
        self.cache = KVCache(model.states, dtype, device)
        self.encoder = Encoder(model.visual, ops, dtype, device, encoder_cache_bytes)
        self.tables = InputTables()
        self.sampler = Sampler(ops, model.spec.vocab_size, device)
        self.graphs: DecodeGraphs | DecodeReplay | None = None  # on a card, and on a CPU
        # A step that is launched early may compute a token past a stop. On a CPU that would be time lost.
        self.overlaps = device.type == "cuda"
        self.device_seconds = 0.0  # spent waiting for a card, or on a CPU in the model and the sampler
        self._sampled: Tensor | None = None  # the ids that the last step chose

    def check(self) -> None:
        """Raises an EngineError if no step can ever run again."""

    def reserve(self, pages: int, state_rows: int = 0) -> None:
        if self.graphs is not None and not self.cache.holds(pages, state_rows):
            self.graphs.drop()
        self.cache.reserve(pages, state_rows)

    def clear_cache(self) -> None:
        if self.graphs is not None:
            self.graphs.drop()
        self.cache.clear()

    def execute(self, chunks: Sequence[Chunk[Job]]) -> InFlight:
        """Launch the chunks, and the sampling that follows. Only taps and scores wait for the device."""
        inputs = self.prepare(chunks)
        began = perf_counter()
        hidden = self.forward(chunks, inputs)
        jobs, rows, may_wait = [], [], self.overlaps
        for chunk, end in zip(chunks, inputs.query_starts[1:]):
            job, start, stop, _ = chunk
            if job.tapper is not None or job.request.score_from is not None:
                self._read_given_tokens(chunk, hidden, end - (stop - start))
                # A user's edit must not see a token that follows a stop.
                may_wait = may_wait and _is_plain_decode(chunk) and not job.is_tapped(stop)
            if job.wants_token(stop):
                jobs.append(job)
                rows.append(end - 1)
                may_wait = may_wait and not job.reads_each_token
        if len(rows) < hidden.shape[0]:
            hidden = hidden.index_select(0, upload(rows, np.int64, self.device))
        summaries = self.choose(hidden, jobs) if jobs else None
        if self.device.type == "cpu":
            self.device_seconds += perf_counter() - began
        for row, job in enumerate(jobs):
            job.expect(row)
        return InFlight(chunks, jobs, summaries, self.encoder.take_timings(), may_wait, self.device)

    def read(self, step: InFlight) -> dict[Job, Scored]:
        """Wait for a step, and return the next token of each job that wanted one."""
        began = perf_counter()
        step.wait()
        self.device_seconds += perf_counter() - began
        self.check()  # on a card, a collective that was aborted raises nothing and leaves wrong values
        return step.tokens()

    def prepare(self, chunks: Sequence[Chunk[Job]]) -> StepInputs:
        for job, _, _, admitted in chunks:
            if admitted:
                job.request = _with_logprob_counts(job.request, self.model.spec.vocab_size)
                self.sampler.admit(job.slot, job)
        return self.tables.lay_out(chunks)

    def forward(self, chunks: Sequence[Chunk[Job]], inputs: StepInputs) -> Tensor:
        """The normed last hidden states, [tokens, width]."""
        graphs = self.graphs if all(map(_is_plain_decode, chunks)) and copies_nothing(inputs.rounds) else None
        if graphs is not None and not graphs.serves(len(chunks)):
            graphs = None
        sampled = self._sampled if self.overlaps else None
        if isinstance(graphs, DecodeGraphs):
            return graphs.run(self._decode, inputs, sampled, self.cache.recurrent)
        tokens, batch = inputs.to(self.device)
        if sampled is not None:
            fill_unread_ids(tokens, sampled)
        embeddings, rounds = self._embed(tokens), upload_rounds(inputs.rounds, batch)
        if graphs is not None:
            return graphs.run(self.model.run_layers, embeddings, self._step(tokens, batch, rounds))
        deepstack = self._place_visuals(chunks, inputs.query_starts, embeddings)
        tapped = [
            Tapped(
                tapper, row, slice(*inputs.query_starts[row : row + 2]), np.arange(chunk.start, chunk.stop)
            )
            for row, chunk in enumerate(chunks)
            if (tapper := chunk.sequence.tapper) is not None
        ]
        step = self._step(tokens, batch, rounds, deepstack, tapped)
        if any(stretches := [chunk.sequence.request.prompt.stretches for chunk in chunks]):
            step = replace(step, stretches=stretches)
        return self._run_layers(embeddings, step, inputs)

    def choose(self, hidden: Tensor, jobs: Sequence[Job]) -> Tensor:
        """Sample from one row per job. The result, still on the device, is the step's only host read."""
        logits = self.model.logits(hidden, self.ops)
        for row, job in enumerate(jobs):
            if job.tapper is not None and "logits" in job.tapper.sites:
                own = slice(row, row + 1)
                logits[own] = job.tapper.apply("logits", 0, logits[own], np.array([len(job) - 1]))
        self._sampled = self.sampler.sample(logits, np.array([job.slot for job in jobs]))
        top = max([job.request.params.logprobs or 0 for job in jobs])
        return summarise(logits, self._sampled, top, self.ops)

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.model.embed(tokens[0]).to(self.dtype)

    def _step(
        self,
        tokens: Tensor,
        batch: PagedBatch,
        rounds: Sequence[Round],
        deepstack: Tensor | None = None,
        tapped: Sequence[Tapped] = (),
    ) -> Step:
        angles = self.model.angles(tokens[3:], tokens[2])
        return Step(self.ops, angles, tokens[1], batch, self.cache.layers, deepstack, tapped, rounds=rounds)

    def _run_layers(self, embeddings: Tensor, step: Step, inputs: StepInputs) -> Tensor:
        return self.model.run_layers(embeddings, step)

    def _decode(self, tokens: Tensor, batch: PagedBatch, state_rows: Tensor) -> Tensor:
        rounds = [Round(batch, state_rows)]
        return self.model.run_layers(self._embed(tokens), self._step(tokens, batch, rounds))

    def _place_visuals(
        self, chunks: Sequence[Chunk[Job]], query_starts: Sequence[int], embeddings: Tensor
    ) -> Tensor | None:
        """Write picture features over their placeholders' embeddings, and return the DeepStack levels."""
        spec, deepstack = self.model.spec, None
        places = [
            (chunk, first, media, span)
            for chunk, first in zip(chunks, query_starts)
            for media, span in enumerate(chunk.sequence.request.prompt.spans)
            if chunk.start < span.stop and span.start < chunk.stop
        ]
        self.encoder.provide([(chunk.sequence, media) for chunk, _, media, _ in places])
        for (job, start, stop, _), first, media, span in places:
            low, high = np.searchsorted(span.indices, [start, stop]).tolist()
            rows = upload(span.indices[low:high] + (first - start), np.int64, self.device)
            levels = job.features[media][low:high].unflatten(1, (-1, spec.width)).transpose(0, 1)
            embeddings.index_copy_(0, rows, levels[0])
            if spec.deepstack:
                if deepstack is None:
                    deepstack = embeddings.new_zeros(spec.deepstack, *embeddings.shape)
                deepstack.index_copy_(1, rows, levels[1:])
            if span.stop <= stop:
                del job.features[media]
        return deepstack

    def _read_given_tokens(self, chunk: Chunk[Job], hidden: Tensor, first: int) -> None:
        """Make the logits that scores and captures want. The row that is sampled from is `choose`'s."""
        job, request = chunk.sequence, chunk.sequence.request
        if request.score_from is None and (job.tapper is None or "logits" not in job.tapper.sites):
            return
        indices = np.arange(chunk.start, chunk.stop - job.wants_token(chunk.stop))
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
                scores = read_summaries(summarise(scored, given, top, self.ops).cpu(), [top] * len(following))
                job.scores.update(zip(following, scores))


def _with_logprob_counts(request: Request, vocabulary: int) -> Request:
    """With the size of the vocabulary in place of -1."""
    names = [name for name in ("logprobs", "prompt_logprobs") if getattr(request.params, name) == -1]
    counts: dict[str, Any] = dict.fromkeys(names, vocabulary)
    return replace(request, params=replace(request.params, **counts)) if counts else request


def _is_plain_decode(chunk: Chunk[Job]) -> bool:
    """One token, past the prompt and so past every picture, that no tap covers."""
    job, start, stop, _ = chunk
    if stop - start > 1 or start < job.prompt_length:
        return False
    return job.tapper is None or (start >= job.watched_until and not job.is_tapped(start))
