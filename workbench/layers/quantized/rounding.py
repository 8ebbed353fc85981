"""Choose the integers that stand for rows of weights. It needs no sample inputs."""

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench_kernels.integer import GROUPS

_TINY = torch.finfo(torch.float32).tiny
# How many steps a group's lowest and highest weight may lie outside the grid, which is then finer.
_OVERHANGS = ((0, 0), (0.6, 0), (0, 0.6), (0.6, 0.6))


def round_rows(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The codes, steps, zeros and scales of an `IntegerMatrix`, as its `write` takes them."""
    rows, size, top = len(weight), GROUPS[bits], 2**bits - 1
    # With a group in each column, all the sums run along whole vectors.
    groups = F.pad(weight, (0, -weight.shape[1] % size)).reshape(-1, size).T.contiguous().float()
    low, high = groups.amin(0).clamp_max_(0), groups.amax(0).clamp_min_(0)
    step, zero = _searched_grid(groups, low, high, top) if bits == 4 else _grid(low, high, top)
    scales = (step.view(rows, -1).amax(1, keepdim=True) / 255).clamp_min_(_TINY)
    steps = step.view(rows, -1) / scales
    # At 8 bits, a step that was rounded down would cut several codes off each end.
    steps = (steps.round_() if bits == 4 else steps.ceil_()).clamp_(1, 255)
    zeros = (zero * (256 / 2**bits)).round_().clamp_(0, 255)
    places = _places(groups, (steps * scales).flatten(), zeros * (2**bits / 256))
    codes = places.round_().clamp_(0, top).to(torch.uint8)
    return codes.T.contiguous().view(rows, -1), steps, zeros.view(rows, -1), scales.flatten()


def _grid(low: Tensor, high: Tensor, top: int, below: float = 0, above: float = 0) -> tuple[Tensor, Tensor]:
    """The step, and the place of zero in steps."""
    step = ((high - low) / (top + below + above)).clamp_min_(_TINY)
    return step, -low / step - below


def _places(groups: Tensor, step: Tensor, zero: Tensor) -> Tensor:
    return torch.addcmul(zero, groups, step.reciprocal())


def _searched_grid(groups: Tensor, low: Tensor, high: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """The best of a few grids, then fitted to its own codes by least squares."""
    step, zero = _grid(low, high, top)
    least = torch.full_like(step, torch.inf)
    for below, above in _OVERHANGS:
        tried = _grid(low, high, top, below, above)
        places = _places(groups, *tried)
        error = places.sub_(places.round().clamp_(0, top)).square_().sum(0) * tried[0].square()
        better, least = error < least, torch.minimum(error, least)
        step, zero = torch.where(better, tried[0], step), torch.where(better, tried[1], zero)
    codes = _places(groups, step, zero).round_().clamp_(0, top)
    middle = codes.mean(0)
    codes -= middle
    slope = (codes * groups).sum(0) / codes.square_().sum(0)
    fitted = middle - groups.mean(0) / slope
    # A group of equal weights has no slope, and one of a single sign may want a zero that cannot be stored.
    usable = (slope > _TINY) & (fitted >= 0) & (fitted <= top)
    return torch.where(usable, slope, step), torch.where(usable, fitted, zero)
