"""A measure against a setting, drawn with matplotlib and none of its global state."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, pairwise
from statistics import fmean
from typing import Any

from matplotlib import font_manager
from matplotlib.figure import Figure
from PIL import Image

from workbench.samples import data_dir
from workbench.viz.boxes import PALETTE

_INK, _MUTED, _RULE = "#1c2026", "#69707a", "#e4e6ea"
_MARKERS = "osD^vPX"  # tell the lines apart in grey print


@dataclass(frozen=True)
class Series:
    label: str
    points: Sequence[tuple[float, Sequence[float]]]  # ascending x, each with one value per seed


class Plot(Figure):
    """A figure that a notebook shows even if pyplot was never imported."""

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
    labelled = [line for line in series if line.label]
    legend_columns = 1 if any(len(line.label) > 30 for line in labelled) else 2 + (len(labelled) == 3)
    height = 3.5 + 0.2 * -(-len(labelled) // legend_columns)
    figure = Plot(figsize=(5.6, height), dpi=100, facecolor="white")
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
    axes.set_xlabel(x_label, labelpad=6, **_lettering([x_label], 10))
    axes.set_ylabel(y_label, labelpad=6, **_lettering([y_label], 10))
    axes.set_title(caption, loc="right", fontsize=8.5, color=_MUTED)
    axes.tick_params(color=_MUTED, labelcolor=_INK, labelsize=9, length=3)
    axes.tick_params(axis="y", length=0)
    axes.grid(axis="y", color=_RULE, linewidth=0.8)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.spines["bottom"].set_color(_MUTED)
    if labelled:
        labels = [_shortened(line.label) for line in series]
        legend = figure.legend(
            handles, [" "] * len(labels), loc="outside upper left", ncols=legend_columns, frameon=False
        )
        for text, label in zip(legend.get_texts(), labels):
            text.set(text=label, **_lettering([label], 9))
    return figure


def as_picture(figure: Figure) -> Image.Image:
    figure.savefig(file := io.BytesIO(), format="png", dpi=200)
    return Image.open(file)


def _shortened(label: str) -> str:
    """From the middle, because prompts often share their start and the settings come last."""
    line = " ".join(label.split())
    return line if len(line) <= 72 else f"{line[:36]}…{line[-35:]}"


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
