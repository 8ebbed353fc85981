"""A measure against a setting, drawn with matplotlib and none of its global state."""

import io
import textwrap
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from statistics import fmean
from typing import Any

from matplotlib import font_manager, rc_context
from matplotlib.backends.backend_agg import RendererAgg
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from workbench.samples import data_dir
from workbench.viz.boxes import PALETTE

_INK, _MUTED, _RULE = "#1c2026", "#69707a", "#e4e6ea"
_MARKERS = "osD^vPX"  # tell the lines apart in grey print
_WIDTH, _DPI = 560, 100  # pixels
# In pixels: the legend's width without its margins, and what a column needs beside its text.
_LEGEND_WIDTH, _HANDLE_WIDTH = 530, 56
_LEGEND_SIZE = 9  # points
_LONGEST_LABEL = 200  # characters


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[tuple[float, Sequence[float]]]  # ascending x, each with one value per seed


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
) -> Figure:
    """The mean of each point, over a band or a bar from its least value to its greatest.

    `categories` are not joined by lines. A `unit` measure is shown from 0 to 1.
    """
    figure = Plot(figsize=(_WIDTH / _DPI, 3.5), dpi=_DPI, facecolor="white")
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.07)
    axes = figure.add_subplot(facecolor="white")
    handles = []
    for index, (line, rgb, marker) in enumerate(zip(series, cycle(PALETTE), cycle(_MARKERS))):
        color = "#{:02x}{:02x}{:02x}".format(*rgb)
        shift = (index - (len(series) - 1) / 2) * min(0.12, 0.6 / len(series)) if categories else 0
        xs = [x + shift for x, _ in line.points]
        means, lows, highs = ([f(values) for _, values in line.points] for f in (fmean, min, max))
        if categories:
            axes.vlines(xs, lows, highs, color=color, linewidth=1.4)
        else:
            axes.fill_between(xs, lows, highs, color=color, alpha=0.14, linewidth=0)
        style: dict[str, Any] = {"linewidth": 0 if categories else 1.8, "markersize": 8 if categories else 6}
        handles += axes.plot(xs, means, color=color, marker=marker, markeredgecolor="white", **style)

    if unit:
        axes.set_ylim(-0.04, 1.04)
    if categories:
        axes.set_xlim(-0.5, len(ticks) - 0.5)
    elif min(ticks) > 0 and max(ticks) >= 4 * min(ticks) and not _evenly_spaced(sorted(ticks)):
        axes.set_xscale("log")
    width = max(8, 66 // len(ticks))
    if categories or len(ticks) <= 9:
        names = [textwrap.fill(text, width, max_lines=4, placeholder="…") for text in ticks.values()]
        axes.set_xticks(list(ticks), names, **_lettering(names, 9))
        axes.minorticks_off()
    x_label = "\n".join(_wrapped(x_label, 10, 4 * _DPI))
    axes.set_xlabel(x_label, labelpad=6, **_lettering([x_label], 10))
    y_label = "\n".join(_wrapped(y_label, 10, 2.4 * _DPI))
    axes.set_ylabel(y_label, labelpad=6, **_lettering([y_label], 10))
    axes.set_title(caption, loc="right", fontsize=8.5, color=_MUTED)
    axes.tick_params(color=_MUTED, labelcolor=_INK, labelsize=9, length=3)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", color=_RULE, linewidth=0.8)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_MUTED)
    if any(line.label for line in series):
        _add_legend(figure, handles, [line.label for line in series])
    return figure


def as_picture(figure: Figure) -> Image.Image:
    figure.savefig(file := io.BytesIO(), format="png", dpi=200)
    return Image.open(file)


def _add_legend(figure: Figure, handles: list[Any], labels: Sequence[str]) -> None:
    """Above the plot, in as many columns as fit. The figure grows by the legend's height."""
    wrapped = [_wrapped(label, _LEGEND_SIZE, _LEGEND_WIDTH - _HANDLE_WIDTH) for label in labels]
    widest = max(_width(line, _LEGEND_SIZE) for lines in wrapped for line in lines)
    columns = max(1, min(int(_LEGEND_WIDTH / (widest + _HANDLE_WIDTH)), 4))
    # Labels are set afterwards, since matplotlib leaves out one that starts with an underscore.
    legend = figure.legend(
        handles, [" "] * len(labels), loc="outside upper left", ncols=columns, frameon=False,
        fontsize=_LEGEND_SIZE, handlelength=2, handletextpad=0.8, columnspacing=1.5,
    )  # fmt: skip
    for text, lines in zip(legend.get_texts(), wrapped):
        text.set(text="\n".join(lines), **_lettering(lines, _LEGEND_SIZE))
    figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / _DPI)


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
    font = Text(**_lettering([line], size)).get_fontproperties()
    return RendererAgg(1, 1, _DPI).get_text_width_height_descent(line, font, ismath=False)[0]


def _lettering(texts: Sequence[str], size: float) -> dict[str, Any]:
    """A prompt's dollar signs are not mathematics, and matplotlib's own font has no Chinese."""
    style: dict[str, Any] = {"parse_math": False, "usetex": False, "color": _INK, "fontsize": size}
    if any(ord(character) >= 0x2E80 for text in texts for character in text):
        font = font_manager.FontProperties(fname=data_dir() / "fonts" / "wqy-microhei.ttc", size=size)
        style["fontproperties"] = font
    return style


def _evenly_spaced(values: Sequence[float]) -> bool:
    gaps = [high - low for low, high in pairwise(values)]
    return len(gaps) > 1 and max(gaps) < 1.5 * min(gaps)
