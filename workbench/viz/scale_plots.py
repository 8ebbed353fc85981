"""Maps, tables and bars whose colours have a scale in real units, drawn with matplotlib."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import PolyCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from PIL import Image

from workbench.viz.canvas import rgb_copy
from workbench.viz.plots import axes_to_draw_on, lettering

_SIZE = 8  # points
_OPACITY = 0.72  # of colours over a picture, and of their colour bar
_PICTURE_SIDE = 1024
_LONGEST_LABEL = 18  # characters


def map_plot(
    picture: Image.Image,
    size: tuple[int, int],
    grid: np.ndarray,
    extent: tuple[float, float],
    limits: tuple[float, float],
    label: str,
    ax: Axes | None,
) -> Figure:
    """`grid`, [rows, cols], covers `extent` of a picture whose original has this `size`, both in pixels."""
    axes, (rows, cols) = _over_picture(picture, size, ax), grid.shape
    edges = np.linspace(0, extent[0], cols + 1), np.linspace(0, extent[1], rows + 1)
    scale = _scale(np.array(limits), signed=limits[0] < 0)
    return _with_colour_bar(axes, axes.pcolormesh(*edges, grid, alpha=_OPACITY, **scale), label)


def box_plot(
    picture: Image.Image,
    size: tuple[int, int],
    boxes: Sequence[Sequence[float]],
    effects: np.ndarray,
    label: str,
    ax: Axes | None,
) -> Figure:
    """Each box on the picture, filled with the colour of its signed effect."""
    axes = _over_picture(picture, size, ax)
    corners = [[(x1, y1), (x2, y1), (x2, y2), (x1, y2)] for x1, y1, x2, y2 in boxes]
    filled = PolyCollection(
        corners, array=effects, alpha=_OPACITY, edgecolors="grey", linewidths=0.4, **_scale(effects, True)
    )
    axes.add_collection(filled, autolim=False)
    return _with_colour_bar(axes, filled, label)


def table_plot(
    values: np.ndarray,
    layers: Sequence[int],
    columns: Sequence[str],
    x_label: str,
    label: str,
    ax: Axes | None,
    *,
    signed: bool,
    words: Sequence[Sequence[str]] | None = None,
) -> Figure:
    """`values` is [layers, columns], with the first layer lowest. `words` are written if they fit."""
    axes = axes_to_draw_on(ax)
    scale = _scale(values if signed else np.array([0, 1]), signed)
    mesh = axes.pcolormesh(
        np.arange(len(columns) + 1) - 0.5, np.arange(len(layers) + 1) - 0.5, values, **scale
    )
    _label_columns(axes, columns, x_label)
    width, height = _points(axes)
    shown = range(0, len(layers), int(len(layers) * 1.5 * _SIZE / height) + 1)
    axes.set_yticks(shown, [str(layers[row]) for row in shown])
    axes.set_ylabel("Layer", **lettering([], _SIZE + 1))
    size = min(_SIZE, 0.9 * height / len(layers))
    letters = int(0.85 * width / len(columns) / (0.62 * size))
    if words is not None and size >= 4.5 and letters >= 4:
        for (row, column), value in np.ndenumerate(values):
            word = _shortened(words[row][column], letters)
            style = lettering([word], size)
            style["color"] = "black" if value > 0.6 else "white"
            axes.text(column, row, word, ha="center", va="center_baseline", **style)
    return _with_colour_bar(axes, mesh, label)


def bar_plot(
    effects: np.ndarray, columns: Sequence[str], x_label: str, label: str, ax: Axes | None
) -> Figure:
    """A bar for each signed effect."""
    axes = axes_to_draw_on(ax)
    axes.bar(range(len(columns)), effects, color=colormaps["RdBu"](np.where(effects < 0, 0.15, 0.85)))
    axes.axhline(0, color="grey", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_ylabel(label, **lettering([label], _SIZE + 1))
    _label_columns(axes, columns, x_label)
    return cast(Figure, axes.figure.figure)


def _scale(values: np.ndarray, signed: bool) -> dict[str, Any]:
    """From zero, or if `signed` with white at zero and the same reach on both sides."""
    top = float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0
    return {"cmap": "RdBu" if signed else "viridis", "norm": Normalize(-top if signed else 0, top)}


def _over_picture(picture: Image.Image, size: tuple[int, int], ax: Axes | None) -> Axes:
    """In grey, so that an object's colour is not taken for a value. Coordinates are the original's pixels."""
    axes, grey = axes_to_draw_on(ax), rgb_copy(picture).convert("L")
    grey.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    axes.imshow(np.asarray(grey), cmap="gray", vmin=0, vmax=255, extent=(0, size[0], size[1], 0))
    axes.set(xlim=(0, size[0]), ylim=(size[1], 0), xticks=[], yticks=[])
    if ax is None:
        cast(Figure, axes.figure).set_layout_engine("compressed")  # which fits the bar to the picture
    return axes


def _with_colour_bar(axes: Axes, colours: ScalarMappable, label: str) -> Figure:
    bar = axes.figure.colorbar(colours, ax=axes, fraction=0.05, pad=0.03)
    assert bar.solids is not None
    bar.solids.set_rasterized(False)
    if bar.solids.get_alpha() is None:
        bar.solids.set_edgecolor("face")  # or PDF viewers show seams
    bar.set_label(label, **lettering([label], _SIZE + 1))
    bar.ax.tick_params(labelsize=_SIZE)
    return cast(Figure, axes.figure.figure)


def _label_columns(axes: Axes, columns: Sequence[str], x_label: str) -> None:
    """Numbers stay upright and thin out. Words that do not fit side by side are turned."""
    names, (width, _) = [_shortened(name, _LONGEST_LABEL) for name in columns], _points(axes)
    needed = (max(map(len, names)) + 1) * 0.62 * _SIZE
    turned = needed * len(names) > width and not all(name.isdigit() for name in names)
    step = int((1.2 * _SIZE if turned else needed) * len(names) / width) + 1
    axes.set_xticks(
        range(0, len(names), step), names[::step], rotation=90 * turned, **lettering(names, _SIZE)
    )
    axes.set_xlabel(x_label, **lettering([x_label], _SIZE + 1))
    axes.tick_params(labelsize=_SIZE, length=2)


def _points(axes: Axes) -> tuple[float, float]:
    return axes.bbox.width * 72 / axes.figure.dpi, axes.bbox.height * 72 / axes.figure.dpi


def _shortened(text: str, letters: int) -> str:
    return text if len(text) <= letters else f"{text[: letters - 1]}…"
