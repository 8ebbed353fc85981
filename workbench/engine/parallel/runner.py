"""The runners of rank 0 and of a worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from workbench.engine.in_flight import InFlight
from workbench.engine.inputs import StepInputs
from workbench.engine.job import Job
from workbench.engine.parallel.group import Group
from workbench.engine.parallel.step import RankStep, TapPlan
from workbench.engine.parallel.workers import Workers
from workbench.engine.rounds import upload_rounds
from workbench.engine.runner import Runner
from workbench.engine.scheduling.scheduler import Chunk
from workbench.layers.recurrent.delta_trace import DeltaTrace
from workbench.layers.step import Step
from workbench.models.model import Model
from workbench_kernels import Ops


@dataclass(frozen=True)
class WorkerStep:
    """What a worker is told of a step. The embeddings follow by broadcast."""

    inputs: StepInputs
    pages: int  # of the KV cache
    has_deepstack: bool
    taps: TapPlan
    state_rows: int = 0  # of the recurrent layers


class LeadRunner(Runner):
    """Does all that a lone runner does, but shares the decoder's layers with the workers."""

    model: Model

    def __init__(
        self,
        model: Model,
        ops: Ops,
        dtype: torch.dtype,
        device: torch.device,
        encoder_cache_bytes: int,
        workers: Workers,
    ) -> None:
        super().__init__(model, ops, dtype, device, encoder_cache_bytes)
        self._workers = workers
        self.overlaps = False  # no collective is begun before the last step's are known to have ended

    def check(self) -> None:
        self._workers.check()

    def execute(self, chunks: Sequence[Chunk[Job]]) -> InFlight:
        self.check()
        return super().execute(chunks)

    def _run_layers(self, embeddings: Tensor, step: Step, inputs: StepInputs) -> Tensor:
        plan = TapPlan.of(step.tapped, self.model.spec.layers)
        with self._workers.following(
            WorkerStep(inputs, self.cache.pages, step.deepstack is not None, plan, self.cache.rows)
        ) as group:
            return _run_shard(self.model, embeddings, step, group, plan)


class WorkerRunner(Runner):
    model: Model

    @cached_property
    def _traces(self) -> dict[int, dict[int, DeltaTrace]]:
        """What `Tapper.traces` holds on rank 0, by state row, since tappers come anew with each step."""
        return {}

    def follow(self, sent: WorkerStep, group: Group) -> Tensor:
        if sent.pages < self.cache.pages:
            self.clear_cache()  # as rank 0 has done, after a step that failed outside the layers
        self.reserve(sent.pages, sent.state_rows)
        spec, (tokens, batch) = self.model.spec, sent.inputs.to(self.device)
        embeddings = torch.empty(tokens.shape[1], spec.width, dtype=self.dtype, device=self.device)
        deepstack = embeddings.new_empty(spec.deepstack, *embeddings.shape) if sent.has_deepstack else None
        if sent.inputs.rounds:
            self._attach_traces(sent)
        step = self._step(tokens, batch, upload_rounds(sent.inputs.rounds, batch), deepstack)
        return _run_shard(self.model, embeddings, step, group, sent.taps)

    def _attach_traces(self, sent: WorkerStep) -> None:
        row_at = {
            tokens.start: row for plan in sent.inputs.rounds for tokens, row in zip(plan.tokens, plan.rows)
        }
        earlier = {row: self._traces.pop(row, {}) for row in set(row_at.values())}
        for entry in sent.taps.patterns:
            row = row_at[entry.rows.start]
            entry.tapper.traces = self._traces[row] = earlier[row]


def _run_shard(model: Model, embeddings: Tensor, step: Step, group: Group, plan: TapPlan) -> Tensor:
    group.broadcast(embeddings)
    if step.deepstack is not None:
        group.broadcast(step.deepstack)
    return model.run_layers(embeddings, RankStep.of(step, group, model, plan))
