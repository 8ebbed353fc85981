"""Try one edit at each layer or region, and measure what it does to an answer."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from workbench.checks import check_int, check_names
from workbench.errors import InputError
from workbench.grounding import Box
from workbench.grounding.regions import bounds
from workbench.inspect.edits.interventions import Intervention, ablate, knockout
from workbench.inspect.edits.rerun import prepare
from workbench.inspect.layout import backdrops, cell_boxes
from workbench.inspect.selection import Selection, is_several, layer_or_layers, media_of, select, select_media
from workbench.inspect.selector import TextTokens, select_in_text
from workbench.inspect.tensors.score import encode_answer
from workbench.prompt import Visual
from workbench.runtime.answer import TokenOffsets
from workbench.runtime.run import Run
from workbench.viz import draw_boxes, html
from workbench.viz.canvas import one_line
from workbench.viz.effects import draw_effects
from workbench.viz.series import draw_scan

# Each may hold a picture of its own, or a donor's activations.
_RUNS_AT_ONCE = 8


@dataclass(frozen=True, repr=False)
class Scan:
    text: str  # what was scored
    places: list[Any]  # layers, or boxes in reading order
    logprobs: Tensor  # float32 [places], or [rows, cols] for a grid
    baseline: float  # the log-probability without the edit
    _visual: Visual | None  # None for layers

    @property
    def effect(self) -> Tensor:
        """How much each edit raised the log-probability."""
        return self.logprobs - self.baseline

    def draw(self) -> Image.Image:
        """A curve over layers, a map of the effect over a grid, or boxes labelled with theirs."""
        if self._visual is None:
            return draw_scan(
                self.places, self.logprobs.tolist(), self.baseline, one_line(repr(self.text), 12, 330)
            )
        picture = backdrops(self._visual)[0].resize(self._visual.source_size)
        if self.logprobs.ndim == 2:
            return draw_effects(picture, self.effect.numpy())
        return draw_boxes(
            picture, [Box(f"{float(x):+z.2f}", box) for x, box in zip(self.effect, self.places)]
        )

    def __repr__(self) -> str:
        strongest = int(self.effect.abs().argmax())
        place = self.places[strongest]
        where = f"layer {place}" if self._visual is None else tuple(map(round, place))
        return (
            f"Scan of {self.text!r}: its log-probability is {self.baseline:.2f}, and moves most at {where}, "
            f"to {float(self.logprobs.flatten()[strongest]):.2f}"
        )

    def _repr_html_(self) -> str:
        return html.fragment(html.figure(self.draw(), repr(self)))


@layer_or_layers
def scan(
    run: Run,
    edit: Callable[[Any], Intervention],
    *,
    layers: Selection = None,
    grid: int | tuple[int, int] | None = None,
    regions: Iterable[Box | Sequence[float]] | None = None,
    answer: str | None = None,
    token: TextTokens = None,
    media: int | None = None,
    **unknown: Any,
) -> Scan:
    """Score the answer under `edit(layer)` for each of `layers`, or `edit(box)` for each region or grid cell.

    `answer` scores another text in place of the run's own, and `token` only a word or some tokens of it.
    """
    check_names("scan option", unknown, ("layers", "grid", "regions", "answer", "token", "media"))
    if not callable(edit):
        raise InputError("scan takes a function from a layer or a box to an edit, such as wb.occlude.")
    if sum(axis is not None for axis in (layers, grid, regions)) != 1:
        raise InputError(
            "scan needs one thing to vary: give layers=range(...), grid=(rows, cols) or regions=."
        )
    visual, shape = None, [-1]
    if layers is not None:
        if edit in (knockout, ablate):  # they would take each layer for a token or a head
            raise InputError(
                f"The first argument of wb.{edit.__name__} is not a layer: "
                f"give lambda layer: wb.{edit.__name__}(..., layers=layer)."
            )
        family = run.runtime.family
        places: list[Any] = (
            select("layers", layers, family.spec.layers)
            if isinstance(layers, slice)
            else [
                check_int("layers", n) for n in _listed("layers", layers if is_several(layers) else [layers])
            ]
        )
        arguments = places
    else:
        regions = None if regions is None else _listed("regions", regions)
        media, *others = {select_media(run.prompt, media_of(box, media)) for box in regions or [None]}
        if others:
            raise InputError("The regions lie on several pictures: scan one picture's at a time.")
        visual = run.prompt.spans[media].visual
        if grid is not None:
            shape = [
                check_int("grid", side, 1, 64)
                for side in (_listed("grid", grid) if is_several(grid) else [grid] * 2)
            ]
            if len(shape) != 2:
                raise InputError(f"grid={grid!r}: give (rows, cols).")
            regions = cell_boxes(shape, (0, 0, *visual.source_size)).tolist()
        places = [bounds(box) for box in _listed("regions", regions)]
        arguments = [Box("", box, media=media) for box in places]

    ids = run.answer_ids if answer is None else encode_answer(run, answer)
    offsets = TokenOffsets(run.runtime.tokenizer, ids)
    chosen = select_in_text(offsets, token)

    def score(runs: Iterable[Run]) -> list[float]:
        requests = [one.replay(answer=ids[: chosen[-1] + 1], score_from=len(one.prompt)) for one in runs]
        return [sum(done.scores[n].logprob for n in chosen) for done in run.runtime.engine.run(requests)]

    [baseline], values = score([run]), []
    for start in range(0, len(places), _RUNS_AT_ONCE):
        batch = arguments[start : start + _RUNS_AT_ONCE]
        values += score(prepare(run, [*run.query.edits, edit(argument)], {}) for argument in batch)
    text = "".join(offsets.pieces[n] for n in chosen)
    return Scan(text, places, torch.tensor(values).view(shape), baseline, visual)


def _listed(name: str, given: Any) -> list[Any]:
    listed = list(given) if isinstance(given, Iterable) else []
    if not listed:
        raise InputError(f"{name}={given!r}: give a list with at least one entry.")
    return listed
