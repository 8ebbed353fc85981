"""Run the reference's tower and decoder beside ours, block by block.

Each reference block runs on its own input, which shows how far the two models have drifted, and then on
ours, which shows what that block alone adds. Only the second is judged: rounding drifts too, and by an
amount that no dtype predicts.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench.inspect.compare.layer_reader import LayerReader, row_error, stage_name
from workbench.inspect.compare.reference import Inputs, Reference, widened
from workbench.inspect.compare.reference_models import ProcessedMedia
from workbench.inspect.compare.verify_report import Stage
from workbench.runtime.run import Run

# We may err twice as much as the reference does when it rounds as we do.
MARGIN = 2


class StageComparator:
    """A stage may be compared in several pieces. This keeps each stage's worst result."""

    def __init__(self, unit: float) -> None:
        self.unit = unit
        self.stages: dict[str, Stage] = {}

    def compare(
        self,
        name: str,
        ours: Tensor,
        theirs: Tensor,
        module: nn.Module,
        compute: Callable[..., Tensor],
        *inputs: Tensor,
    ) -> None:
        """`theirs` is the free-running reference's. `compute(*inputs)` is the same stage on our input."""
        alone = compute(*inputs)
        error, limit = row_error(ours, alone), MARGIN * self.unit
        if error > limit:
            # Some blocks magnify rounding, as when keys are large. So see what it does to this one.
            with self._rounding(module) as perturb:
                limit = max(limit, MARGIN * row_error(perturb(compute(*map(perturb, inputs))), alone))
        detail = "it magnifies rounding, so its limit is wider" if MARGIN * self.unit < error <= limit else ""
        stage = Stage(name, error, limit, row_error(ours, theirs), detail)
        if old := self.stages.get(name):
            worst = max(old, stage, key=lambda one: (not one.ok, bool(one.detail), one.error / one.limit))
            stage = replace(worst, drift=max(old.drift or 0, stage.drift or 0))
        self.stages[name] = stage

    @contextmanager
    def _rounding(self, module: nn.Module) -> Iterator[Callable[[Tensor], Tensor]]:
        """Within this, every value that a layer of `module` returns is off by up to one unit."""
        generator = torch.Generator().manual_seed(0)

        def perturb(x: Tensor) -> Tensor:
            return x + x * torch.empty_like(x).uniform_(-self.unit, self.unit, generator=generator)

        with ExitStack() as stack:
            for leaf in module.modules():
                if not any(leaf.children()):
                    stack.callback(leaf.register_forward_hook(lambda _, __, out: perturb(out)).remove)
            yield perturb


def run_tower(
    run: Run, reference: Reference, inputs: Inputs, comparator: StageComparator, budget: int
) -> tuple[Tensor, Tensor]:
    """Our features and the reference's, for all visuals: [tokens, (1 + DeepStack levels) * width]."""
    spec, ours, theirs = run.runtime.family.tower_spec, [], []
    for media, (span, seen) in enumerate(zip(run.prompt.spans, inputs.visuals)):
        ours.append(LayerReader(run, "vision.out", np.arange(len(span.indices)), budget, media).read())
        # Steps do not attend to one another, so a long video is taken a few at a time.
        patches, features = seen.grid[0] * seen.grid[1], ours[-1].unflatten(0, (len(seen.pixels), -1))
        at_once = max(1, budget // (4 * patches * spec.width * spec.depth))
        for start in range(0, len(seen.pixels), at_once):
            part = replace(seen, pixels=seen.pixels[start : start + at_once])
            rows = np.arange(len(part.pixels) * patches) + start * patches
            reader = LayerReader(run, "vision.block", rows, budget, media)
            theirs.append(_encode(reference, part, reader, features[start : start + at_once], comparator))
    return torch.cat(ours), torch.cat(theirs)


def _encode(
    reference: Reference,
    seen: ProcessedMedia,
    reader: LayerReader,
    features: Tensor,
    comparator: StageComparator,
) -> Tensor:
    adapter, model = reference.adapter, reference.model
    order, merged = adapter.block_order(model, seen), adapter.merged_blocks(model)
    kept: dict[int, Tensor] = {}

    def read(layer: int) -> Tensor:
        rows = reader.read(layer)
        if layer in merged:
            kept[layer] = rows
        return rows[order]

    with comparing_blocks(reference.blocks, "vision.block", read, lambda layer, rows: rows, comparator):
        theirs = adapter.encode(model, seen)

    def merge(*outputs: Tensor) -> Tensor:
        return adapter.merge(model, list(outputs), seen)

    outputs = (kept[layer] for layer in merged)
    comparator.compare(stage_name("vision.out"), features.flatten(0, 1), theirs, model, merge, *outputs)
    return theirs


def run_decoder(
    run: Run, reference: Reference, inputs: Inputs, comparator: StageComparator, budget: int
) -> tuple[Tensor, Tensor]:
    """The rows that predict the answer: ours before the final norm, and the reference's after it."""
    decoder, spec, visual = reference.decoder, run.runtime.family.spec, inputs.kinds > 0
    ours = theirs = torch.zeros(0, (1 + spec.deepstack) * spec.width)
    if inputs.visuals:
        ours, theirs = run_tower(run, reference, inputs, comparator, budget)
    our_levels, their_levels = ours.split(spec.width, -1), theirs.split(spec.width, -1)

    def embed(features: Tensor) -> Tensor:
        return decoder.embed_tokens(inputs.ids).index_put((visual,), features)

    rows = np.arange(len(inputs.ids))
    latest, embeddings = LayerReader(run, "embed", rows, budget).read(), embed(their_levels[0])
    comparator.compare(stage_name("embed"), latest, embeddings, decoder.embed_tokens, embed, our_levels[0])
    reader = LayerReader(run, "resid_post", rows, budget)

    def carry(layer: int, x: Tensor) -> Tensor:
        """Our `resid_post` is before DeepStack's addition."""
        nonlocal latest
        deep = layer < spec.deepstack
        latest = x.index_put((visual,), our_levels[layer + 1], accumulate=True) if deep else x
        return latest

    positions = reference.positions(inputs)
    extras = {"visual_pos_masks": visual[None], "deepstack_visual_embeds": list(their_levels[1:])}
    with comparing_blocks(decoder.layers, "resid_post", reader.read, carry, comparator, latest):
        output = decoder(
            inputs_embeds=embeddings[None],
            position_ids=positions[:, None] if reference.adapter.multi_axis else positions[:1],
            use_cache=False,
            **(extras if spec.deepstack else {}),
        )
    answer = slice(len(run.prompt) - 1, -1)
    return latest[answer], output.last_hidden_state[0, answer]


@contextmanager
def comparing_blocks(
    blocks: Sequence[nn.Module] | nn.ModuleList,
    site: str,
    read: Callable[[int], Tensor],
    carry: Callable[[int, Tensor], Tensor],
    comparator: StageComparator,
    first: Tensor | None = None,
) -> Iterator[None]:
    """Compare each block as it runs.

    `read` gives our output of a block, and `carry` turns it into our input to the next. Without `first`,
    the first block starts from the reference's input.
    """
    our_input = first

    def forward(layer: int, x: Tensor, *args: Any, **options: Any) -> Tensor:
        nonlocal our_input
        block = blocks[layer]

        def compute(rows: Tensor) -> Tensor:
            return type(block).forward(block, rows.view_as(x), *args, **options).flatten(0, -2)

        ours = read(layer)
        with widened(block):
            theirs = compute(x)
            given = x if our_input is None else our_input
            comparator.compare(stage_name(site, layer), ours, theirs, block, compute, given)
        our_input = carry(layer, ours)
        return theirs.view_as(x)

    try:
        for layer, block in enumerate(blocks):
            block.forward = partial(forward, layer)
        yield
    finally:
        for block in blocks:
            vars(block).pop("forward", None)
