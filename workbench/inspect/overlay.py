"""Maps drawn over a run's pictures and time steps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from workbench.checks import check_int
from workbench.errors import InputError
from workbench.inspect.layout import backdrops, layout_of
from workbench.inspect.selection import select_media
from workbench.prompt import Visual
from workbench.runtime.run import Run
from workbench.viz import contact_sheet, draw_heat

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Pictures on a sheet are shrunk to this first, since a sheet shows none larger.
_SHEET_SIDE = 800


def draw_maps(
    run: Run,
    grids: Mapping[int, np.ndarray],
    sinks: Sequence[int] = (),
    hide_sinks: bool = False,
    only: tuple[int, int] | None = None,
) -> Image.Image:
    """Each picture's grid, by its index. All share one scale, so that they can be compared.

    `only` is the one picture and time step to draw, at the size that it would have on a sheet.
    """
    if not grids:
        raise InputError("The prompt has no picture, so there is nothing to draw on: use weights.")
    steps = {media: grid.reshape(-1, *grid.shape[-2:]) for media, grid in grids.items()}
    covered, crossed = {}, {}
    for media, grid in steps.items():
        covered[media], crossed[media] = sink_cells(run, media, grid.shape, sinks)
    if hide_sinks and not all(mask.all() for mask in covered.values()):
        floor = min(grid.min() for grid in steps.values())
        steps = {media: np.where(covered[media], floor, grid) for media, grid in steps.items()}
    limits = min(float(g.min()) for g in steps.values()), max(float(g.max()) for g in steps.values())

    def overlay(media: int, step: int, picture: Image.Image) -> Image.Image:
        extent = extent_on(picture, run.prompt.spans[media].visual)
        crosses = [(row, col) for row, col in np.argwhere(crossed[media][step]).tolist()]
        return draw_heat(picture, steps[media][step], extent, crosses, limits)

    if only is not None:
        return overlay(*only, shrunk(backdrops(run.prompt.spans[only[0]].visual)[only[1]], _SHEET_SIDE))
    alone = sum(map(len, steps.values())) == 1
    overlays, captions = [], []
    for media in steps:
        visual = run.prompt.spans[media].visual
        for step, picture in enumerate(backdrops(visual)):
            overlays.append(overlay(media, step, picture if alone else shrunk(picture, _SHEET_SIDE)))
        captions += step_names(visual, f"{visual.kind} {media}" if len(steps) > 1 else "")
    return overlays[0] if alone else contact_sheet(overlays, captions)


def sink_cells(
    run: Run, media: int, shape: Sequence[int], sinks: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """Two masks over one picture's grid [time steps, rows, cols]: what its sinks cover, and their crosses."""
    covered, crossed, span = np.zeros(shape, bool), np.zeros(shape, bool), run.prompt.spans[media]
    if (own := np.isin(span.indices, sinks)).any():
        boxes, steps = layout_of(run)._cells(span.visual)
        own &= ~np.isnan(boxes[:, 0])  # the end of a row of tokens lies nowhere
        sides = np.array(shape[:0:-1])
        for step, box in zip(steps[own], boxes[own] * np.tile(sides / span.visual.extent, 2)):
            x1, y1, x2, y2 = box.round().clip(0).astype(int)
            col, row = ((box[:2] + box[2:]) / 2).round(6).clip(0, sides - 1).astype(int)
            covered[step, y1:y2, x1:x2] = crossed[step, row, col] = True
    return covered | crossed, crossed


def plot_map(
    run: Run, grids: Mapping[int, np.ndarray], media: int | None, frame: int, label: str, ax: Axes | None
) -> Figure:
    """One time step of one of the grids, on the scale of them all."""
    from workbench.viz.scale_plots import map_plot

    media = select_media(run.prompt, next(iter(grids), 0) if media is None else media)
    if media not in grids:
        raise InputError(f"media={media}, but this map covers only {list(grids)}: leave media out.")
    visual, steps = run.prompt.spans[media].visual, grids[media].reshape(-1, *grids[media].shape[-2:])
    frame = check_int("frame", frame, -len(steps), len(steps) - 1)
    limits = min(float(g.min()) for g in grids.values()), max(float(g.max()) for g in grids.values())
    return map_plot(
        backdrops(visual)[frame], visual.source_size, steps[frame], visual.extent, limits, label, ax
    )


def extent_on(picture: Image.Image, visual: Visual) -> tuple[float, float]:
    """What the grid covers, in the pixels of a resized copy of the visual."""
    (width, height), (source_width, source_height) = visual.extent, visual.source_size
    return width * picture.width / source_width, height * picture.height / source_height


def shrunk(picture: Image.Image, side: int) -> Image.Image:
    zoom = side / max(picture.size)
    if zoom >= 1:
        return picture
    return picture.resize((max(1, round(picture.width * zoom)), max(1, round(picture.height * zoom))))


def step_names(visual: Visual, prefix: str = "") -> list[str]:
    if visual.kind == "image":
        return [prefix]
    count = visual.views[0].frames
    if visual.timestamps is None:
        names = [f"step {step}" for step in range(count)]
    else:
        names = [f"{time:.2f} s" for time in visual.timestamps[:: -(-len(visual.pixels) // count)]]
    return [f"{prefix}, {name}" if prefix else name for name in names]
