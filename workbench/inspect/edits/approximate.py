"""The score under each of many edits, to first order: what an edit changes, times the gradient there."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from workbench.engine.request import Scored
from workbench.errors import InputError
from workbench.inspect.edits.donors import DonorReader
from workbench.inspect.edits.interventions import Intervention
from workbench.inspect.edits.rerun import prepare, taps_of
from workbench.inspect.gradients.backward import differentiate
from workbench.inspect.gradients.objective import Objective
from workbench.inspect.gradients.probes import PIXELS, Probe, Probed
from workbench.inspect.selection import select_media
from workbench.inspect.sites import in_tower, rows_in_tower
from workbench.layers.attention import knocked_out
from workbench.layers.state import recurrent_layers
from workbench.layers.tapping import Tapper
from workbench.runtime.run import Run
from workbench.taps import Capture, Knockout, Tap


def approximate_scores(
    run: Run, cells: Sequence[Sequence[Intervention]], objective: Objective, donors: DonorReader
) -> tuple[float, list[float]]:
    """The score with no further edit, and its estimate under the edits of each cell."""
    own = [tap for tap in run.taps if not isinstance(tap, Capture)]
    taps = [taps_of(edits, run.runtime, run.prompt, own, donors) for edits in cells]
    _check_knockouts(run, [tap for cell in taps for tap in cell if isinstance(tap, Knockout)])
    paints = [[edit for edit in edits if edit.make_taps is None] for edits in cells]
    painted = {select_media(run.prompt, edit.target.media) for edits in paints for edit in edits}
    baseline, effects = 0.0, np.zeros(len(cells))
    # An edit of the answer's tokens changes each answer in its own way, so the passes are not pooled.
    for terms in objective.passes():
        length = len(run.prompt) + max(len(term.given) for term in terms)
        probes = _probes(run, [tap for cell in taps for tap in cell], length)
        probes += [Probe(PIXELS, [0], np.arange(len(run.prompt.spans[m].visual.pixels)), m) for m in painted]
        answer = replace(run.completions[0], tokens=tuple(Scored(token, 0.0, 1) for token in terms[0].ids))
        value, found = differentiate(run.answered([answer]), probes, replace(objective, terms=terms))
        baseline += value
        for index, (cell, paint) in enumerate(zip(taps, paints)):
            effects[index] += sum(_effect_of_taps(run, cell, one) for one in found)
            effects[index] += _effect_of_paint(run, paint, found) if paint else 0
    return baseline, (baseline + effects).tolist()


def _check_knockouts(run: Run, knockouts: Sequence[Knockout]) -> None:
    """The estimate scales a row back to a sum of 1, which a delta net's signed weights never had."""
    for layer in sorted(recurrent_layers(one.state for one in run.runtime.family.layer_outlines())):
        if any(tap.covers(layer) for tap in knockouts):
            raise InputError(
                f"Layer {layer} is a delta net, where the effect of hiding tokens cannot be estimated: "
                "remove approximate=True, or hide them only in attention layers."
            )


def _probes(run: Run, taps: Sequence[Tap], length: int) -> list[Probe]:
    """One for each site, over every layer and row that some tap changes."""
    by_site: dict[tuple[str, int], list[Tap]] = {}
    for tap in taps:
        by_site.setdefault((tap.site, tap.media), []).append(tap)
    probes = []
    for (site, media), alike in by_site.items():
        count = length
        if in_tower(site):
            count = rows_in_tower(run.runtime.family, site, run.prompt.spans[media].visual)
        every = np.arange(count)
        rows = np.unique(np.concatenate([tap.rows_among(every) for tap in alike]))
        if len(rows):
            probes.append(Probe(site, sorted({n for tap in alike for n in tap.layers or ()}), rows, media))
    return probes


def _effect_of_taps(run: Run, taps: Sequence[Tap], found: Probed) -> float:
    assert found.activations is not None
    probe, tapper, total = found.probe, Tapper(taps), 0.0
    for layer, before, gradients in zip(probe.layers, found.activations, found.gradients):
        if not tapper.at(probe.site, layer, probe.media):
            continue
        if probe.site == "pattern":
            hidden = knocked_out(np.zeros(before.shape, bool), probe.rows, tapper.knockouts(layer))
            after = _renormalised(before.masked_fill(torch.from_numpy(hidden), 0))
        else:
            after = tapper.apply(probe.site, layer, before.to(run.runtime.device), probe.rows, probe.media)
        if tapper.error is not None:
            raise tapper.error
        total += float(((after.detach().cpu() - before) * gradients).sum())
    return total


def _renormalised(rows: Tensor) -> Tensor:
    return rows / rows.sum(-1, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)


def _effect_of_paint(run: Run, paint: Sequence[Intervention], found: Sequence[Probed]) -> float:
    earlier = [edit for edit in run.query.edits if edit.make_taps is None]
    spans, total = prepare(run, [*earlier, *paint], {}).prompt.spans, 0.0
    for one in (one for one in found if one.probe.site == PIXELS):
        assert one.activations is not None
        change = torch.tensor(spans[one.probe.media].visual.pixels) - one.activations[0]
        total += float((change * one.gradients[0]).sum())
    return total
