"""Penalties and the draw, for a whole batch at once and with no sort.

`weigh_kernel` spreads the costly arithmetic over the card, so that one row keeps it busy too. `choose_kernel`
then takes a row a program, and only compares and adds, in a few passes. Weights lie in [0, 1], where their
bits, read as integers, have the same order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench_kernels.contract import Draws
from workbench_kernels.triton import launch
from workbench_kernels.triton.launch import steps

_STREAM_BLOCK = 1024
_SEARCH_BLOCK, _SEARCH_WARPS = 4096, 16


@triton.jit
def penalise_kernel(
    logits: tl.tensor, history: tl.tensor, rows: tl.tensor, penalties: tl.tensor, out: tl.tensor,
    vocabulary: int, stride: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    token = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = token < vocabulary
    x = tl.load(logits + row * stride + token, inside, 0.0)
    seen = tl.load(history + tl.load(rows + row) * vocabulary + token, inside, 0)
    repetition = tl.load(penalties + 3 * row)
    frequency, presence = tl.load(penalties + 3 * row + 1), tl.load(penalties + 3 * row + 2)
    # A row with no penalty must come out exactly as it is, so the division is the correctly rounded one.
    x = tl.where(seen > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
    x = tl.where(seen > 1, x - ((seen >> 1).to(tl.float32) * frequency + presence), x)
    tl.store(out + row * vocabulary + token, x, inside)


def penalise(logits: Tensor, history: Tensor, rows: Tensor, penalties: Tensor) -> Tensor:
    count, vocabulary = logits.shape
    out = logits.new_empty(count, vocabulary)
    launch.run(
        penalise_kernel, (count, launch.tiles(vocabulary, _STREAM_BLOCK)),
        logits, history, rows, penalties, out, vocabulary, logits.stride(0), BLOCK=_STREAM_BLOCK,
    )  # fmt: skip
    return out


@triton.jit
def weigh_kernel(
    logits: tl.tensor, peaks: tl.tensor, settings: tl.tensor, seeds: tl.tensor,
    weights: tl.tensor, speeds: tl.tensor, vocabulary: int, stride: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A token's probability over the likeliest one's, and that weight over its exponential noise."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    token = block * BLOCK + tl.arange(0, BLOCK)
    inside = token < vocabulary
    x, peak = tl.load(logits + row * stride + token, inside, float("-inf")), tl.load(peaks + row)
    temperature, min_p = tl.load(settings + 4 * row), tl.load(settings + 4 * row + 1)
    random = temperature > 0
    weight = tl.exp((x - peak) / tl.where(random, temperature, 1.0))
    # NaN fails the comparison, so the search never meets one.
    weight = tl.where(weight >= tl.where(random, min_p, float("inf")), tl.minimum(weight, 1.0), 0.0)
    weight = tl.where(x == peak, 1.0, weight)

    a, b, c, d = tl.randint4x(tl.load(seeds + row), block * (BLOCK // 4) + tl.arange(0, BLOCK // 4))
    words = tl.interleave(tl.interleave(a, c), tl.interleave(b, d))
    noise = tl.maximum((words & 0xFFFFFF).to(tl.float32) / 16777216.0, 1e-30)
    tl.store(weights + row * vocabulary + token, weight, inside)
    tl.store(speeds + row * vocabulary + token, tl.where(random, weight / -tl.log(noise), weight), inside)


@triton.jit
def _top_k(
    weights: tl.tensor, vocabulary: int, k: tl.tensor, largest: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The bits of the kth largest weight, and the sum of the k largest. `largest` is each lane's largest."""
    # The kth largest of those is a lower bound, and the answer unless two of the k share a lane.
    low = tl.zeros([], tl.int32)
    for bit in steps(0, 30, 1):
        trial = low | (0x20000000 >> bit)
        enough = tl.sum((largest.to(tl.int32, bitcast=True) >= trial).to(tl.int32)) >= k
        low = tl.where(enough, trial, low)

    # Bisect. Each pass moves a bound onto a weight that is really there, which skips the gaps.
    pivot, high, mass = low, tl.full([], 0x3F800000, tl.int32), tl.zeros([], tl.float32)
    while pivot <= high:
        counts, sums = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.float32)
        over, under = tl.full([BLOCK], 0x3F800000, tl.int32), tl.zeros([BLOCK], tl.int32)
        for start in steps(0, vocabulary, BLOCK):
            token = start + tl.arange(0, BLOCK)
            weight = tl.load(weights + token, token < vocabulary, -1.0)
            bits = weight.to(tl.int32, bitcast=True)
            kept = bits >= pivot
            counts += kept.to(tl.int32)
            sums += tl.where(kept, weight, 0.0)
            over = tl.where(kept, tl.minimum(over, bits), over)
            under = tl.where(kept, under, tl.maximum(under, bits))
        spare = tl.sum(counts) - k
        if spare >= 0:
            low = tl.min(over)
            high = tl.where(spare == 0, low, high)
            # On the last such pass, the spare ones are ties with the kth.
            mass = tl.sum(sums) - spare.to(tl.float32) * low.to(tl.float32, bitcast=True)
        else:
            high = tl.max(under)
        pivot = low + 1 + ((high - low) >> 1)
    return low, mass


@triton.jit
def _race(
    weights: tl.tensor, speeds: tl.tensor, vocabulary: int, least: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Among the weights whose bits are `least` or more, the first of the fastest, and their sum."""
    best, index = tl.full([BLOCK], -1.0, tl.float32), tl.zeros([BLOCK], tl.int32)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in steps(0, vocabulary, BLOCK):
        token = start + tl.arange(0, BLOCK)
        weight = tl.load(weights + token, token < vocabulary, -1.0)
        speed = tl.load(speeds + token, token < vocabulary, -1.0)
        kept = weight.to(tl.int32, bitcast=True) >= least
        ahead = kept & (speed > best)
        best, index = tl.where(ahead, speed, best), tl.where(ahead, token, index)
        sums += tl.where(kept, weight, 0.0)
    return tl.min(tl.where(best == tl.max(best), index, vocabulary - 1)), tl.sum(sums)


@triton.jit
def choose_kernel(
    weights: tl.tensor, speeds: tl.tensor, settings: tl.tensor, out: tl.tensor,
    vocabulary: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    weights, speeds = weights + row * vocabulary, speeds + row * vocabulary
    k, top_p = tl.load(settings + 4 * row + 2).to(tl.int32), tl.load(settings + 4 * row + 3)
    least, mass = tl.zeros([], tl.int32), tl.zeros([], tl.float32)
    if k < vocabulary:
        largest = tl.zeros([BLOCK], tl.float32)
        for start in steps(0, vocabulary, BLOCK):
            token = start + tl.arange(0, BLOCK)
            largest = tl.maximum(largest, tl.load(weights + token, token < vocabulary, 0.0))
        least, mass = _top_k(weights, vocabulary, k, largest, BLOCK)
    winner, total = _race(weights, speeds, vocabulary, least, BLOCK)

    # Top-p keeps a token if the heavier ones sum to less than the goal. A winner that it drops becomes the
    # threshold for the next race. That takes 1 + ln(1 / top_p) passes on average, and gives the same token
    # as a race among the kept ones.
    goal = top_p * tl.where(k < vocabulary, mass, total)
    doubtful = top_p < 1
    while doubtful:
        above = tl.load(weights + winner).to(tl.int32, bitcast=True) + 1
        heavier_winner, heavier = _race(weights, speeds, vocabulary, above, BLOCK)
        doubtful = (heavier >= goal) & (heavier > 0)
        winner = tl.where(doubtful, heavier_winner, winner)
    tl.store(out + row, winner.to(tl.int64))


def draw(logits: Tensor, draws: Draws, seeds: Tensor) -> Tensor:
    if draws.greedy:
        return logits.argmax(-1)
    rows, vocabulary = logits.shape
    weights, speeds = logits.new_empty(rows, vocabulary), logits.new_empty(rows, vocabulary)
    out = torch.empty_like(seeds)
    launch.run(
        weigh_kernel, (rows, launch.tiles(vocabulary, _STREAM_BLOCK)),
        logits, logits.amax(-1), draws.settings, seeds, weights, speeds, vocabulary, logits.stride(0),
        BLOCK=_STREAM_BLOCK,
    )  # fmt: skip
    launch.run(
        choose_kernel, (rows,), weights, speeds, draws.settings, out, vocabulary,
        BLOCK=_SEARCH_BLOCK, num_warps=_SEARCH_WARPS, maxnreg=128,
    )  # fmt: skip
    return out


@triton.jit
def log_softmax_kernel(logits: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    """A row a program. The order of torch's sum depends on how each row happens to be aligned."""
    first, lane = tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
    peaks, sums = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in steps(0, width, BLOCK):
        peaks = tl.maximum(peaks, tl.load(logits + first + start + lane, start + lane < width, float("-inf")))
    peak = tl.max(peaks)
    for start in steps(0, width, BLOCK):
        sums += tl.exp(tl.load(logits + first + start + lane, start + lane < width, float("-inf")) - peak)
    log_total = tl.log(tl.sum(sums))
    for start in steps(0, width, BLOCK):
        x = tl.load(logits + first + start + lane, start + lane < width, 0.0)
        tl.store(out + first + start + lane, x - peak - log_total, start + lane < width)


def log_softmax(logits: Tensor) -> Tensor:
    (rows, width), out = logits.shape, logits.new_empty(logits.shape)
    launch.run(
        log_softmax_kernel, (rows,), logits.contiguous(), out, width,
        BLOCK=_SEARCH_BLOCK, num_warps=_SEARCH_WARPS,
    )  # fmt: skip
    return out
