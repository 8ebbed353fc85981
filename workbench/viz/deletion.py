"""The plot of a deletion curve against its controls."""

import io

import numpy as np
from PIL import Image


def draw_deletion(fractions: np.ndarray, ours: np.ndarray, random: np.ndarray) -> Image.Image:
    """`fractions` and `ours` are [steps]; `random` is [controls, steps]."""
    # A bare Figure leaves pyplot's state, and the notebook's backend, alone.
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(5.2, 3.2), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.fill_between(fractions, random.min(0), random.max(0), color="#505a6e", alpha=0.15, linewidth=0)
    axes.plot(fractions, ours, "o-", color="#cc4400", label="The map's highest cells", zorder=3)
    axes.plot(fractions, random.mean(0), "s--", color="#505a6e", label="Random regions: mean and range")
    axes.set(xlabel="Part of the picture erased", ylabel="Probability of the answer", ylim=(-0.04, 1.04))
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize=9)
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return Image.open(file).convert("RGB")
