"""A measure against a setting, drawn with matplotlib and none of its global state."""

import io
import math
import textwrap
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from statistics import fmean
from typing import Any, cast

from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from workbench.errors import InputError
from workbench.samples import data_dir
from workbench.viz.boxes import PALETTE

_INK, _MUTED, _RULE = "#1c2026", "#69707a", "#e4e6ea"
_MARKERS = "osD^vPX"  # tell the lines apart in grey print
_WIDTH, _DPI = 5.6, 100  # inches, and pixels to the inch
_HANDLE_WIDTH = 6.25  # the pixels that a legend's column needs beside its text, for each point of type size
_LONGEST_LABEL = 200  # characters


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[tuple[float, Sequence[float]]]  # ascending x, each with the values to average
    intervals: Sequence[tuple[float, float]] = ()  # for each point, its low and high end, or NaN


class Plot(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

    def savefig(self, fname: Any, **options: Any) -> None:
        """Embed TrueType in PDF and PostScript. Many publishers refuse matplotlib's default, Type 3."""
        # PdfPages writes its fonts when it is closed, and they must be of the type that its pages assumed.
        with rc_context({} if isinstance(fname, PdfPages) else {"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(fname, **options)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        self.savefig(file := io.BytesIO(), format="png", dpi=200)
        return file.getvalue(), {"width": round(self.get_figwidth() * 100)}


def line_plot(
    series: Sequence[Series],
    ticks: Mapping[float, str],
    x_label: str,
    y_label: str,
    caption: str = "",
    *,
    categories: bool = False,
    unit: bool = False,
    axes: Axes | None = None,
    width: float | None = None,
) -> Figure:
    """The mean of each point, with a bar for its interval, on `axes` or on a new figure `width` inches wide.

    `categories` are not joined by lines. A `unit` measure is shown from 0 to 1.
    """
    own = axes is None
    axes = axes_to_draw_on(axes, width)
    figure = cast(Figure, axes.figure.figure)  # the whole figure, if the axes are in a subfigure
    inches = figure.get_figwidth() if own else 1.25 * axes.bbox.width / figure.dpi
    size = 9 if inches > 4.5 else 7.5  # points: at a column's width, about that of a paper's captions
    handles = []
    for index, (line, rgb, marker) in enumerate(zip(series, cycle(PALETTE), cycle(_MARKERS))):
        color = "#{:02x}{:02x}{:02x}".format(*rgb)
        shift = (index - (len(series) - 1) / 2) * min(0.12, 0.6 / len(series)) if categories else 0
        xs = [x + shift for x, _ in line.points]
        means = [fmean(values) for _, values in line.points]
        if line.intervals:
            axes.vlines(xs, *zip(*line.intervals), color=color, linewidth=1.2, alpha=0.75)
        style: dict[str, Any] = {"linewidth": 0 if categories else size / 5, "markersize": size * 0.7}
        handles += axes.plot(xs, means, color=color, marker=marker, markeredgecolor="white", **style)

    if unit:
        axes.set_ylim(-0.04, 1.04)
    if categories:
        axes.set_xlim(-0.5, len(ticks) - 0.5)
    elif min(ticks) > 0 and max(ticks) >= 4 * min(ticks) and not _evenly_spaced(sorted(ticks)):
        axes.set_xscale("log")
    if categories or len(ticks) <= 9:
        ticks = ticks if categories else _spaced_ticks(axes, ticks, 0.75 * inches * _DPI, size)
        letters = max(8, round(106 * inches / size) // len(ticks))
        names = [textwrap.fill(text, letters, max_lines=4, placeholder="…") for text in ticks.values()]
        axes.set_xticks(list(ticks), names, **lettering(names, size))
        axes.minorticks_off()
    x_label = "\n".join(_wrapped(x_label, size + 1, 0.72 * inches * _DPI))
    axes.set_xlabel(x_label, labelpad=size / 1.5, **lettering([x_label], size + 1))
    y_label = "\n".join(_wrapped(y_label, size + 1, max(1.6, 0.43 * inches) * _DPI))
    axes.set_ylabel(y_label, labelpad=size / 1.5, **lettering([y_label], size + 1))
    axes.set_title(caption, loc="right", fontsize=size - 0.5, color=_MUTED)
    axes.tick_params(color=_MUTED, labelcolor=_INK, labelsize=size, length=3)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", color=_RULE, linewidth=0.8)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_MUTED)
    if any(line.label for line in series):
        _add_legend(figure if own else axes, handles, [line.label for line in series], inches, size)
    return figure


def as_picture(figure: Figure) -> Image.Image:
    figure.savefig(file := io.BytesIO(), format="png", dpi=200)
    return Image.open(file)


def axes_to_draw_on(axes: Axes | None, width: float | None = None) -> Axes:
    return _new_axes(width) if axes is None else _checked(axes, width)


def _new_axes(width: float | None) -> Axes:
    width = _WIDTH if width is None else width
    if not isinstance(width, int | float) or not 2 <= width <= 20:
        raise InputError(f"width={width!r}: give inches from 2 to 20. A paper's column is about 3.25.")
    figure = Plot(figsize=(width, max(2.3, width * 0.625)), dpi=_DPI, facecolor="white")
    figure.set_layout_engine("constrained", w_pad=width / 56, h_pad=width / 80)
    return figure.add_subplot(facecolor="white")


def _checked(axes: Any, width: float | None) -> Axes:
    if not isinstance(axes, Axes):
        raise InputError(f"ax is a {type(axes).__name__}: give one matplotlib Axes.")
    if width is not None:
        raise InputError("Both ax and width were given: set the width on the figure that ax belongs to.")
    return axes


def _spaced_ticks(axes: Axes, ticks: Mapping[float, str], pixels: float, size: float) -> dict[float, str]:
    """Without those whose label would run into the one before. The axis is about `pixels` long."""
    scale = math.log if axes.get_xscale() == "log" else float
    span, kept, end = scale(max(ticks)) - scale(min(ticks)) or 1, {}, -math.inf
    for at, text in sorted(ticks.items()):
        centre, half = scale(at) / span * pixels, _width(text, size) / 2 + 2
        if centre - half >= end:
            kept[at], end = text, centre + half
    return kept


def _add_legend(
    owner: Figure | Axes, handles: list[Any], labels: Sequence[str], inches: float, size: float
) -> None:
    """A figure's goes above the plot, in as many columns as fit, and the figure grows by its height."""
    above = isinstance(owner, Figure)
    room, handle = inches * _DPI * (0.945 if above else 0.75), _HANDLE_WIDTH * size
    wrapped = [_wrapped(label, size, room - handle) for label in labels]
    widest = max(_width(line, size) for lines in wrapped for line in lines)
    columns = max(1, min(int(room / (widest + handle)), 4))
    place: dict[str, Any] = {"loc": "outside upper left", "ncols": columns} if above else {}
    # Labels are set afterwards, since matplotlib leaves out one that starts with an underscore.
    legend = owner.legend(
        handles, [" "] * len(labels), frameon=False,
        fontsize=size, handlelength=2, handletextpad=0.8, columnspacing=1.5, **place,
    )  # fmt: skip
    for text, lines in zip(legend.get_texts(), wrapped):
        text.set(text="\n".join(lines), **lettering(lines, size))
    if isinstance(owner, Figure):
        owner.set_figheight(owner.get_figheight() + legend.get_window_extent().height / _DPI)


def _wrapped(label: str, size: float, width: float) -> list[str]:
    """Lines of at most `width` pixels.

    A long label loses its middle, because prompts often share their start and the settings come last.
    """
    rest, lines = " ".join(label.split()), list[str]()
    if len(rest) > _LONGEST_LABEL:
        rest = f"{rest[: _LONGEST_LABEL // 2]}…{rest[-_LONGEST_LABEL // 2 :]}"
    while _width(rest, size) > width:
        fits = max(1, bisect_right(range(1, len(rest)), width, key=lambda end: _width(rest[:end], size)))
        space = rest.rfind(" ", 0, fits + 1)
        end = space if space > 0 else fits
        lines.append(rest[:end])
        rest = rest[end:].lstrip()
    return [*lines, rest]


def _width(line: str, size: float) -> float:
    """In pixels, in the font that will draw it."""
    font = Text(**lettering([line], size)).get_fontproperties()
    return RendererAgg(1, 1, _DPI).get_text_width_height_descent(line, font, ismath=False)[0]


def lettering(texts: Sequence[str], size: float) -> dict[str, Any]:
    """A prompt's dollar signs are not mathematics, and matplotlib's own font has no Chinese."""
    style: dict[str, Any] = {"parse_math": False, "usetex": False, "color": _INK, "fontsize": size}
    if any(ord(character) >= 0x2E80 for text in texts for character in text):
        font = font_manager.FontProperties(fname=data_dir() / "fonts" / "wqy-microhei.ttc", size=size)
        style["fontproperties"] = font
    return style


def _evenly_spaced(values: Sequence[float]) -> bool:
    gaps = [high - low for low, high in pairwise(values)]
    return len(gaps) > 1 and max(gaps) < 1.5 * min(gaps)
