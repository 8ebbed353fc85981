"""The same prompt with some or all of its pixels painted over. Tokens and positions stay as they are."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from workbench.prompt import Prompt, Visual


def blanked(prompt: Prompt) -> Prompt:
    """Every picture and frame is white."""
    return _with_pixels(
        prompt, {i: np.full_like(span.visual.pixels, 255) for i, span in enumerate(prompt.spans)}
    )


def erased(prompt: Prompt, masks: Mapping[int, np.ndarray]) -> Prompt:
    """The true cells of each picture's grid, by its index, are filled with the picture's median colour."""
    return _with_pixels(prompt, {i: _erase(prompt.spans[i].visual, m) for i, m in masks.items() if m.any()})


def _erase(visual: Visual, mask: np.ndarray) -> np.ndarray:
    pixels, steps = visual.pixels.copy(), mask.reshape(-1, *mask.shape[-2:])
    colour = np.median(pixels[:, ::4, ::4].reshape(-1, 3), axis=0)
    (_, height, width, _), (across, down) = pixels.shape, visual.extent
    for index, frame in enumerate(pixels):
        if visual.cells is not None:
            x1, y1, x2, y2 = visual.cells.tiles[index]
        else:
            x1, y1, x2, y2 = visual.views[index if visual.kind == "image" else 0].rect
        rows = (y1 + (np.arange(height) + 0.5) / height * (y2 - y1)) / down * steps.shape[1]
        cols = (x1 + (np.arange(width) + 0.5) / width * (x2 - x1)) / across * steps.shape[2]
        # A border of false cells stands for any padding round the picture.
        chosen = np.pad(steps[index * len(steps) // len(pixels)], 1)
        lines = (np.clip(at + 1, 0, count - 1).astype(int) for at, count in zip((rows, cols), chosen.shape))
        frame[chosen[np.ix_(*lines)]] = colour
    return pixels


def _with_pixels(prompt: Prompt, pixels: Mapping[int, np.ndarray]) -> Prompt:
    spans = [
        replace(span, visual=replace(span.visual, pixels=pixels[media])) if media in pixels else span
        for media, span in enumerate(prompt.spans)
    ]
    return replace(prompt, spans=tuple(spans))
