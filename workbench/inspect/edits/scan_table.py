"""What a scan found, and its pictures."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from torch import Tensor

from workbench.grounding import Box
from workbench.inspect.layout import backdrops
from workbench.prompt import Visual
from workbench.viz import draw_boxes, html
from workbench.viz.canvas import one_line
from workbench.viz.effects import draw_effects
from workbench.viz.series import draw_scan

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class Scan:
    text: str  # what was scored
    places: list[Any]  # the last axis: layers, heads, places, or boxes in reading order
    logprobs: Tensor  # float32 [places], or [rows, cols] for a grid; with two axes, [layers] comes first
    baseline: float  # the score without the edit
    layers: list[int] | None  # if they were scanned
    against: str | None  # the answer whose logprob is subtracted from each score
    approximate: bool
    _axis: str  # what `places` holds: "layer", "head", "place", "region" or "cell"
    _labels: list[str]  # of `places`
    _visual: Visual | None  # for regions and cells

    @property
    def effect(self) -> Tensor:
        """How much each edit raised the score."""
        return self.logprobs - self.baseline

    def draw(self) -> Image.Image:
        """A curve over layers, a map of the effect over a grid, labelled boxes, or else `plot`'s figure."""
        if self._axis == "layer" and self.against is None:
            return draw_scan(
                self.places, self.logprobs.tolist(), self.baseline, one_line(repr(self.text), 12, 330)
            )
        if self._visual is None or self.layers is not None:
            from workbench.viz.plots import as_picture

            return as_picture(self.plot())
        picture = backdrops(self._visual)[0].resize(self._visual.source_size)
        if self.logprobs.ndim == 2:
            return draw_effects(picture, self.effect.numpy())
        return draw_boxes(
            picture, [Box(f"{float(x):+z.2f}", box) for x, box in zip(self.effect, self.places)]
        )

    def plot(self, ax: Axes | None = None) -> Figure:
        """The effect in nats, as a matplotlib figure. Red lowers the score and blue raises it."""
        from workbench.viz import scale_plots

        effect, name = self.effect.numpy(), self._axis.capitalize()
        score = "logprob" if self.against is None else "logit difference"
        label = f"{'Estimated change' if self.approximate else 'Change'} in {score} (nats)"
        if self._axis == "layer":
            return scale_plots.bar_plot(effect, self._labels, name, label, ax)
        if self.layers is not None:
            table, name = effect.reshape(len(self.layers), -1), name.replace("Cell", "Cell (row, column)")
            return scale_plots.table_plot(table, self.layers, self._labels, name, label, ax, signed=True)
        if self._visual is None:
            return scale_plots.bar_plot(effect, self._labels, name, label, ax)
        picture, size = backdrops(self._visual)[0], self._visual.source_size
        return scale_plots.box_plot(picture, size, self.places, effect.ravel(), label, ax)

    def __repr__(self) -> str:
        strongest = int(self.effect.abs().argmax())
        row, column = divmod(strongest, len(self.places))
        where = f"{self._axis} {self._labels[column]}"
        if self._visual is not None:
            where = str(tuple(np.round(self.places[column]).astype(int).tolist()))
        if self.layers is not None and self._axis != "layer":
            where = f"layer {self.layers[row]}, {where}"
        score = ": its log-probability"
        if self.against is not None:
            score = f" against {self.against!r}: the logit difference"
        return (
            f"{'Approximate scan' if self.approximate else 'Scan'} of {self.text!r}{score} is "
            f"{self.baseline:.2f}, and moves most at {where}, to {self.logprobs.flatten()[strongest]:.2f}"
        )

    def _repr_html_(self) -> str:
        return html.fragment(html.figure(self.draw(), repr(self)))
