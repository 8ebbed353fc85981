"""How sure the model was of each token and box, and what came second."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.errors import InputError
from workbench.grounding import Box, Point
from workbench.runtime.answer import TokenOffsets, regions_of
from workbench.runtime.run import Run
from workbench.viz import html

_DOUBTS_SHOWN = 10


@dataclass(frozen=True)
class Choice:
    """One token of the answer, under the raw distribution. The runner-up is the likeliest other token."""

    index: int
    text: str
    probability: float
    runner_up: str
    runner_up_probability: float


@dataclass(frozen=True)
class RegionConfidence:
    region: Box | Point
    digits: list[Choice]  # the tokens that spell its coordinates

    @property
    def probability(self) -> float:
        """Of all those digits together."""
        return math.prod(digit.probability for digit in self.digits)


@dataclass(frozen=True, eq=False, repr=False)
class Confidence:
    tokens: list[Choice]
    logprobs: Tensor  # float32 [answer tokens]
    boxes: list[RegionConfidence]
    points: list[RegionConfidence]

    def __repr__(self) -> str:
        least = min(self.tokens, key=lambda choice: choice.probability)
        return (
            f"Confidence: least at token {least.index}, {least.text!r} ({least.probability:.2f}) "
            f"against {least.runner_up!r} ({least.runner_up_probability:.2f})"
        )

    def _repr_html_(self) -> str:
        parts: list[str] = [
            html.shaded_text(
                (
                    c.text,
                    1 - c.probability,
                    f"{c.probability:.2f}; then {c.runner_up!r}, {c.runner_up_probability:.2f}",
                )
                for c in self.tokens
            ),
            "The stronger the shade, the less sure the model was.",
        ]
        doubts = sorted(self.tokens, key=lambda choice: choice.probability)[:_DOUBTS_SHOWN]
        groups = [(f"Digits of {r.region.label!r}", r.digits) for r in (*self.boxes, *self.points)]
        for title, choices in groups or [("Least sure", doubts)]:
            rows = [
                [
                    c.index,
                    repr(c.text),
                    f"{c.probability:.3f}",
                    repr(c.runner_up),
                    f"{c.runner_up_probability:.3f}",
                ]
                for c in choices
            ]
            parts.append(html.table(["Token", title, "Probability", "Runner-up", "Probability"], rows))
        return html.fragment(*parts)


def confidence(run: Run) -> Confidence:
    if not run.answer_ids:
        raise InputError("The request was stopped before its first token, so there is no answer: ask again.")
    tokenizer = run.runtime.tokenizer
    offsets = TokenOffsets(tokenizer, run.answer_ids)
    [replayed] = run.runtime.engine.run([run.replay(score_from=len(run.prompt), top=2)])
    choices = []
    for index, (text, scored) in enumerate(zip(offsets.pieces, replayed.scores)):
        other, logprob = next(entry for entry in scored.top if entry[0] != scored.token_id)
        choices.append(
            Choice(index, text, math.exp(scored.logprob), tokenizer.decode([other]), math.exp(logprob))
        )
    regions = []
    for region in regions_of(run):
        spelt = [choices[index] for index in offsets.tokens_of(*region.span)]
        regions.append(RegionConfidence(region, [c for c in spelt if any(map(str.isdigit, c.text))]))
    return Confidence(
        choices,
        torch.tensor([scored.logprob for scored in replayed.scores]),
        [entry for entry in regions if isinstance(entry.region, Box)],
        [entry for entry in regions if isinstance(entry.region, Point)],
    )
