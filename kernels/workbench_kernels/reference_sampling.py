"""The sampling ops in plain torch. Off a CPU they read nothing back from the device."""

import torch
from torch import Tensor

from workbench_kernels.contract import Draws

_WORD = 0xFFFFFFFF


def penalise(logits: Tensor, history: Tensor, rows: Tensor, penalties: Tensor) -> Tensor:
    """The repetition penalty, then frequency and presence. logits: float32 [rows, vocabulary].

    history: contiguous int32 [any, vocabulary], twice the times that a token was sampled, plus one if it
    was given. rows: int64 [rows], into `history`. penalties: contiguous float32 [rows, 3], in that order.
    """
    seen = history.index_select(0, rows)
    if not logits.is_cpu:
        return _penalised(logits, seen, *penalties.T.unsqueeze(2))
    # Few tokens have been seen, and a CPU can find them without waiting.
    at = seen.nonzero(as_tuple=True)
    return logits.index_put(at, _penalised(logits[at], seen[at], *penalties[at[0]].T))


def _penalised(
    logits: Tensor, seen: Tensor, repetition: Tensor, frequency: Tensor, presence: Tensor
) -> Tensor:
    logits = torch.where(seen > 0, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return torch.where(seen > 1, logits - (seen // 2 * frequency + presence), logits)


def draw(logits: Tensor, draws: Draws, seeds: Tensor) -> Tensor:
    """One id a row, as int64 [rows]. logits: float32 [rows, vocabulary]. seeds: int64 [rows], not negative.

    A row's noise depends on its seed alone: it is `twister_noise` on a CPU, and `philox_noise` elsewhere
    and in Triton. A row with NaN gives any id in the vocabulary.
    """
    if draws.greedy:
        return logits.argmax(-1)
    noise = twister_noise if logits.is_cpu else philox_noise
    return race(logits, draws, noise(seeds, logits.shape[1]))


def race(logits: Tensor, draws: Draws, noise: Tensor) -> Tensor:
    """An exponential race, which is steadier under rounding than a walk along a sum. It uses up `noise`."""
    times = noise.clamp_(min=1e-30).log_().neg_()
    drawn = kept_probabilities(logits, draws).div_(times).argmax(-1)
    if draws.host_settings[:, 0].all():
        return drawn
    return torch.where(draws.settings.select(1, 0) > 0, drawn, logits.argmax(-1))


def kept_probabilities(logits: Tensor, draws: Draws) -> Tensor:
    """The softmax, with zeros for what min-p, then top-k, then top-p leave out. Equals stay together."""
    vocabulary = logits.shape[1]
    temperature, min_p, top_k, top_p = draws.settings.T.unsqueeze(2)
    _, host_min_p, host_k, host_p = draws.host_settings.T
    probs = (logits / torch.where(temperature > 0, temperature, 1.0)).softmax(-1)
    if host_min_p.any():
        probs = probs * (probs >= probs.amax(-1, keepdim=True) * min_p)
    width = int(host_k[host_k < vocabulary].max(initial=0))
    if ((host_p < 1) & (host_k >= vocabulary)).any():
        # A CPU looks at the head first. A device would have to wait to learn whether the head sufficed.
        width = min(vocabulary, max(width, 256)) if probs.is_cpu else vocabulary
    return probs * (probs >= _least_kept(probs, top_k, top_p, width)) if width else probs


def _least_kept(probs: Tensor, top_k: Tensor, top_p: Tensor, width: int) -> Tensor:
    vocabulary = probs.shape[1]
    uncut = top_k >= vocabulary
    everything = uncut & (top_p >= 1)
    while True:
        head = probs.topk(width).values * (torch.arange(width, device=probs.device) < top_k)
        mass = head.cumsum(-1)
        total = mass.narrow(1, width - 1, 1)
        goal = top_p * torch.where(uncut, probs.sum(-1, keepdim=True), total)
        if width == vocabulary or not probs.is_cpu or bool((everything | (total >= goal)).all()):
            kept = ((mass - head < goal) | (top_p >= 1)) & (head > 0)
            last = (kept.sum(-1, keepdim=True) - 1).clamp_(min=0)
            return head.gather(1, last).masked_fill_(everything, 0)
        width = min(vocabulary, width * 16)


def twister_noise(seeds: Tensor, vocabulary: int) -> Tensor:
    """float32 [rows, vocabulary] in [0, 1), from torch's CPU generator, which is a Mersenne Twister."""
    noise, generator = seeds.new_empty(len(seeds), vocabulary, dtype=torch.float32), torch.Generator()
    for row, seed in zip(noise, seeds.tolist()):
        row.uniform_(generator=generator.manual_seed(seed))
    return noise


def philox_noise(seeds: Tensor, vocabulary: int) -> Tensor:
    """As `twister_noise`, from Philox 4x32-10. The seed is the key, and counter n serves ids 4n to 4n + 3."""
    key = seeds.unsqueeze(1)
    low_key, high_key = key & _WORD, key >> 32
    a = torch.arange(-(-vocabulary // 4), device=seeds.device)
    b = c = d = torch.zeros_like(a)
    for _ in range(10):
        # Products wrap around in int64 and keep all their bits. Words are masked before they are multiplied.
        first, second = (a & _WORD) * 0xD2511F53, (c & _WORD) * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ low_key, second, (first >> 32) ^ d ^ high_key, first
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    words = torch.stack([a, b, c, d], dim=2).flatten(1).narrow(1, 0, vocabulary)
    return (words & 0xFFFFFF).float() * 2.0**-24
