"""Rows of the decoder's attention, read by replaying a run, and the generic prompt to compare them with."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from workbench.engine.request import Request
from workbench.inspect.sites import check_fits
from workbench.models.template import Part, Turn
from workbench.params import SamplingParams
from workbench.runtime.run import Run
from workbench.taps import Capture

GENERIC_PROMPT = "Describe the image."


def mean_row(run: Run, queries: Sequence[int]) -> Tensor:
    """[layers, heads, keys]: the mean row of these tokens of prompt + answer, over the last one's keys."""
    capture = Capture(site="pattern", tokens=np.array(queries), pool="mean")
    return torch.stack(_read(run, run.replay([capture], read_until=max(queries) + 1), capture))


def generic_row(run: Run) -> list[Tensor]:
    """By layer, [heads, keys]: the row that would start the answer to GENERIC_PROMPT, with no edits.

    The prompt is kept up to the end of its last picture, so that the prefix cache supplies the pictures.
    """
    family, prompt, span = run.runtime.family, run.prompt, run.prompt.spans[-1]
    expansion = family.expand(span.visual)
    kept = span.stop + len(expansion.token_ids) - int(expansion.feature_offsets[-1]) - 1
    turn = Turn("user", (Part(span.visual.kind), Part("text", GENERIC_PROMPT)))
    ids = family.encode_chat([turn], add_generation_prompt=True)
    placeholder = family.tokenizer.encode(family.placeholders[span.visual.kind])
    after = next(i for i in range(len(ids), 0, -1) if ids[:i][-len(placeholder) :] == placeholder)
    # A picture may leave too little of the context, and the question's end is what leads to an answer.
    question = tuple(ids[after:][kept - run.runtime.capacity.context :])
    pictures = replace(
        prompt,
        token_ids=prompt.token_ids[:kept],
        positions=prompt.positions[:, :kept],
        next_position=int(prompt.positions_of(kept, kept + 1)[0, 0]),
    )
    capture = Capture(site="pattern", tokens=np.array([kept + len(question) - 1]), pool="mean")
    request = Request(pictures, SamplingParams(), max_tokens=0, taps=(capture,), forced=question)
    return _read(run, request, capture)


def _read(run: Run, request: Request, capture: Capture) -> list[Tensor]:
    spec, keys = run.runtime.family.spec, len(request.prompt) + len(request.forced)
    # A map holds two rows: its own and the generic prompt's.
    check_fits("The attention map", 2 * 4 * spec.layers * spec.heads * keys, "lower max_pixels or nframes")
    [replayed] = run.runtime.engine.run([request])
    values = replayed.recordings[capture].values
    return [values.pop(layer) for layer in range(spec.layers)]
