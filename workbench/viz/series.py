"""Line plots for inspection. They use no pyplot, so they leave a notebook's own figures alone."""

import io
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from PIL import Image

from workbench.samples import data_dir
from workbench.viz.effects import LEAST_NATS

_BLUE, _GREY, _RED = "#0066dd", "#7b8494", "#cc4400"
_SHORT = {"vision output": "out", "embeddings": "emb"}


def draw_errors(
    names: Sequence[str],
    series: Mapping[str, Sequence[float]],
    limits: Sequence[float] = (),
    marked: str | None = None,
) -> Image.Image:
    """Up to two series of relative errors on a log scale. Exact zeros lie on its floor, labelled 0."""
    axes, places = _axes(), np.arange(len(names))
    every = np.concatenate([*map(np.asarray, series.values()), limits])
    shown = every[(every > 0) & np.isfinite(every)]
    low, high = (np.floor(np.log10(shown.min())) - 1, np.log10(shown.max())) if len(shown) else (-8, -1)
    axes.set_yscale("symlog", linthresh=10.0**low, linscale=0.4)
    for (label, values), color, order in zip(series.items(), (_BLUE, _GREY), (3, 2)):
        capped = np.minimum(values, 10 ** (high + 0.4))
        axes.plot(places, capped, "o-", color=color, label=label, ms=3, lw=1.2, zorder=order, clip_on=False)
    if len(limits):
        axes.step(places, limits, where="mid", color=_RED, ls="--", lw=1, label="limit on what is added")
    if marked in names:
        axes.axvspan(names.index(marked) - 0.5, names.index(marked) + 0.5, color=_RED, alpha=0.15, lw=0)
    axes.set(
        ylim=(0, 10 ** (high + 0.5)), xlim=(-0.7, len(names) - 0.3), ylabel="relative error, worst token"
    )

    ticks: dict[int, str] = {}
    every_nth, start = max(1, round(len(names) / 16)), 0
    for stem, group in groupby(names, key=lambda name: name.rstrip("0123456789")):
        members = list(group)
        if stem != members[0]:
            ticks |= {start + n: members[n].split()[-1] for n in range(0, len(members), every_nth)}
            middle = (start + (len(members) - 1) / 2, 0)
            axes.annotate(
                stem, middle, (0, -30), ("data", "axes fraction"), "offset points", ha="center", color=_GREY
            )
        else:
            axes.annotate(
                _SHORT.get(stem, stem), (start, 0), (0, -6), ("data", "axes fraction"), "offset points",
                ha="center", va="top", rotation=90, color=_GREY, size=8,
            )  # fmt: skip
        start += len(members)
    axes.set_xticks(list(ticks), list(ticks.values()))
    return _picture(axes)


def draw_scan(places: Sequence[int], values: Sequence[float], baseline: float, title: str) -> Image.Image:
    """A log-probability for each edited layer, against its value with no edit."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.ticker import MaxNLocator

    axes = _axes()
    axes.plot(places, values, "o-", color=_BLUE, ms=4, lw=1.4, label="edited")
    axes.axhline(baseline, color=_GREY, ls="--", lw=1, label="not edited")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    low, high = axes.get_ylim()
    if high - low < LEAST_NATS:
        high = min((low + high + LEAST_NATS) / 2, 0.05 * LEAST_NATS)  # no log-probability is above 0
        axes.set_ylim(high - LEAST_NATS, high)
    axes.set(xlabel="layer", ylabel="log-probability")
    font = FontProperties(fname=data_dir() / "fonts" / "wqy-microhei.ttc", size=11)
    axes.set_title(title, loc="left", fontproperties=font, parse_math=False)
    return _picture(axes)


def draw_deletion(fractions: np.ndarray, ours: np.ndarray, random: np.ndarray) -> Image.Image:
    """A deletion curve, [steps], against its `random` controls, [controls, steps]."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(5.2, 3.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.fill_between(fractions, random.min(0), random.max(0), color="#505a6e", alpha=0.15, linewidth=0)
    axes.plot(fractions, ours, "o-", color=_RED, label="The map's highest cells", zorder=3)
    axes.plot(fractions, random.mean(0), "s--", color="#505a6e", label="Random regions: mean and range")
    axes.set(xlabel="Part of the picture erased", ylabel="Probability of the answer", ylim=(-0.04, 1.04))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    return _rendered(figure)


def _axes() -> Any:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(8, 3.4), dpi=120, layout="constrained", facecolor="white").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", color="#e4e7ec")
    return axes


def _picture(axes: Any) -> Image.Image:
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)
    return _rendered(axes.figure)


def _rendered(figure: Any) -> Image.Image:
    figure.savefig(file := io.BytesIO(), format="png")
    return Image.open(file).convert("RGB")
