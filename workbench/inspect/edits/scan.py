"""Try one edit at each layer, head or place, and measure what it does to an answer."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from workbench.checks import check_bool, check_int, check_names
from workbench.errors import InputError
from workbench.grounding import Box
from workbench.grounding.regions import bounds
from workbench.inspect.edits.approximate import approximate_scores
from workbench.inspect.edits.donors import DonorReader
from workbench.inspect.edits.exact import exact_scores
from workbench.inspect.edits.interventions import Intervention, ablate, knockout
from workbench.inspect.edits.prune import prune
from workbench.inspect.edits.rerun import after_answer, read_edits
from workbench.inspect.edits.scan_table import Scan
from workbench.inspect.gradients.objective import Objective
from workbench.inspect.layout import cell_boxes
from workbench.inspect.selection import (
    Selection,
    is_several,
    layer_or_layers,
    media_of,
    plain,
    select,
    select_media,
)
from workbench.inspect.selector import TextTokens
from workbench.prompt import Visual
from workbench.runtime.run import Run

_OPTIONS = (
    "layers",
    "heads",
    "places",
    "grid",
    "regions",
    "answer",
    "against",
    "token",
    "approximate",
    "media",
)
# The axes that suit an edit's first argument. It would take a number from any other axis without complaint.
_FIRST_AXES = ((knockout, ("place", "region", "cell")), (ablate, ("head",)), (prune, ()))


@dataclass(frozen=True)
class _Axis:
    name: str
    places: list[Any]
    labels: list[str]
    arguments: list[Any]  # what the caller's function gets for each place
    shape: Sequence[int] = (-1,)
    visual: Visual | None = None


@layer_or_layers
def scan(
    run: Run,
    edit: Callable[..., Intervention | Sequence[Intervention]],
    *,
    layers: Selection = None,
    heads: Selection = None,
    places: Iterable[Any] | None = None,
    grid: int | tuple[int, int] | None = None,
    regions: Iterable[Box | Sequence[float]] | None = None,
    answer: str | None = None,
    against: str | None = None,
    token: TextTokens = None,
    approximate: bool = False,
    media: int | None = None,
    **unknown: Any,
) -> Scan:
    """Score the answer under `edit(x)` for each layer, head, place, region or grid cell.

    With `layers` and one of the others, the call is `edit(layer, x)`. `answer` scores another text in place
    of the run's own, `against` subtracts a rival's score, and `token` scores only a word or some tokens.
    `approximate` estimates the whole table from the gradient.
    """
    check_names("scan option", unknown, _OPTIONS)
    measure = approximate_scores if check_bool("approximate", approximate) else exact_scores
    if not callable(edit):
        raise InputError("scan takes a function from a layer or a box to an edit, such as wb.occlude.")
    others = sum(axis is not None for axis in (heads, places, grid, regions))
    if others > 1 or (layers is None and not others):
        raise InputError(
            "scan needs one thing to vary, or layers and one other: give layers=range(...), "
            "heads=range(...), places=[...], grid=(rows, cols) or regions=."
        )
    if media is not None and (heads is not None or places is not None):
        raise InputError(
            f"media={media!r} only says where grid= or regions= lie: give it to the edit instead."
        )
    spec = run.runtime.family.spec
    axes = [] if layers is None else [_numbered("layer", layers, spec.layers)]
    if heads is not None:
        axes.append(_numbered("head", heads, spec.most_heads))
    elif places is not None:
        axes.append(_places(run, places))
    elif others:
        axes.append(_boxes(run, grid, regions, media))
    _check_takes(edit, [axis.name for axis in axes])
    objective, first, last = Objective.parse(run, token, answer, against), axes[0], axes[-1]

    # Layers vary fastest, because one read of a donor serves every layer of a place.
    calls = [(n, x) for x in last.arguments for n in first.arguments] if axes[1:] else zip(last.arguments)
    cells = [after_answer(read_edits(_made(edit(*call))), run.answer_ids) for call in calls]
    baseline, scores = measure(run, cells, objective, DonorReader(all_layers=layers is not None))
    table = torch.tensor(scores).view(len(last.places), -1).T
    table = table.reshape(len(table), *last.shape).contiguous()
    scanned = None if layers is None else first.places
    return Scan(
        objective.text, last.places, table if axes[1:] else table[0], baseline, scanned, against, approximate,
        last.name, last.labels, last.visual,
    )  # fmt: skip


def _made(edits: Any) -> Sequence[Any]:
    """None stays in the list to be refused, since it comes from a function that forgot to return."""
    return edits if isinstance(edits, list | tuple) else [edits]


def _check_takes(edit: Callable[..., Any], names: Sequence[str]) -> None:
    if any(edit is known and names[0] not in axes for known, axes in _FIRST_AXES):
        raise InputError(
            f"The first argument of wb.{edit.__name__} is not a {names[0]}: "
            f"give lambda {', '.join(names)}: wb.{edit.__name__}(...), and pass each by its keyword."
        )
    try:
        inspect.signature(edit).bind(*names)
    except TypeError:
        raise InputError(
            f"This scan calls its function with ({', '.join(names)}): give lambda {', '.join(names)}: ..."
        ) from None


def _numbered(name: str, chosen: Selection, count: int) -> _Axis:
    plural = f"{name}s"
    if isinstance(chosen, slice):
        numbers = select(plural, chosen, count)
    else:
        numbers = [check_int(plural, n) for n in _listed(plural, chosen if is_several(chosen) else [chosen])]
    return _Axis(name, numbers, list(map(str, numbers)), numbers)


def _places(run: Run, given: Any) -> _Axis:
    places = [plain(place) for place in _listed("places", given)]
    ids, decode = run.prompt.token_ids, run.runtime.tokenizer.decode

    def label(place: Any) -> str:
        if isinstance(place, int) and -len(ids) <= place < len(ids):
            return f"{place} {decode([ids[place]])!r}"
        return place.label or str(bounds(place)) if isinstance(place, Box) else str(place)

    return _Axis("place", places, list(map(label, places)), places)


def _boxes(run: Run, grid: Any, regions: Any, media: int | None) -> _Axis:
    regions = None if regions is None else _listed("regions", regions)
    media, *others = {select_media(run.prompt, media_of(box, media)) for box in regions or [None]}
    if others:
        raise InputError("The regions lie on several pictures: scan one picture's at a time.")
    visual, shape = run.prompt.spans[media].visual, [-1]
    if grid is not None:
        sides = _listed("grid", grid) if is_several(grid) else [grid] * 2
        if len(shape := [check_int("grid", side, 1, 64) for side in sides]) != 2:
            raise InputError(f"grid={grid!r}: give (rows, cols).")
        regions = cell_boxes(shape, (0, 0, *visual.source_size)).tolist()
        labels = [f"{row}, {col}" for row in range(shape[0]) for col in range(shape[1])]
    else:
        labels = [getattr(box, "label", "") or str(index) for index, box in enumerate(regions)]
    places = [bounds(box) for box in regions]
    boxes = [Box("", box, media=media) for box in places]
    return _Axis("region" if grid is None else "cell", places, labels, boxes, shape, visual)


def _listed(name: str, given: Any) -> list[Any]:
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else []
    if not listed:
        raise InputError(f"{name}={given!r}: give a list with at least one entry.")
    return listed
