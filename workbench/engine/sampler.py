"""Choose the next tokens on the device, with vLLM's order of operations."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.engine.job import Job
from workbench.engine.request import Scored
from workbench.engine.transfer import upload

# Below this, dividing by the temperature overflows, and the draw is the argmax anyway.
_GREEDY_BELOW = 1e-5


def sample(logits: Tensor, jobs: Sequence[Job]) -> Tensor:
    """float32 [rows, vocabulary] to int64 [rows]. The logits are left as they are."""
    logits = _penalise(logits, jobs)
    rows = [row for row, job in enumerate(jobs) if not _is_greedy(job)]
    if len(rows) == len(jobs):
        return _draw(logits, jobs)
    chosen = logits.argmax(-1)
    if rows:
        index = upload(rows, np.int64, logits.device)
        chosen.index_copy_(0, index, _draw(logits.index_select(0, index), [jobs[row] for row in rows]))
    return chosen


def summarise(logits: Tensor, chosen: Tensor, top: int) -> Tensor:
    """All that the host needs, in one float32 [rows, 3 + 2 * top] tensor. Ids below 2**24 are exact in it."""
    logprobs = logits.log_softmax(-1)
    own = logprobs.gather(1, chosen[:, None])
    rank = (logprobs > own).sum(-1, keepdim=True, dtype=torch.int32) + 1
    columns = [chosen[:, None], own, rank, *(logprobs.topk(top) if top else ())]
    return torch.cat([column.float() for column in columns], dim=1)


def read_summary(row: list[float], wanted: int) -> Scored:
    """One row of `summarise`, with the `wanted` likeliest tokens."""
    top = (len(row) - 3) // 2
    likeliest = zip(map(int, row[3 + top : 3 + top + wanted]), row[3 : 3 + wanted])
    return Scored(int(row[0]), row[1], int(row[2]), tuple(likeliest))


def _is_greedy(job: Job) -> bool:
    return job.request.params.temperature < _GREEDY_BELOW or job.request.params.top_k == 1


def _penalise(logits: Tensor, jobs: Sequence[Job]) -> Tensor:
    """Bias, then the repetition penalty, then frequency and presence. Only the named entries are touched."""
    vocabulary = logits.shape[1]
    biases, repeats, counts = _Entries(), _Entries(), _Entries()
    for row, job in enumerate(jobs):
        params, offset = job.request.params, row * vocabulary
        bias = dict(params.logit_bias or {})
        if len(job.sampled) < params.min_tokens:
            bias |= dict.fromkeys(job.request.stop_token_ids, -np.inf)
        if bias:
            biases.add(np.array(list(bias)) + offset, np.array(list(bias.values())))
        if params.repetition_penalty != 1:
            seen = np.union1d(job.given_ids, np.fromiter(job.counts, np.int64))
            repeats.add(seen + offset, np.full(len(seen), params.repetition_penalty))
        if job.counts and (params.frequency_penalty or params.presence_penalty):
            amounts = np.array(list(job.counts.values())) * params.frequency_penalty + params.presence_penalty
            counts.add(np.array(list(job.counts)) + offset, -amounts)
    if not (biases or repeats or counts):
        return logits
    flat = logits.flatten().clone()
    if biases:
        flat.index_add_(0, *biases.on(flat.device))
    if repeats:
        index, penalty = repeats.on(flat.device)
        old = flat.index_select(0, index)
        flat.index_copy_(0, index, torch.where(old > 0, old / penalty, old * penalty))
    if counts:
        flat.index_add_(0, *counts.on(flat.device))
    return flat.view_as(logits)


class _Entries(list[tuple[np.ndarray, np.ndarray]]):
    """Flat indices into the logits, each with a value."""

    def add(self, indices: np.ndarray, values: np.ndarray) -> None:
        self.append((indices, values))

    def on(self, device: torch.device) -> tuple[Tensor, Tensor]:
        indices, values = map(np.concatenate, zip(*self))
        return upload(indices, np.int64, device), upload(values, np.float32, device)


def _draw(logits: Tensor, jobs: Sequence[Job]) -> Tensor:
    """An exponential race. Unlike a walk along the cumulative sum, it is steady under rounding noise."""
    vocabulary, device = logits.shape[1], logits.device
    params = [job.request.params for job in jobs]
    top_k = [min(p.top_k, vocabulary) if p.top_k > 0 else vocabulary for p in params]
    table = [[p.temperature, p.min_p, k, p.top_p] for p, k in zip(params, top_k)]
    temperature, min_p, ks, ps = upload(table, np.float32, device).T[..., None]
    probs = (logits / temperature).softmax(-1)
    if any(p.min_p for p in params):
        probs = probs * (probs >= probs.amax(-1, keepdim=True) * min_p)
    if any(p.top_p < 1 or k < vocabulary for p, k in zip(params, top_k)):
        widest = max((k for k in top_k if k < vocabulary), default=1)
        probs = probs * (probs >= _least_kept(probs, ks, ps, widest))

    noise, generator = torch.empty_like(probs), torch.Generator(device)
    for row, job in zip(noise, jobs):
        key = repr((job.request.seed, job.request.sample, len(job.sampled))).encode()
        generator.manual_seed(int.from_bytes(hashlib.sha256(key).digest()[:7]))
        row.uniform_(generator=generator)
    return probs.div_(noise.clamp_(1e-30, 1 - 2**-24).log_().neg_()).argmax(-1)


def _least_kept(probs: Tensor, top_k: Tensor, top_p: Tensor, widest_k: int) -> Tensor:
    """Per row, the smallest probability that survives top-k and then top-p."""
    vocabulary = probs.shape[1]
    # Sorting a whole vocabulary is slow on a CPU, so look at its head first. A card would have to wait to
    # learn whether the head sufficed, and sorts it all.
    width = min(vocabulary, max(widest_k, 256)) if probs.is_cpu else vocabulary
    uncut = top_k >= vocabulary
    while True:
        head = probs.topk(width).values if width < vocabulary else probs.sort(descending=True).values
        head = head * (torch.arange(width, device=probs.device) < top_k)
        mass = head.cumsum(-1)
        goal = top_p * torch.where(uncut, probs.sum(-1, keepdim=True), mass[:, -1:])
        everything = uncut & (top_p >= 1)
        if width == vocabulary or bool((everything | (mass[:, -1:] >= goal)).all()):
            kept = ((mass - head < goal) | (top_p >= 1)) & (head > 0)
            last = (kept.sum(-1, keepdim=True) - 1).clamp_(min=0)
            return head.gather(1, last).masked_fill_(everything, 0)
        width = min(vocabulary, width * 16)
