"""Rows of the decoder's attention, read by replaying a run, and the generic prompt to compare them with."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from workbench.engine.request import Request
from workbench.inspect.sites import check_fits
from workbench.layers.tapping import magnitudes
from workbench.models.template import Part, Turn
from workbench.params import SamplingParams
from workbench.runtime.run import Run
from workbench.taps import Capture

GENERIC_PROMPT = "Describe the image."


def as_shares(run: Run, row: Tensor) -> Tensor:
    """A row as maps read it. A delta net's weights are signed and of any size, so their magnitudes count."""
    return magnitudes(row) if run.runtime.family.spec.delta else row


def mean_row(run: Run, queries: Sequence[int]) -> Tensor:
    """[layers, heads, keys]: the mean row of these tokens of prompt + answer, over the last one's keys."""
    row, capture = _mean_capture(run, queries, run.prompt.stretch_across(max(queries) + 1)[1])
    run.runtime.engine.run([run.replay([capture], read_until=max(queries) + 1)])
    return row


def generic_row(run: Run) -> Tensor:
    """[layers, heads, keys]: `as_shares` of the row that starts an unedited answer to GENERIC_PROMPT.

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
    question = tuple(
        family.tokenizer.join(expansion.trail, ids[after:], "")[kept - run.runtime.capacity.context :]
    )
    pictures = replace(
        prompt,
        token_ids=prompt.token_ids[:kept],
        positions=prompt.positions[:, :kept],
        next_position=int(prompt.positions_of(kept, kept + 1)[0, 0]),
        stretches=family.two_way_stretches(prompt.spans, kept + len(question)),
    )
    row, capture = _mean_capture(run, [kept + len(question) - 1], kept + len(question))
    request = Request(pictures, SamplingParams(), max_tokens=0, taps=(capture,), forced=question)
    run.runtime.engine.run([request])
    return as_shares(run, row)


def _mean_capture(run: Run, queries: Sequence[int], keys: int) -> tuple[Tensor, Capture]:
    """A row, and the capture that fills it. In one block it is never copied, and leaves the heap whole."""
    spec = run.runtime.family.spec
    # A map holds two rows: its own and the generic prompt's.
    per_key = 2 * 4 * spec.layers * spec.most_heads
    if delta := spec.delta:  # its layers keep each token's key and gates while the row is made
        kept = delta.key_heads * delta.key_dim + 2 * delta.value_heads
        per_key += spec.layers * kept * run.runtime.precision.compute.itemsize
    check_fits("The attention map", per_key * keys, "lower max_pixels or nframes")
    row = torch.zeros(spec.layers, spec.most_heads, keys, dtype=torch.float32)
    return row, Capture(site="pattern", tokens=np.array(queries), pool="mean", into=row)
