"""Choosing each token's experts, and adding up their results. matmul/grouped.py has their products."""

import math
from typing import Any

import torch
from torch import Tensor

from workbench_kernels.cpu.checks import address, refusal, row_view
from workbench_kernels.cpu.launch import kernel
from workbench_kernels.cpu.rowwise import split_tokens
from workbench_kernels.cpu.target import LANES
from workbench_kernels.cpu.vectors import (
    fma,
    load_within,
    read_float,
    read_int32,
    splat,
    store_within,
    write_float,
    write_int32,
)


@kernel("q" * 8)
def _route(arguments: Any, task: int) -> int:
    share, tokens, experts, count, logits, stride, weights, chosen = arguments[0]
    for token in range(task * share, min(task * share + share, tokens)):
        best, names = weights + 4 * token * count, chosen + 4 * token * count
        for expert in range(experts):  # an insertion sort that keeps `count` entries
            logit, place = read_float(logits + token * stride, expert), min(expert, count)
            while place and logit > read_float(best, place - 1):
                if place < count:
                    write_float(best, place, read_float(best, place - 1))
                    write_int32(names, place, read_int32(names, place - 1))
                place -= 1
            if place < count:
                write_float(best, place, logit)
                write_int32(names, place, expert)
        peak, total = read_float(best, 0), 0.0
        for place in range(count):
            total += math.exp(read_float(best, place) - peak)
        for place in range(count):
            write_float(best, place, math.exp(read_float(best, place) - peak) / total)
    return 0


def route(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    if not 0 < count <= experts:
        raise refusal("logits", logits, f"a count of experts from 1 to {experts}, not {count}")
    weights, chosen = logits.new_empty(tokens, count), logits.new_empty(tokens, count, dtype=torch.int32)
    source = row_view("logits", logits, (tokens, experts))
    _route(*split_tokens(tokens, experts), experts, count, *source, weights.data_ptr(), chosen.data_ptr())
    return weights, chosen


@kernel("q" * 12)
def _sum_experts(arguments: Any, task: int) -> int:
    share, tokens, count, width, out, weights, x, x_row, shared, shared_row, gate, gate_row = arguments[0]
    for token in range(task * share, min(task * share + share, tokens)):
        opening = 1.0 / (1.0 + math.exp(-read_float(gate + token * gate_row, 0))) if shared else 0.0
        for i in range(0, width, LANES):
            total = load_within(shared + token * shared_row, i, width) * opening if shared else splat(0.0)
            for row in range(token * count, token * count + count):
                total = fma(load_within(x + row * x_row, i, width), read_float(weights, row), total)
            store_within(out + 4 * token * width, i, width, total)
    return 0


def sum_experts(x: Tensor, weights: Tensor, shared: Tensor | None, shared_gate: Tensor | None) -> Tensor:
    (tokens, count), width = weights.shape, x.shape[1]
    out, extra = x.new_empty(tokens, width), (0, 0, 0, 0)
    if shared is not None and shared_gate is not None:
        extra = (
            *row_view("shared", shared, (tokens, width)),
            *row_view("shared_gate", shared_gate, (tokens, 1)),
        )
    _sum_experts(
        *split_tokens(tokens, count * width), count, width, out.data_ptr(),
        address("weights", weights, (tokens, count)), *row_view("x", x, (tokens * count, width)), *extra,
    )  # fmt: skip
    return out
