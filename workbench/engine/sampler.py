"""Choose the next tokens on the device, with vLLM's order of operations."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.engine.constraint import ConstraintState
from workbench.engine.job import Job
from workbench.engine.request import Scored
from workbench.layers.transfer import upload
from workbench_kernels import Draws, Ops

# Below this, dividing by the temperature overflows, and the draw is the argmax anyway.
_GREEDY_BELOW = 1e-5

_SLOT = np.dtype(
    [
        ("settings", np.float32, 4),  # as in `Draws`
        ("penalties", np.float32, 3),  # repetition, frequency and presence
        ("penalised", bool),
        ("history_row", np.int64),
        ("name", object),  # the text of the tuple (seed, sample, position), up to the position
        ("key", np.int64),  # the name's hash
        ("drawn", np.int64),  # tokens sampled before the present batch
        ("min_tokens", np.float64),  # which has no upper limit
    ],
    align=True,
)


class Sampler:
    """Samples for the running jobs, each known by its slot. It reads nothing back from the device.

    After `admit` it follows a job by its own choices, so a step can be launched before the last one is read.
    Only a job with a constraint, or a bad word of several tokens, must have each token read before the next.
    """

    def __init__(self, ops: Ops, vocabulary: int, device: torch.device) -> None:
        self._ops, self._vocabulary, self._device = ops, vocabulary, device
        self._slots = np.zeros(0, _SLOT)
        self._biases: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # ids and amounts, by slot
        self._stops: dict[int, np.ndarray] = {}  # the ids that `min_tokens` holds back, by slot
        self._long_words: dict[int, _LongWords] = {}  # by slot
        self._constraints: dict[int, ConstraintState] = {}  # by slot
        # As `penalise` reads it. Only a slot that has had a penalty has a row.
        self._history = torch.zeros(0, vocabulary, dtype=torch.int32, device=device)
        self._history_rows: dict[int, int] = {}
        self._batch: _Batch | None = None

    def admit(self, slot: int, job: Job) -> None:
        """Give `slot` to a job, which may have sampled before."""
        self._end_batch()
        if slot >= len(self._slots):
            self._slots = np.concatenate([self._slots, np.zeros(slot + 1, _SLOT)])
        request, params, vocabulary = job.request, job.request.params, self._vocabulary
        if params.temperature < _GREEDY_BELOW or params.top_k == 1 or params.top_p == 0:
            settings = (0.0, 0.0, vocabulary, 1.0)
        else:
            top_k = min(params.top_k, vocabulary) if params.top_k > 0 else vocabulary
            settings = (params.temperature, params.min_p, top_k, params.top_p)
        penalties = (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
        penalised = penalties != (1, 0, 0)
        row = self._write_history(slot, job) if penalised else 0
        name = f"({request.seed!r}, {request.sample!r}, ".encode()
        drawn = len(job.sampled)
        self._slots[slot] = settings, penalties, penalised, row, name, _hash(name), drawn, params.min_tokens

        self._biases.pop(slot, None)
        banned = {word[0]: -math.inf for word in job.bad_words if len(word) == 1}
        if bias := {**(params.logit_bias or {}), **banned}:
            self._biases[slot] = np.array(list(bias)), np.array(list(bias.values()))
        self._stops[slot] = np.fromiter(request.stop_token_ids, np.int64)
        self._long_words.pop(slot, None)
        if words := [word for word in job.bad_words if len(word) > 1]:
            self._long_words[slot] = _LongWords(words, job.sampled)
        self._constraints.pop(slot, None)
        if job.constraint is not None:
            self._constraints[slot] = job.constraint

    def sample(self, logits: Tensor, slots: np.ndarray) -> Tensor:
        """float32 [rows, vocabulary] to int64 [rows]. The logits are left as they are."""
        batch = self._batch
        if batch is None or batch.steps == batch.lasts or batch.slots != slots.tolist():
            self._end_batch()
            batch = self._batch = self._begin_batch(slots.tolist())
        if batch.bias is not None:
            logits = logits.flatten().index_add(0, *batch.bias).view(logits.shape)
        if banned := [row * self._vocabulary + i for row, words in batch.long_words for i in words.endings()]:
            indices = upload(banned, np.int64, self._device)
            logits = logits.flatten().index_fill(0, indices, -math.inf).view(logits.shape)
        if batch.constrained:
            forbidden = np.zeros(logits.shape, bool)
            for row, state in batch.constrained.items():
                forbidden[row] = state.forbidden()
            logits = torch.where(upload(forbidden, bool, self._device), -math.inf, logits)
        if (penalties := batch.penalties) is not None:
            logits = self._ops.penalise(logits, self._history, penalties.rows, penalties.amounts)
        chosen = self._ops.draw(logits, batch.draws, batch.next_seeds())
        if penalties is not None:
            self._history.view(-1).index_add_(0, penalties.offsets + chosen, penalties.increments)
        return chosen

    def _write_history(self, slot: int, job: Job) -> int:
        row = self._history_rows.setdefault(slot, len(self._history_rows))
        if row >= len(self._history):
            self._history = torch.nn.functional.pad(self._history, (0, 0, 0, max(row, 1)))
        given, sampled = np.unique(job.token_ids[: job.num_given]), [token.token_id for token in job.sampled]
        ids = upload(np.concatenate([given, sampled]), np.int64, self._device)
        amounts = upload(np.repeat([1, 2], [len(given), len(sampled)]), np.int32, self._device)
        self._history.select(0, row).zero_().index_add_(0, ids, amounts)
        return row

    def _begin_batch(self, slots: list[int]) -> _Batch:
        table, device = self._slots[slots], self._device
        settings = np.ascontiguousarray(table["settings"])
        batch = _Batch(
            slots,
            Draws(upload(settings, np.float32, device), settings),
            upload(table["key"] + table["drawn"], np.int64, device),
            list(zip(table["name"].tolist(), table["drawn"].tolist())) if device.type == "cpu" else None,
            [(row, self._long_words[slot]) for row, slot in enumerate(slots) if slot in self._long_words],
        )
        batch.constrained = {
            row: self._constraints[s] for row, s in enumerate(slots) if s in self._constraints
        }
        if table["penalised"].any():
            batch.penalties = _Penalties(
                upload(table["history_row"], np.int64, device),
                upload(table["penalties"], np.float32, device),
                upload(table["history_row"] * self._vocabulary, np.int64, device),
                upload(2 * table["penalised"], np.int32, device),
            )
        entries = [(row, *self._biases[slot]) for row, slot in enumerate(slots) if slot in self._biases]
        short = table["min_tokens"] - table["drawn"]
        for row in np.flatnonzero(short > 0).tolist():
            stops = self._stops[slots[row]]
            entries.append((row, stops, np.full(len(stops), -np.inf)))
            batch.lasts = min(batch.lasts, int(short[row]))
        if entries:
            indices = np.concatenate([ids + row * self._vocabulary for row, ids, _ in entries])
            amounts = np.concatenate([amounts for _, _, amounts in entries])
            batch.bias = upload(indices, np.int64, device), upload(amounts, np.float32, device)
        return batch

    def _end_batch(self) -> None:
        if self._batch is not None:
            self._slots["drawn"][self._batch.slots] += self._batch.steps
            self._batch = None


class _LongWords(NamedTuple):
    """A job's bad words of several tokens."""

    words: list[tuple[int, ...]]
    answer: list[Scored]  # the job's own list, which grows

    def endings(self) -> list[int]:
        """The tokens that would complete one of the words."""
        recent = tuple(token.token_id for token in self.answer[-max(map(len, self.words)) :])
        return [word[-1] for word in self.words if recent[1 - len(word) :] == word[:-1]]


class _Penalties(NamedTuple):
    """A row with no penalty reads the history's first row, to no effect, and adds zero to it."""

    rows: Tensor  # int64 [rows], into the history
    amounts: Tensor  # float32 [rows, 3]
    offsets: Tensor  # int64 [rows], of those rows in the flat history
    increments: Tensor  # int32 [rows]


@dataclass
class _Batch:
    """What stays on the device for as long as the same slots are sampled."""

    slots: list[int]
    draws: Draws
    seeds: Tensor  # int64 [rows]: each job's key, plus its draws before this batch
    names: list[tuple[bytes, int]] | None  # on a CPU: each job's name, and its draws before this batch
    long_words: list[tuple[int, _LongWords]]  # each with its row
    constrained: dict[int, ConstraintState] | None = None  # by row
    penalties: _Penalties | None = None
    bias: tuple[Tensor, Tensor] | None = None  # indices into the flat logits, and what is added there
    steps: int = 0
    lasts: float = math.inf  # steps until a job reaches its `min_tokens`, which changes `bias`

    def next_seeds(self) -> Tensor:
        step, self.steps = self.steps, self.steps + 1
        if self.draws.greedy:
            return self.seeds
        if self.names is None:
            return self.seeds + step
        # A CPU's generator keeps 32 bits of a seed, so runs of consecutive seeds would overlap between jobs.
        hashes = [_hash(b"%b%d)" % (name, drawn + step)) for name, drawn in self.names]
        return torch.from_numpy(np.array(hashes, np.int64))


def _hash(text: bytes) -> int:
    return int.from_bytes(hashlib.sha256(text).digest()[:7])


def summarise(logits: Tensor, chosen: Tensor, top: int, ops: Ops) -> Tensor:
    """All that the host needs, in one float32 [rows, 3 + 2 * top] tensor. Ids below 2**24 are exact in it."""
    logprobs, ids = ops.log_softmax(logits), chosen.unsqueeze(1)
    own = logprobs.gather(1, ids)
    likeliest = _likeliest(logprobs, top, ops) if top else ()
    rank = logprobs.gt_(own).sum(-1, keepdim=True).add_(1.0)
    return torch.cat([ids, own, rank, *likeliest], dim=1)


def _likeliest(logprobs: Tensor, top: int, ops: Ops) -> tuple[Tensor, Tensor]:
    """Values and ids. How `topk` orders ties changes with `top`, which a neighbour may raise."""
    if not ops.batch_invariant:
        return logprobs.topk(top)
    # A magnitude's bits have its order. With the id below them, no two keys tie.
    keys = logprobs.abs().view(torch.int32).long().bitwise_left_shift_(24)
    keys += torch.arange(logprobs.shape[1], device=logprobs.device)
    ids = keys.topk(top, largest=False).indices
    return logprobs.gather(1, ids), ids
