"""Rotary angles. One kernel applies them for every family, from per-token cos and sin."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RopeSpec:
    theta: float
    sections: tuple[int, ...] | None = None  # M-RoPE: how many frequencies follow time, row and column
    interleaved: bool = False  # the three axes take turns, instead of one block each


def inverse_frequencies(theta: float, channels: int) -> Tensor:
    """Always float32 on the CPU: a card's `pow` rounds differently, and long prompts magnify that."""
    return 1.0 / theta ** (torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels)


class Rotary:
    """The decoder's angles, from (time, row, column) positions."""

    def __init__(self, spec: RopeSpec, head_dim: int, device: torch.device) -> None:
        self._frequencies = inverse_frequencies(spec.theta, head_dim).to(device)
        self._axes = torch.tensor(_axis_of_each_frequency(spec, head_dim // 2)).to(device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """positions: int64 [3, tokens]. Returns cos and sin, float32 [tokens, head_dim / 2]."""
        angles = positions.T.index_select(1, self._axes).float() * self._frequencies
        return angles.cos(), angles.sin()


def patch_angles(cells: Tensor, head_dim: int, theta: float) -> tuple[Tensor, Tensor]:
    """A vision tower's cos and sin, from int64 [patches, 2] rows and columns: half the channels each."""
    angles = (cells[..., None].float() * inverse_frequencies(theta, head_dim // 2).to(cells.device)).flatten(
        1
    )
    return angles.cos(), angles.sin()


def _axis_of_each_frequency(spec: RopeSpec, count: int) -> list[int]:
    if spec.sections is None:
        return [0] * count
    if spec.interleaved:
        return [i % 3 if i < 3 * spec.sections[i % 3] else 0 for i in range(count)]
    return [axis for axis, size in enumerate(spec.sections) for _ in range(size)]
