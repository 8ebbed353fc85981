"""What attention maps and saliency maps have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image
from torch import Tensor

from workbench.errors import InputError
from workbench.inspect.attention.faithfulness import FRACTIONS, Faithfulness, faithfulness
from workbench.inspect.overlay import draw_maps, plot_map
from workbench.runtime.run import Run
from workbench.viz import html

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


class PictureMap:
    """A grid over each of a run's pictures. Subclasses are dataclasses that have these fields."""

    grids: list[Tensor]
    method: str
    sinks: list[int]
    _run: Run
    _media: Sequence[int]
    _explains: Sequence[int]
    _caption: str

    @property
    def grid(self) -> Tensor:
        if not self.grids:
            raise InputError("The prompt has no picture, so there is no grid: use weights.")
        return self.grids[0]

    def draw(self) -> Image.Image:
        """The map over the original, or a sheet of pictures and steps on one scale. Sinks get a cross."""
        # Where the method has not discounted sinks, they would drown the other cells.
        return draw_maps(self._run, self._by_media(), self.sinks, hide_sinks=self.method == "raw")

    def plot(self, ax: Axes | None = None, *, media: int | None = None, frame: int = 0) -> Figure:
        """One picture or time step as a matplotlib figure, with a colour bar in the units of `grids`."""
        label = "Attention weight" if self.method == "raw" else f"{type(self).__name__} ({self.method})"
        return plot_map(self._run, self._by_media(), media, frame, label, ax)

    def faithfulness(
        self, fractions: Sequence[float] = FRACTIONS, *, controls: int = 3, seed: int = 0
    ) -> Faithfulness:
        """Erase the map's highest cells, and as many elsewhere, and see what is left of the answer."""
        return faithfulness(self._run, self._by_media(), self._explains, fractions, controls, seed)

    def __repr__(self) -> str:
        return self._caption

    def _repr_html_(self) -> str:
        return html.fragment(html.figure(self.draw(), repr(self)) if self.grids else repr(self))

    def _by_media(self) -> dict[int, np.ndarray]:
        return {media: grid.numpy() for media, grid in zip(self._media, self.grids)}
