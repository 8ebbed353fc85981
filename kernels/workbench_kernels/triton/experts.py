"""Choosing each token's experts, and adding up their results. grouped.py has their products."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench_kernels.triton import launch


@triton.jit(do_not_specialize=["stride"])
def route_kernel(
    logits: tl.tensor, weights: tl.tensor, chosen: tl.tensor, experts: int, stride: int,
    COUNT: tl.constexpr, PLACES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, expert, place = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS), tl.arange(0, PLACES)
    free = expert < experts
    scores = tl.load(logits + token * stride + expert, free, 0.0).to(tl.float32)
    # Even a row of NaN, as a graph's padding may be, must choose experts that exist.
    scores = tl.where(scores == scores, scores, float("-inf"))
    best, names = tl.full([PLACES], float("-inf"), tl.float32), tl.zeros([PLACES], tl.int32)
    for turn in tl.static_range(COUNT):
        peak = tl.max(tl.where(free, scores, float("-inf")), 0)
        winner = tl.min(tl.where(free & (scores == peak), expert, COLUMNS), 0)
        best, names = tl.where(place == turn, peak, best), tl.where(place == turn, winner, names)
        free = free & (expert != winner)
    shares = tl.exp(best - tl.max(best, 0))
    tl.store(weights + token * COUNT + place, shares / tl.sum(shares, 0), place < COUNT)
    tl.store(chosen + token * COUNT + place, names, place < COUNT)


def route(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    weights, chosen = (logits.new_empty((tokens, count), dtype=kind) for kind in (torch.float32, torch.int32))
    launch.run(
        route_kernel, (tokens,), logits, weights, chosen, experts, logits.stride(0),
        COUNT=count, PLACES=launch.padded(count), COLUMNS=launch.padded(experts), num_warps=1,
    )  # fmt: skip
    return weights, chosen


@triton.jit(do_not_specialize=["gate", "gate_stride"])
def sum_experts_kernel(
    x: tl.tensor, weights: tl.tensor, shared: tl.tensor, gate: tl.tensor, out: tl.tensor,
    width: int, x_stride: int, shared_stride: int, gate_stride: int,
    COUNT: tl.constexpr, SHARED: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    live, total = column < width, tl.zeros([COLUMNS], tl.float32)
    for choice in tl.static_range(COUNT):
        row = token * COUNT + choice
        total += tl.load(x + row * x_stride + column, live, 0.0).to(tl.float32) * tl.load(weights + row)
    if SHARED:
        opening = tl.sigmoid(tl.load(gate + token * gate_stride).to(tl.float32))
        total += opening * tl.load(shared + token * shared_stride + column, live, 0.0).to(tl.float32)
    tl.store(out + token * width + column, total, live)


def sum_experts(x: Tensor, weights: Tensor, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    (tokens, count), width = weights.shape, x.shape[1]
    out, columns = x.new_empty(tokens, width), min(1024, launch.padded(width))
    other, gate = (x, x) if shared is None or shared_gate is None else (shared, shared_gate)
    launch.run(
        sum_experts_kernel, (tokens, launch.tiles(width, columns)),
        x, weights, other, gate, out, width, x.stride(0), other.stride(0), gate.stride(0),
        COUNT=count, SHARED=gate is not x, COLUMNS=columns,
    )  # fmt: skip
    return out
