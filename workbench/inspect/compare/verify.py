"""Run transformers on the same request, and name the first stage at which the two differ."""

import math
import os
from contextlib import closing
from typing import Any

import numpy as np
import torch

from workbench.checks import check_int, check_names
from workbench.errors import EngineError, InputError
from workbench.inspect.compare import verify_class
from workbench.inspect.compare.layer_reader import first_difference, memory_budget, rounding_unit
from workbench.inspect.compare.reference import Inputs, Reference
from workbench.inspect.compare.verify_answer import check_answer
from workbench.inspect.compare.verify_layers import StageComparator, run_decoder
from workbench.inspect.compare.verify_report import Stage, Verification
from workbench.inspect.compare.verify_server import verify_server
from workbench.models.transformers.family import TransformersFamily
from workbench.runtime.run import Run
from workbench.taps import Capture

# Pixels are whole levels on both sides, so anything under half of one is the normalisation's rounding.
_HALF_A_LEVEL = 0.5


def verify(
    run: Run,
    *,
    reference: str | os.PathLike[str] | None = None,
    max_bytes: int | None = None,
    server: str | None = None,
    api_key: str | None = None,
    model: str | None = None,
    **unknown: Any,
) -> Verification:
    """`reference` names other weights for transformers. `max_bytes` bounds our activations held at once.

    With `server`, that OpenAI-compatible server is the reference, and `model` is its name for the model.
    """
    check_names("verify option", unknown, ("reference", "max_bytes", "server", "api_key", "model"))
    if server is None and (api_key is not None or model is not None):
        raise InputError("api_key and model are for a server: give its address as server=.")
    if server is not None and (reference is not None or max_bytes is not None):
        raise InputError(
            "reference and max_bytes are for transformers, and not for a server: leave them out."
        )
    budget = memory_budget() if max_bytes is None else check_int("max_bytes", max_bytes, 1)
    if run.runtime.engine.closed:
        raise EngineError("This model has been closed: load it again.")
    if not run.answer_ids:
        raise InputError("The request was stopped before its first token, so there is no answer to verify.")
    if server is not None:
        return verify_server(run, server, api_key, model)
    if isinstance(family := run.runtime.family, TransformersFamily):
        return _verify_class(run, family, reference, budget)
    with torch.no_grad(), closing(Reference(run, reference)) as loaded:
        return _verify(run, loaded, budget)


def _verify(run: Run, reference: Reference, budget: int) -> Verification:
    notes = [reference.known_fault(run), *_notes(run)]
    inputs = reference.read(run)
    notes += inputs.notes
    pixels = [_pixels(run, reference, inputs)] if inputs.visuals else []
    stages = [_token_ids(run, inputs), *pixels]
    if len(inputs.prompt_ids) != len(run.prompt) or any(stage.error == math.inf for stage in pixels):
        notes.append("The inputs differ in size, so nothing after them can be compared.")
    else:
        unit = rounding_unit(run)
        if run.runtime.family.checkpoint.config.get("quantization_config"):
            unit += torch.finfo(reference.stored).eps  # dequantised weights were rounded to be stored
        comparator = StageComparator(unit)
        ours, theirs = run_decoder(run, reference, inputs, comparator, budget)
        answer = check_answer(run, reference.decoder.norm, reference.head, ours, theirs, comparator, budget)
        stages += [_positions(run, reference.positions(inputs).numpy()), *comparator.stages.values(), *answer]
    return Verification(
        tuple(stages),
        f"transformers {reference.version} (float32, CPU)",
        run.runtime.describe()["dtype"],
        tuple(inputs.shared),
        tuple(filter(None, notes)),
    )


@torch.no_grad()
def _verify_class(
    run: Run, family: TransformersFamily, weights: str | os.PathLike[str] | None, budget: int
) -> Verification:
    import transformers

    reading = verify_class.read(run, family)
    stages, notes = [_token_ids(run, reading)], [*_notes(run), *reading.notes]
    if len(reading.prompt_ids) != len(run.prompt):
        notes.append("The inputs differ in size, so nothing after them can be compared.")
    else:
        stages += verify_class.compare(
            run, family, reading, weights, StageComparator(rounding_unit(run)), budget
        )
    reference, dtype = (
        f"transformers {transformers.__version__} (float32, CPU)",
        run.runtime.describe()["dtype"],
    )
    return Verification(tuple(stages), reference, dtype, tuple(reading.shared), tuple(notes))


def _token_ids(run: Run, inputs: Inputs | verify_class.ClassReading) -> Stage:
    ours, theirs = run.prompt.token_ids, inputs.prompt_ids
    if (index := first_difference(ours, theirs)) is None:
        return Stage("token ids", 0, 0)
    a, b = (run.runtime.tokenizer.decode(ids[index : index + 4]) for ids in (ours, theirs))
    count = sum(x != y for x, y in zip(ours, theirs)) + abs(len(ours) - len(theirs))
    detail = (
        f"from token {index}, {a!r} against transformers' {b!r} ({len(ours):,} and {len(theirs):,} in all)"
    )
    return Stage("token ids", count, 0, detail=detail)


def _pixels(run: Run, reference: Reference, inputs: Inputs) -> Stage:
    """Undoing the reference's normalisation with our constants checks those too."""
    spec, worst, where = run.runtime.family.tower_spec, 0.0, ""
    mean, std = torch.tensor([spec.mean, spec.std]) * 255
    for media, (span, seen) in enumerate(zip(run.prompt.spans, inputs.visuals)):
        theirs, ours = reference.adapter.frames(seen, reference.config), span.visual.pixels
        if len(ours) == 1:
            ours = np.broadcast_to(ours, (spec.frames, *ours.shape[1:]))
        if ours.shape != theirs.shape:
            sizes = ("{0} of {2}x{1}".format(*pixels.shape) for pixels in (ours, theirs))
            detail = "media {}: frames or tiles are {} against transformers' {}".format(media, *sizes)
            return Stage("pixels", math.inf, _HALF_A_LEVEL, detail=detail)
        for frame, (a, b) in enumerate(zip(ours, theirs)):
            if (error := float((b * std + mean - torch.tensor(a)).abs().max())) > worst:
                worst, where = error, f"media {media}, frame or tile {frame}"
    return Stage("pixels", worst, _HALF_A_LEVEL, detail=where if worst > _HALF_A_LEVEL else "")


def _positions(run: Run, theirs: np.ndarray) -> Stage:
    ours = run.prompt.positions_of(0, theirs.shape[1])
    wrong = np.flatnonzero((ours != theirs).any(0))
    if not len(wrong):
        return Stage("positions", 0, 0)
    a, b = (tuple(positions[:, wrong[0]].tolist()) for positions in (ours, theirs))
    return Stage("positions", len(wrong), 0, detail=f"token {wrong[0]} is at {a} against transformers' {b}")


def _notes(run: Run) -> list[str]:
    notes = []
    if any(not isinstance(tap, Capture) for tap in run.taps):
        notes.append("This result was edited inside the model, and the reference was not.")
    if rounding := run.runtime.rounding:
        notes.append(
            f"quantization={rounding.method!r} rounds the weights, and the reference's were not rounded. "
            "So the errors show what the rounding changed."
        )
    default, used = run.runtime.default_params().repetition_penalty, run.params.repetition_penalty
    if default != used:
        notes.append(
            f"Both sides used repetition_penalty={used:g}. Left to itself, transformers' generate() would "
            f"use the checkpoint's {default:g}."
        )
    return notes
