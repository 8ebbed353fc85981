"""Choose the heads that look at what was asked about, from examples with known boxes."""

import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from workbench.checks import check_int, check_names, check_number
from workbench.errors import InputError
from workbench.grounding import iou
from workbench.grounding.regions import XYXY, bounds
from workbench.inspect.attention import combine as maps
from workbench.inspect.attention.rows import as_shares, mean_row
from workbench.inspect.layout import to_grid, token_map
from workbench.inspect.selector import select_in_text
from workbench.progress import ProgressBar
from workbench.runtime.answer import TokenOffsets
from workbench.runtime.core import Runtime
from workbench.runtime.parsing import from_question
from workbench.runtime.run import Run
from workbench.viz import html

DEFAULT_TOP = 3
_FIELDS = ("media", "prompt", "box", "token")
# Only a short answer says where the model looks for one thing.
_MAX_TOKENS = 64


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """The chosen heads, and their score on examples that had no part in choosing them."""

    heads: list[tuple[int, int]]  # (layer, head), best first
    shares: Tensor  # float32 [layers, heads]: each head's mean share on the box, over the choosing examples
    hit_rate: float  # how often the map's peak is in the box
    share: float  # the mean share of the map on the box
    raw: tuple[float, float]  # the same two for the mean of all heads
    chance: tuple[float, float]
    held_out: list[int]  # which examples

    def __repr__(self) -> str:
        return (
            f"Heads {self._names()}: hit rate {self.hit_rate:.2f} and share {self.share:.2f} on "
            f"{len(self.held_out)} held-out examples (chance: {self.chance[0]:.2f} and {self.chance[1]:.2f})"
        )

    def _repr_html_(self) -> str:
        scores = {
            f"Heads {self._names()}": (self.hit_rate, self.share),
            "All heads": self.raw,
            "Chance": self.chance,
        }
        rows = [[name, f"{hits:.2f}", f"{share:.2f}"] for name, (hits, share) in scores.items()]
        return html.fragment(
            html.table([f"On {len(self.held_out)} held-out examples", "Hit rate", "Share on the box"], rows)
        )

    def _names(self) -> str:
        return ", ".join(f"{layer}.{head}" for layer, head in self.heads)


_CALIBRATIONS: WeakKeyDictionary[Runtime, Calibration] = WeakKeyDictionary()


def calibration_of(runtime: Runtime) -> Calibration | None:
    return _CALIBRATIONS.get(runtime)


def calibrate_heads(
    runtime: Runtime,
    examples: Iterable[Any],
    *,
    top: int = DEFAULT_TOP,
    holdout: float = 0.3,
    use_tqdm: bool = True,
    **settings: Any,
) -> Calibration:
    """Rank the heads by their share on the box, and keep the `top` best for `method="heads"`.

    An example is (picture, prompt, box), or a dict of "media", "prompt" and "box". A fourth item, "token",
    picks the part of the answer as `attention` does. `settings` are those of `ask`.
    """
    spec = runtime.family.spec
    top = check_int("top", top, 1, spec.layers * spec.most_heads)
    holdout = check_number("holdout", holdout, 0, 1, above=True)
    if isinstance(examples, str | Mapping) or not isinstance(examples, Iterable):
        raise InputError(
            f"The examples are a {type(examples).__name__}: give a list of (picture, prompt, box)."
        )
    tasks = [_prepare(runtime, number, example, settings) for number, example in enumerate(examples)]
    count = max(1, round(holdout * len(tasks)))
    if count >= len(tasks):
        raise InputError(
            f"{len(tasks)} examples with holdout={holdout} leave none to choose the heads on: "
            "give more examples, or lower holdout."
        )
    held_out = sorted(random.Random(0).sample(range(len(tasks)), count))
    choosing = [number for number in range(len(tasks)) if number not in held_out]

    with ProgressBar(desc="Calibrating", total=len(tasks), delay=1, disable=not use_tqdm) as bar:

        def score_maps(number: int, heads: list[tuple[int, int]] | None = None) -> maps.OnBox:
            """Of every head; or of the mean of `heads`, then the mean of all."""
            run, box, token = tasks[number]
            grids = _head_grids(run, token, number)
            if heads is not None:
                grids = np.stack([np.mean([grids[head] for head in heads], 0), grids.mean((0, 1))])
            bar.update()
            return maps.on_box(grids, run.prompt.spans[0].visual.extent, box)

        shares = torch.from_numpy(np.mean([score_maps(number).share for number in choosing], 0)).float()
        best = maps.best_heads(shares, top)
        judged = [score_maps(number, best) for number in held_out]
    hits, share, chance_hit, chance_share = (np.mean(column, 0).tolist() for column in zip(*judged))
    _CALIBRATIONS[runtime] = Calibration(
        best, shares, hits[0], share[0], (hits[1], share[1]), (chance_hit, chance_share), held_out
    )
    return _CALIBRATIONS[runtime]


def _prepare(
    runtime: Runtime, number: int, example: Any, settings: Mapping[str, Any]
) -> tuple[Run, XYXY, Any]:
    try:
        if isinstance(example, list | tuple) and len(example) <= len(_FIELDS):
            example = dict(zip(_FIELDS, example))
        if isinstance(example, Mapping):
            check_names("key", example, _FIELDS)
        if not isinstance(example, Mapping) or not example.keys() >= set(_FIELDS[:3]):
            raise InputError("give (picture, prompt, box), or a dict of 'media', 'prompt' and 'box'.")
        query = from_question(example["media"], example["prompt"])
        if [item.source.kind for item in query.media] != ["image"]:
            raise InputError("its box needs exactly one picture to lie in: give one.")
        run = Run.prepare(runtime, query.with_settings({"max_tokens": _MAX_TOKENS, **settings}))
        box, size = bounds(example["box"]), run.prompt.spans[0].visual.source_size
        if not iou(box, (0, 0, *size)):
            raise InputError(
                f"the box {box} covers none of its {size[0]}x{size[1]} picture: give it in pixels."
            )
    except InputError as error:
        raise InputError(f"Example {number}: {error}") from error
    return replace(run, params=replace(run.params, n=1)), box, example.get("token")


def _head_grids(run: Run, token: Any, number: int) -> np.ndarray:
    """Answer, and return every head's map, [layers, heads, rows, cols]."""
    run = run.answered(run.runtime.engine.run(run.requests()))
    try:
        tokens = select_in_text(TokenOffsets(run.runtime.tokenizer, run.answer_ids), token)
    except InputError as error:
        raise InputError(f"Example {number}: {error}") from error
    [span] = run.prompt.spans
    row = as_shares(run, mean_row(run, [len(run.prompt) - 1 + index for index in tokens])).numpy()
    return to_grid(span.visual, row[..., span.indices], token_map(run.runtime, span.visual))
