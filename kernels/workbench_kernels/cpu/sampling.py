"""Penalties and the draw. The noise is that of torch's CPU generator, made for all rows in one launch."""

import math
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from workbench_kernels.contract import Draws
from workbench_kernels.cpu.checks import address, packed
from workbench_kernels.cpu.emit import F32, I32, I64, Emitter, Value
from workbench_kernels.cpu.launch import kernel
from workbench_kernels.cpu.target import LANES
from workbench_kernels.cpu.vectors import (
    FLOAT,
    INT,
    NOTHING,
    VECTOR,
    exp,
    first_lanes,
    lane_max,
    lane_sum,
    load,
    load_within,
    maximum,
    primitive,
    read_float,
    read_int32,
    read_int64,
    splat,
    stack_floats,
    store,
    write_float,
)

_TASK_ITEMS = 1 << 15
_TASKS_PER_THREAD = 4
_RUN = 32 * LANES  # weights summed in float32 before they join a float64 total
_STATE, _LAG = 624, 397  # the Mersenne Twister's words, and the distance between two that it mixes
_state_space = stack_floats(_STATE + 1)


@primitive(NOTHING, INT, INT, INT)
def _write_int32(emit: Emitter, address: Value, index: Value, value: Value) -> None:
    emit.builder.store(emit.builder.trunc(value, I32), emit.pointer(emit.offset(address, index, 4), I32))


@primitive(NOTHING, INT, INT, INT)
def _write_int64(emit: Emitter, address: Value, index: Value, value: Value) -> None:
    emit.builder.store(value, emit.pointer(emit.offset(address, index, 8), I64))


@primitive(FLOAT, INT)
def _from_bits(emit: Emitter, bits: Value) -> Value:
    return emit.builder.bitcast(emit.builder.trunc(bits, I32), F32)


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def _if_at_least(emit: Emitter, x: Value, least: Value, value: Value) -> Value:
    """`value` where x >= least, and zero elsewhere, as for NaN."""
    return emit.builder.select(emit.builder.fcmp_ordered(">=", x, least), value, value.type(None))


def _split(rows: int, vocabulary: int) -> tuple[int, int]:
    """The number of tasks, and the rows of each."""
    share = max(_TASK_ITEMS // vocabulary + 1, rows // (_TASKS_PER_THREAD * torch.get_num_threads()))
    return -(-rows // share), share


@kernel("q" * 9)
def _penalise(arguments: Any, task: int) -> int:
    share, count, vocabulary, out, logits, history, history_rows, rows, penalties = arguments[0]
    for row in range(task * share, min(task * share + share, count)):
        own, start = read_int64(rows, row), row * vocabulary
        if not 0 <= own < history_rows:
            return 1
        repetition = read_float(penalties, 3 * row)
        frequency, presence = read_float(penalties, 3 * row + 1), read_float(penalties, 3 * row + 2)
        for token in range(vocabulary):
            x, seen = read_float(logits, start + token), read_int32(history, own * vocabulary + token)
            if seen > 0:
                x = x / repetition if x > 0 else x * repetition
                if seen > 1:
                    x -= np.float32(seen >> 1) * frequency + presence
            write_float(out, start + token, x)
    return 0


def penalise(logits: Tensor, history: Tensor, rows: Tensor, penalties: Tensor) -> Tensor:
    logits = packed("logits", logits)
    (count, vocabulary), out, held = logits.shape, torch.empty_like(logits), history.shape[0]
    if _penalise(
        *_split(count, vocabulary), count, vocabulary, out.data_ptr(), logits.data_ptr(),
        address("history", history, (held, vocabulary), torch.int32), held,
        address("rows", rows, (count,), torch.int64), address("penalties", penalties, (count, 3)),
    ):  # fmt: skip
        raise IndexError(f"A row lies outside the history, which has {held}.")
    return out


@register_jitable
def _peak(logits: int, vocabulary: int) -> float:
    """The largest logit that is not NaN."""
    peaks, whole = splat(-math.inf), vocabulary // LANES * LANES
    for i in range(0, whole, LANES):
        peaks = maximum(load(logits, i), peaks)
    rest = first_lanes(vocabulary - whole, load_within(logits, whole, vocabulary), -math.inf)
    return lane_max(maximum(rest, peaks))


@register_jitable
def _first(logits: int, vocabulary: int, peak: float) -> int:
    start = 0
    while start + LANES < vocabulary and not lane_max(_if_at_least(load(logits, start), peak, 1.0)):
        start += LANES
    for token in range(start, vocabulary):
        if read_float(logits, token) == peak:
            return token
    return 0


@register_jitable
def _tally(weights: int, width: int, least: float, counting: bool) -> float:
    """The number, or else the sum, of the weights that are `least` or more."""
    total = 0.0
    for start in range(0, width, _RUN):
        sums = splat(0.0)
        for i in range(start, min(start + _RUN, width), LANES):
            weight = load(weights, i)
            sums = sums + _if_at_least(weight, least, splat(1.0) if counting else weight)
        total += lane_sum(sums)
    return total


@register_jitable
def _threshold(weights: int, width: int, goal: float, counting: bool) -> int:
    """The bits of the largest weight at which the tally reaches `goal`, or 0. Bits are ordered as weights."""
    bits = 0
    for bit in range(29, -1, -1):
        tally = _tally(weights, width, _from_bits(bits | 1 << bit), counting)
        if tally >= goal and tally > 0:
            bits |= 1 << bit
    return bits


@register_jitable
def _mix(state: int, index: int, other: int) -> None:
    word = read_int32(state, index) & 0x80000000 | read_int32(state, index + 1) & 0x7FFFFFFF
    _write_int32(state, index, read_int32(state, other) ^ word >> 1 ^ -(word & 1) & 0x9908B0DF)


@register_jitable
def _race(weights: int, vocabulary: int, least: float, seed: int) -> int:
    state, word = _state_space(), seed & 0xFFFFFFFF
    for index in range(_STATE):
        _write_int32(state, index, word)
        word = (1812433253 * (word ^ word >> 30) + index + 1) & 0xFFFFFFFF
    winner, best = 0, np.float32(0)
    for start in range(0, vocabulary, _STATE):
        for index in range(_STATE - _LAG):
            _mix(state, index, index + _LAG)
        _write_int32(state, _STATE, read_int32(state, 0))  # the last word's neighbour
        for index in range(_STATE - _LAG, _STATE):
            _mix(state, index, index + _LAG - _STATE)
        for index in range(min(_STATE, vocabulary - start)):
            weight = read_float(weights, start + index)
            if weight >= least:
                word = read_int32(state, index) & 0xFFFFFFFF
                word ^= word >> 11
                word ^= word << 7 & 0x9D2C5680
                word ^= word << 15 & 0xEFC60000
                noise = ((word ^ word >> 18) & 0xFFFFFF) * 2.0**-24
                # -log(noise) is above 1 - noise, so few tokens need their logarithm to be seen to lose.
                if weight > best * (1 - noise):
                    speed = weight / np.float32(-math.log(max(noise, 1e-30)))
                    if speed > best:
                        winner, best = start + index, speed
    return winner


@kernel("q" * 9)
def _draw(arguments: Any, task: int) -> int:
    share, rows, vocabulary, width, out, all_logits, settings, seeds, scratch = arguments[0]
    weights = scratch + 4 * task * width
    for row in range(task * share, min(task * share + share, rows)):
        logits = all_logits + 4 * row * vocabulary
        temperature, min_p = read_float(settings, 4 * row), read_float(settings, 4 * row + 1)
        top_k, top_p = read_float(settings, 4 * row + 2), read_float(settings, 4 * row + 3)
        peak = _peak(logits, vocabulary)
        if not (temperature > 0 and scratch):
            _write_int64(out, row, _first(logits, vocabulary, peak))
            continue
        for i in range(0, width, LANES):
            weight = exp(load_within(logits, i, vocabulary) / temperature - peak / temperature)
            store(weights, i, first_lanes(vocabulary - i, _if_at_least(weight, min_p, weight), 0.0))
        bits = _threshold(weights, width, np.float64(top_k), True) if top_k < vocabulary else 0
        if top_p < 1:
            mass = _tally(weights, width, _from_bits(bits + 1), False)
            if bits:  # of the ties with the kth, only as many count as make k
                mass += (top_k - _tally(weights, width, _from_bits(bits + 1), True)) * _from_bits(bits)
            bits = max(bits, _threshold(weights, width, top_p * mass, False))
        _write_int64(out, row, _race(weights, vocabulary, _from_bits(bits), read_int64(seeds, row)))
    return 0


def draw(logits: Tensor, draws: Draws, seeds: Tensor) -> Tensor:
    logits = packed("logits", logits)
    rows, vocabulary = logits.shape
    (tasks, share), width = _split(rows, vocabulary), -(-vocabulary // LANES) * LANES
    out, scratch = torch.empty_like(seeds), None if draws.greedy else logits.new_empty(tasks, width)
    _draw(
        tasks, share, rows, vocabulary, width, out.data_ptr(), logits.data_ptr(),
        address("settings", draws.settings, (rows, 4)), address("seeds", seeds, (rows,), torch.int64),
        0 if scratch is None else scratch.data_ptr(),
    )  # fmt: skip
    return out
