"""Combine a caller's options, a checkpoint's budget and qwen-vl-utils' defaults into one size."""

import math
from dataclasses import dataclass

from workbench.errors import InputError
from workbench.media.budget import Budget
from workbench.media.resize import smart_resize
from workbench.media.sources import limits
from workbench.params import MediaOptions

# qwen-vl-utils' defaults, in cells.
_PICTURE_CELLS = (4, 16384)
_FRAME_CELLS = (128, 768)
_VIDEO_CELLS = 115200
# It keeps a frame's maximum this far above the minimum.
_HEADROOM = 1.05
_MAX_ASPECT = 200
_LOW_DETAIL_PIXELS = 512 * 512


@dataclass(frozen=True)
class Sizing:
    size: tuple[int, int]
    """The (width, height) to resize to."""
    extent: tuple[int, int]
    """The (width, height) to pad the source to first."""
    cells: int
    settings: dict[str, int]


def default_budget(factor: int) -> Budget:
    return Budget(factor, _PICTURE_CELLS[0] * factor**2, _PICTURE_CELLS[1] * factor**2)


def picture_sizing(source: tuple[int, int], options: MediaOptions, budget: Budget) -> Sizing:
    limits.check_pixels("The picture", source)
    if options.resized_width and options.resized_height:
        return _exact_sizing(source, options.resized_width, options.resized_height, budget.factor)
    high = _given_maximum(options, budget) or max(_budget_maximum(options, budget), options.min_pixels or 0)
    low = min(budget.min_pixels, high) if options.min_pixels is None else options.min_pixels
    return _sizing_within(source, low, high, budget.factor)


def frame_sizing(source: tuple[int, int], pairs: int, options: MediaOptions, budget: Budget) -> Sizing:
    if options.resized_width and options.resized_height:
        return _exact_sizing(source, options.resized_width, options.resized_height, budget.factor)
    cell, ceiling = budget.factor**2, _budget_maximum(options, budget)
    usual_low, usual_high = (cells * cell for cells in _FRAME_CELLS)
    share = (options.total_pixels or _VIDEO_CELLS * cell) / pairs
    if options.total_pixels and share < max(cell, options.min_pixels or 0):
        raise InputError(
            f"total_pixels={options.total_pixels} leaves {int(share)} pixels for each of {pairs} "
            f"frame pairs, under the minimum of {max(cell, options.min_pixels or 0)}. "
            "Raise it, or lower fps or nframes."
        )
    given_high = _given_maximum(options, budget)
    # The default minimum gives way to the checkpoint and the caller, but not to the default total.
    cap = min(given_high or ceiling, share if options.total_pixels else math.inf)
    low = options.min_pixels
    if low is None:
        low = usual_low if usual_low <= cap else int(min(budget.min_pixels, cap))
    if given_high:
        return _sizing_within(source, low, cap, budget.factor)
    high = max(min(usual_high, share), int(low * _HEADROOM))
    return _sizing_within(source, low, min(high, ceiling) if low <= ceiling else high, budget.factor)


def shrunk_sizing(
    source: tuple[int, int], sizing: Sizing, cells: int, budget: Budget, *, keep_minimum: bool
) -> Sizing:
    """`sizing` brought down towards `cells`: as far as its minimum, or all the way."""
    low, high = sizing.settings["min_pixels"], max(cells, 1) * budget.factor**2
    if keep_minimum:
        return _sizing_within(
            source, low, min(max(high, int(low * _HEADROOM)), sizing.settings["max_pixels"]), budget.factor
        )
    shrunk = _sizing_within(source, min(budget.min_pixels, high), high, budget.factor)
    # Growing a tiny source to the minimum rounds up, which can pass the maximum.
    return shrunk if shrunk.cells <= cells else _sizing_within(source, 0, high, budget.factor)


def _budget_maximum(options: MediaOptions, budget: Budget) -> int:
    return min(budget.max_pixels, _LOW_DETAIL_PIXELS) if options.detail == "low" else budget.max_pixels


def _given_maximum(options: MediaOptions, budget: Budget) -> int | None:
    cell = budget.factor**2
    if options.max_pixels is not None and options.max_pixels < cell:
        raise InputError(
            f"max_pixels={options.max_pixels} is less than one {budget.factor}x{budget.factor} cell. "
            f"It is an area: for 256 tokens, give 256 * {cell}."
        )
    if options.max_pixels is not None and options.detail == "low":
        return max(min(options.max_pixels, _LOW_DETAIL_PIXELS), options.min_pixels or 0)
    return options.max_pixels


def _sizing_within(source: tuple[int, int], low: int, high: float, factor: int) -> Sizing:
    shortest = math.ceil(max(source) / _MAX_ASPECT)
    extent = max(source[0], shortest), max(source[1], shortest)
    limits.check_pixels("The padded picture", extent, "Cut it into shorter pieces")
    height, width = smart_resize(extent[1], extent[0], factor, low, high)
    limits.check_pixels("The resized picture", (width, height), "Lower min_pixels")
    settings = {"min_pixels": low, "max_pixels": int(high)}
    return Sizing((width, height), extent, width * height // factor**2, settings)


def _exact_sizing(source: tuple[int, int], width: int, height: int, factor: int) -> Sizing:
    usual = default_budget(factor)
    height, width = smart_resize(height, width, factor, usual.min_pixels, usual.max_pixels)
    settings = {"resized_height": height, "resized_width": width}
    return Sizing((width, height), source, width * height // factor**2, settings)
