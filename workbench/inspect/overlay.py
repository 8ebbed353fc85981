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
    run: Run, grids: Mapping[int, np.ndarray], sinks: Sequence[int] = (), hide_sinks: bool = False
) -> Image.Image:
    """Each picture's grid, by its index. All share one scale, so that they can be compared."""
    if not grids:
        raise InputError("The prompt has no picture, so there is nothing to draw on: use weights.")
    steps = {media: grid.reshape(-1, *grid.shape[-2:]) for media, grid in grids.items()}
    covered = {media: np.zeros(grid.shape, bool) for media, grid in steps.items()}
    crossed = {media: np.zeros(grid.shape, bool) for media, grid in steps.items()}
    layout = layout_of(run)
    for token in sinks:
        (media, step), box = layout.locate(token), np.array(layout.box(token))
        scale = np.array(steps[media].shape[:0:-1]) / run.prompt.spans[media].visual.extent
        x1, y1, x2, y2 = np.round(box * np.tile(scale, 2)).astype(int)
        covered[media][step, y1:y2, x1:x2] = crossed[media][step, (y1 + y2) // 2, (x1 + x2) // 2] = True
    if hide_sinks and not all(mask.all() for mask in covered.values()):
        floor = min(grid.min() for grid in steps.values())
        steps = {media: np.where(covered[media], floor, grid) for media, grid in steps.items()}
    limits = min(float(g.min()) for g in steps.values()), max(float(g.max()) for g in steps.values())

    alone = sum(map(len, steps.values())) == 1
    overlays, captions = [], []
    for media, grid in steps.items():
        visual = run.prompt.spans[media].visual
        for picture, cells, marks in zip(backdrops(visual), grid, crossed[media]):
            picture = picture if alone else shrunk(picture, _SHEET_SIDE)
            crosses = [(row, col) for row, col in np.argwhere(marks).tolist()]
            overlays.append(draw_heat(picture, cells, extent_on(picture, visual), crosses, limits))
        captions += step_names(visual, f"{visual.kind} {media}" if len(steps) > 1 else "")
    return overlays[0] if alone else contact_sheet(overlays, captions)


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
