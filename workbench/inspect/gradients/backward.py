"""One backward pass through the engine's own modules, in float32, with no second model."""

import math
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from threading import Event
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from workbench.engine.inputs import StepInputs
from workbench.engine.runner import Runner
from workbench.errors import InputError
from workbench.inspect.gradients.autograd import differentiable_ops, recomputed, recomputing_layers
from workbench.inspect.gradients.memory import LOGIT_ROWS, check_pass_fits, release_freed_memory
from workbench.inspect.gradients.objective import Objective, Term
from workbench.inspect.gradients.probes import PIXELS, Probe, Probed, ProbingTapper
from workbench.inspect.sites import check_fits
from workbench.layers.recurrent.recurrence import Round
from workbench.layers.state import LayerState, PagedState, recurrent_layers
from workbench.layers.step import Step, Tapped
from workbench.layers.tapping import Tapper
from workbench.layers.transfer import upload
from workbench.models.transformers.model import ClassModel
from workbench.runtime.run import Run
from workbench.taps import Capture, Knockout
from workbench_kernels import PAGE_SIZE


def differentiate(
    run: Run, probes: Sequence[Probe], objective: Objective, *, activations: bool = True
) -> tuple[float, list[Probed]]:
    """The objective's value, and each probe's gradients and activations, under the run's own edits.

    A gradient is with respect to something added at a token's place, as an edit would add it. A rival answer
    that departs before its last token takes a second pass, whose gradients are added place by place.
    Activations are those of the first term's answer, and zero past its end.
    """
    _check_supported(run, probes)
    shapes = [probe.shape(run) for probe in probes]
    nbytes = 4 * (1 + activations) * sum(map(math.prod, shapes))
    what = ", ".join(f"{probe.site!r} as {list(shape)}" for probe, shape in zip(probes, shapes))
    check_fits(f"The gradients of {what}", nbytes, "choose fewer layers or tokens")
    passes = [(terms, _token_ids(run, probes, terms)) for terms in objective.passes()]
    check_pass_fits(run, probes, max(len(ids) for _, ids in passes))

    found = [
        Probed(probe, torch.zeros(shape), torch.zeros(shape) if activations else None)
        for probe, shape in zip(probes, shapes)
    ]
    for one in found:
        if one.probe.site == PIXELS and one.activations is not None:
            one.activations[0] = torch.tensor(run.prompt.spans[one.probe.media].visual.pixels)
    left = Event()

    def compute(runner: Runner) -> float:
        value = 0.0
        for index, (terms, ids) in enumerate(passes):
            value += _Pass(runner, run, ids, found, index == 0, left).differentiate(terms)
        return value

    try:
        value = run.runtime.engine.call(compute)
    finally:
        left.set()  # after an interrupt, the engine's thread stops at its next layer
    if not math.isfinite(value):
        raise InputError(
            f"The score of {objective.text!r} is {value}, so it has no gradient: check the edits."
        )
    return value, found


def _token_ids(run: Run, probes: Sequence[Probe], terms: Sequence[Term]) -> tuple[int, ...]:
    """The prompt and the answer, as far as the score or a probe reads them."""
    ids = (*run.prompt.token_ids, *terms[0].ids)
    ends = [len(run.prompt) + len(term.given) for term in terms]
    ends += [len(ids) if p.site == "pattern" else int(p.rows.max()) + 1 for p in probes if not p.in_tower]
    return ids[: max(ends)]


class _LayerCache(dict[int, tuple[Tensor, Tensor]]):
    """Stands for the KV cache. A layer's state is made when it asks for it, and lasts for one call."""

    def __init__(self, states: Sequence[LayerState], pages: int, device: torch.device) -> None:
        self._states, self._pages, self._device = states, pages, device

    def __missing__(self, layer: int) -> tuple[Tensor, Tensor]:
        state = self._states[layer]
        count = self._pages if isinstance(state, PagedState) else 1
        first, second = (x.new_zeros(count, *x.shape[1:]) for x in state.empty(torch.float32, self._device))
        return self.setdefault(layer, (first, second))


class _Pass:
    """One sequence, forward and back, on the engine's thread. It leaves the engine's KV cache alone."""

    def __init__(
        self, runner: Runner, run: Run, ids: Sequence[int], found: Sequence[Probed], first: bool, left: Event
    ) -> None:
        self._model = runner.model
        self._runner, self._prompt, self._ids, self._left = runner, run.prompt, ids, left
        self._probes = [one.probe for one in found]
        self._through_tower = any(p.in_tower and p.site != "vision.out" for p in self._probes)
        self._ops = differentiable_ops(runner.ops, runner.device, runner.dtype)
        self._anchor = torch.zeros((), device=runner.device, requires_grad=True)
        self._edits = [tap for tap in run.taps if not isinstance(tap, Capture)]
        self._tapper = ProbingTapper(self._edits, found, self._anchor, record=first)
        self._pages = -(-len(ids) // PAGE_SIZE)
        self._cache = _LayerCache(self._model.states, self._pages, runner.device)

    def differentiate(self, terms: Sequence[Term]) -> float:
        model = self._model
        with torch.enable_grad(), recomputing_layers(cast(nn.Module, model), self._before_layer):
            embeddings, step = self._inputs()
            score = self._score(model.run_layers(embeddings, step), terms)
            self._tapper.finish()
            self._tapper.check_reached(len(self._ids))
            # A class's layers find the step on their model, so it must be there when they are recomputed.
            with model.during(step) if isinstance(model, ClassModel) else nullcontext():
                if score.requires_grad:
                    score.backward(inputs=[self._anchor])
        return float(score.detach())

    def _before_layer(self) -> None:
        if self._left.is_set():
            raise CancelledError
        self._cache.clear()
        if self._through_tower:
            release_freed_memory()

    def _inputs(self) -> tuple[Tensor, Step]:
        model, prompt, count, device = self._model, self._prompt, len(self._ids), self._runner.device
        places = np.arange(count)
        columns = np.vstack(
            [self._ids, places, np.full(count, prompt.ntk_level), prompt.positions_of(0, count)]
        )
        tokens, batch = StepInputs(columns, np.arange(self._pages)[None], (0, count), (count,)).to(device)
        # The embeddings, and then the DeepStack levels.
        levels = torch.zeros(1 + model.spec.deepstack, count, model.spec.width, device=device)
        levels[0] = model.embed(tokens[0])
        for media, span in enumerate(prompt.spans):
            features = self._features(media).float().unflatten(1, (len(levels), -1)).transpose(0, 1)
            levels = levels.index_copy(1, upload(span.indices, np.int64, device), features)
        cache: Any = self._cache
        tapped = [Tapped(self._tapper, 0, slice(0, count), places)]
        deepstack = levels[1:] if model.spec.deepstack else None
        angles, rounds = model.angles(tokens[3:], tokens[2]), [Round(batch, batch.block_table[:, 0])]
        step = Step(self._ops, angles, tokens[1], batch, cache, deepstack, tapped, rounds=rounds)
        return levels[0], replace(step, stretches=[prompt.stretches] if prompt.stretches else ())

    def _features(self, media: int) -> Tensor:
        """Only a tower that is probed inside runs under autograd. Any other keeps the engine's kernels."""
        runner, tower, tapper = self._runner, self._model.visual, self._tapper
        visual = self._prompt.spans[media].visual
        inner = [
            tap for tap in self._edits if tap.in_vision and tap.site != "vision.out" and tap.media == media
        ]
        if any(p.in_tower and p.site != "vision.out" and p.media == media for p in self._probes):

            def watch_pixels(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
                return [tapper.pixels(clip, media) for clip in args[0]], *args[1:]

            with tower.register_forward_pre_hook(watch_pixels):
                return tower.encode(visual, self._ops, torch.float32, tapper, media)
        with torch.no_grad():
            if inner:
                edited = Tapper(inner)
                features = tower.encode(visual, runner.ops, runner.dtype, edited, media)
                tapper.error = tapper.error or edited.error
            elif (cached := runner.encoder.cache.get(visual.digest)) is not None:
                features = cached
            else:
                features = tower.encode(visual, runner.ops, runner.dtype)
                runner.encoder.cache.put(visual.digest, features)
        return tapper.apply("vision.out", 0, features.float(), np.arange(len(features)), media)

    def _score(self, hidden: Tensor, terms: Sequence[Term]) -> Tensor:
        start = len(self._prompt) - 1
        scored = [(start + n, term.ids[n], term.sign) for term in terms for n in term.chosen]
        probed = [row for p in self._probes if p.site == "logits" for row in p.rows if row < len(hidden)]
        rows = np.unique([*(row for row, _, _ in scored), *probed])

        def part(hidden: Tensor, rows: np.ndarray) -> Tensor:
            logits = self._model.logits(hidden[torch.from_numpy(rows)], self._ops)
            logprobs = self._tapper.apply("logits", 0, logits, rows).log_softmax(-1)
            own = [(np.searchsorted(rows, row), token, sign) for row, token, sign in scored if row in rows]
            at, tokens, signs = torch.tensor(np.array(own, np.int64).reshape(-1, 3).T, device=hidden.device)
            return (logprobs[at, tokens] * signs).sum()

        chunks = np.split(rows, range(LOGIT_ROWS, len(rows), LOGIT_ROWS))
        score_of = part if len(chunks) == 1 else partial(recomputed, part)
        return torch.stack([score_of(hidden, chunk) for chunk in chunks]).sum()


def _check_supported(run: Run, probes: Sequence[Probe]) -> None:
    family = run.runtime.family
    if (ranks := len(run.runtime.shards)) > 1:
        raise InputError(
            f"Gradients need the whole model on one device, but tensor_parallel_size is {ranks}: "
            "load the model with tensor_parallel_size=1."
        )
    recurrent = recurrent_layers(layer.state for layer in family.layer_outlines())
    knockouts = [tap for tap in run.taps if isinstance(tap, Knockout)]
    for probe in probes:
        if probe.site == PIXELS and "vision.block" not in family.tower_sites:
            raise InputError(
                f"{family.title} runs transformers' own tower, which gradients do not enter: "
                "use the site 'vision.out'."
            )
        # A knockout runs the convolution again, so the readers that it covers bypass these sites.
        for layer in recurrent.intersection(probe.layers if probe.site in ("q", "k", "v", "pattern") else ()):
            if any(tap.covers(layer) for tap in knockouts):
                raise InputError(
                    f"Layer {layer} is a delta net under a knockout, so {probe.site!r} has no gradient: "
                    "choose other layers, or the site 'head_out'."
                )
