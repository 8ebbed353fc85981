"""The sampler of commit 33518b3. On a CPU, a seed must go on giving the tokens that it gave there."""

from __future__ import annotations

import hashlib
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from workbench.layers.transfer import upload

# Below this, dividing by the temperature overflows, and the draw is the argmax anyway.
_GREEDY_BELOW = 1e-5


def sample(logits: Tensor, jobs) -> Tensor:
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


def _is_greedy(job) -> bool:
    return job.request.params.temperature < _GREEDY_BELOW or job.request.params.top_k == 1


def _penalise(logits: Tensor, jobs) -> Tensor:
    """Bias, then the repetition penalty, then frequency and presence. Only the named entries are touched."""
    vocabulary = logits.shape[1]
    biases, repeats, counts = _Entries(), _Entries(), _Entries()
    for row, job in enumerate(jobs):
        params, offset = job.request.params, row * vocabulary
        times = Counter(token.token_id for token in job.sampled)
        bias = dict(params.logit_bias or {})
        if len(job.sampled) < params.min_tokens:
            bias |= dict.fromkeys(job.request.stop_token_ids, -np.inf)
        if bias:
            biases.add(np.array(list(bias)) + offset, np.array(list(bias.values())))
        if params.repetition_penalty != 1:
            seen = np.union1d(job.token_ids[: job.num_given], np.fromiter(times, np.int64))
            repeats.add(seen + offset, np.full(len(seen), params.repetition_penalty))
        if times and (params.frequency_penalty or params.presence_penalty):
            amounts = np.array(list(times.values())) * params.frequency_penalty + params.presence_penalty
            counts.add(np.array(list(times)) + offset, -amounts)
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


def _draw(logits: Tensor, jobs) -> Tensor:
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
