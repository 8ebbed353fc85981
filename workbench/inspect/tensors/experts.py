"""Which experts a picture's tokens were sent to."""

from dataclasses import dataclass

from PIL import Image
from torch import Tensor

from workbench.errors import InputError
from workbench.inspect.layout import backdrops
from workbench.inspect.overlay import extent_on, step_names
from workbench.inspect.selection import Selection, is_several, select_media
from workbench.inspect.sites import layers_at
from workbench.inspect.tensors.activations import choose_rows, read
from workbench.prompt import Visual
from workbench.runtime.run import Run
from workbench.viz import contact_sheet, html
from workbench.viz.categories import COLORS, draw_categories


@dataclass(frozen=True, eq=False, repr=False)
class ExpertMap:
    """One layer's choices for each cell of a picture, with the likeliest expert first."""

    layer: int
    ids: Tensor  # int64 [*the picture's grid, experts per token]
    weights: Tensor  # float32, of the same shape; a cell's sum to one
    _visual: Visual

    def draw(self) -> Image.Image:
        """Each cell's first expert, written on the picture. The most common ones have colours."""
        visual, first = self._visual, self.ids[..., 0].numpy()
        colored = [expert for expert, _ in self._commonest()]
        sheet = [
            draw_categories(picture, cells, colored, extent_on(picture, visual))
            for picture, cells in zip(backdrops(visual), first.reshape(-1, *first.shape[-2:]))
        ]
        return sheet[0] if len(sheet) == 1 else contact_sheet(sheet, step_names(visual))

    def __repr__(self) -> str:
        shares = ", ".join(f"{expert} ({share:.0%})" for expert, share in self._commonest())
        return f"Experts at layer {self.layer}. The most common first choices are {shares}."

    def _repr_html_(self) -> str:
        return html.fragment(html.figure(self.draw(), repr(self), max_side=1600))

    def _commonest(self) -> list[tuple[int, float]]:
        counts = self.ids[..., 0].flatten().bincount()
        shares, experts = (counts / counts.sum()).sort(descending=True, stable=True)
        return [pair for pair in zip(experts.tolist(), shares.tolist()) if pair[1]][: len(COLORS)]


def expert_map(run: Run, layer: Selection, media: int) -> ExpertMap:
    family = run.runtime.family
    layers = layers_at(family, "router", layer)
    if is_several(layer):
        raise InputError(f"layer={layer!r}, but each layer has experts of its own: give one number.")
    assert family.spec.experts is not None
    media = select_media(run.prompt, media)
    rows = choose_rows(run, "router", None, None, media, spatial=True)
    probabilities = read(run, "router", layers, rows.ravel())[0].unflatten(0, rows.shape)
    ordered = probabilities.sort(descending=True, stable=True)  # as the router breaks ties
    weights, ids = (part[..., : family.spec.experts.per_token].clone() for part in ordered)
    return ExpertMap(layers[0], ids, weights / weights.sum(-1, keepdim=True), run.prompt.spans[media].visual)
