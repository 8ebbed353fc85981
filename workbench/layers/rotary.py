"""Rotary angles. One kernel applies them for every family, from per-token cos and sin."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.layers.transfer import to_device


@dataclass(frozen=True)
class Yarn:
    """A longer context: slow frequencies are slowed by `factor`, and fast ones are left alone."""

    factor: float
    trained_length: int
    gain: float  # of cos and sin, so it touches only the channels that rotate
    # A frequency is fast or slow by how often it turns in the trained length. A ramp lies between.
    fast_turns: float = 32
    slow_turns: float = 1
    whole_ends: bool = True  # the ramp's ends are rounded outwards

    def stretched(self, frequencies: Tensor, theta: float) -> Tensor:
        count = len(frequencies)
        low, high = (
            count * math.log(self.trained_length / (2 * math.pi * turns)) / math.log(theta)
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.whole_ends:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * count - 1)
        ramp = ((torch.arange(count, device="cpu") - low) / (high - low or 1e-3)).clamp(0, 1)
        return frequencies / self.factor * ramp + frequencies * (1 - ramp)


@dataclass(frozen=True)
class RopeSpec:
    theta: float
    sections: tuple[int, ...] | None = None  # M-RoPE: how many frequencies follow time, row and column
    interleaved: bool = False  # the three axes take turns, instead of one block each
    # Qwen-VL-Chat's two ways past its trained length. Each is that length, or None when off.
    ntk_length: int | None = None
    logn_length: int | None = None
    yarn: Yarn | None = None

    def ntk_level(self, prompt_length: int) -> int:
        """Dynamic NTK: how many doublings of the trained length the prompt needs. Decoding keeps it."""
        return 0 if self.ntk_length is None else ((prompt_length - 1) // self.ntk_length).bit_length()


def inverse_frequencies(theta: float, channels: int) -> Tensor:
    """Always float32 on the CPU: a card's `pow` rounds differently, and long prompts magnify that."""
    return 1.0 / theta ** (torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels)


class Angles(NamedTuple):
    cos: Tensor  # float32 [tokens, head_dim / 2]
    sin: Tensor
    query_scale: Tensor | None = None  # float32 [tokens, 1, 1]: log-n attention's factor for each query


class Rotary:
    """The decoder's angles, from (time, row, column) positions."""

    def __init__(self, spec: RopeSpec, head_dim: int, context: int, device: torch.device) -> None:
        self._logn_length, self._yarn = spec.logn_length, spec.yarn
        stretches = [(2 ** (level + 1) - 1) for level in range(spec.ntk_level(context) + 1)]
        bases = [spec.theta * stretch ** (head_dim / (head_dim - 2)) for stretch in stretches]
        levels = [inverse_frequencies(base, head_dim) for base in bases]
        if spec.yarn is not None:
            levels = [spec.yarn.stretched(level, spec.theta) for level in levels]
        self._frequencies = torch.stack(levels).to(device)
        self._axes = torch.tensor(_axis_of_each_frequency(spec, head_dim // 2)).to(device)

    def __call__(self, positions: Tensor, ntk_levels: Tensor) -> Angles:
        """From int64 [3, tokens] and [tokens]."""
        frequencies = self._frequencies.index_select(0, ntk_levels)
        angles = positions.T.index_select(1, self._axes).float() * frequencies
        if self._yarn is not None:
            return Angles(angles.cos() * self._yarn.gain, angles.sin() * self._yarn.gain)
        if self._logn_length is None:
            return Angles(angles.cos(), angles.sin())
        scale = ((positions[0] + 1).float().log() / math.log(self._logn_length)).clamp_(min=1)
        return Angles(angles.cos(), angles.sin(), scale[:, None, None])


def patch_angles(cells: Tensor, head_dim: int, theta: float) -> tuple[Tensor, Tensor]:
    """A vision tower's cos and sin, from int64 [patches, 2] rows and columns: half the channels each."""
    frequencies = to_device(inverse_frequencies(theta, head_dim // 2), cells.device)
    angles = (cells[..., None].float() * frequencies).flatten(1)
    return angles.cos(), angles.sin()


def _axis_of_each_frequency(spec: RopeSpec, count: int) -> list[int]:
    if spec.sections is None:
        return [0] * count
    if spec.interleaved:
        return [i % 3 if i < 3 * spec.sections[i % 3] else 0 for i in range(count)]
    return [axis for axis, size in enumerate(spec.sections) for _ in range(size)]
