"""Where the model looked when it wrote part of its answer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from workbench.checks import check_names
from workbench.errors import InputError
from workbench.inspect.layout import backdrops, to_grid
from workbench.inspect.selection import Selection, select
from workbench.prompt import Span
from workbench.runtime.answer import Spelling
from workbench.runtime.run import Run
from workbench.taps import Capture
from workbench.viz import contact_sheet, draw_heat, html


@dataclass(frozen=True, repr=False)
class Attention:
    text: str
    weights: Tensor  # float32 [layers, heads, keys]
    grids: list[Tensor]  # per picture [rows, cols]; per video [time steps, rows, cols]
    image_share: float
    _spans: tuple[Span, ...]

    @property
    def grid(self) -> Tensor:
        if not self.grids:
            raise InputError("The prompt has no picture, so there is no grid: use weights.")
        return self.grids[0]

    def draw(self) -> Image.Image:
        overlays = []
        for span, grid in zip(self._spans, self.grids or [self.grid]):
            for backdrop, cells in zip(backdrops(span.visual), grid.reshape(-1, *grid.shape[-2:])):
                scale = backdrop.width / span.visual.source_size[0]
                width, height = span.visual.extent
                overlays.append(draw_heat(backdrop, cells.numpy(), (width * scale, height * scale)))
        return overlays[0] if len(overlays) == 1 else contact_sheet(overlays)

    def __repr__(self) -> str:
        return f"Attention for {self.text!r}: {self.image_share:.0%} on pictures"

    def _repr_html_(self) -> str:
        return html.fragment(html.figure(self.draw(), repr(self)) if self.grids else repr(self))


def attention(
    run: Run, which: str | int | slice | None, layers: Selection, heads: Selection, method: str
) -> Attention:
    check_names("attention method", [method], ["raw"])
    spec, spelling = run.runtime.family.spec, Spelling(run.runtime.tokenizer, run.answer_ids)
    tokens = spelling.select(which)
    chosen_layers, chosen_heads = select("layers", layers, spec.layers), select("heads", heads, spec.heads)
    queries = np.array(tokens) + len(run.prompt) - 1
    capture = Capture(site="pattern", layers=frozenset(chosen_layers), tokens=queries, pool="mean")
    [replayed] = run.runtime.engine.run([run.replay([capture], read_until=int(queries[-1]) + 1)])
    weights = torch.stack(
        [replayed.recordings[capture].values[layer][chosen_heads] for layer in chosen_layers]
    )
    mean, spans = weights.mean((0, 1)).numpy(), run.prompt.spans
    grids = [torch.from_numpy(to_grid(span.visual, mean[span.indices])) for span in spans]
    text = "".join(spelling.pieces[token] for token in tokens)
    return Attention(text, weights, grids, sum(float(grid.sum()) for grid in grids), spans)
