"""Whether a map matters: erase what it points at, and as much elsewhere, and score the answer again."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from workbench.checks import check_int, check_number
from workbench.errors import InputError
from workbench.inspect.erasing import erased
from workbench.inspect.selection import as_list
from workbench.runtime.run import Run
from workbench.viz import html
from workbench.viz.series import draw_deletion

FRACTIONS = (0.05, 0.1, 0.2, 0.4)


@dataclass(frozen=True, eq=False, repr=False)
class Faithfulness:
    """A deletion curve. Probabilities are of the map's answer tokens: their geometric mean, if several."""

    fractions: Tensor  # float32 [steps]: of the cells that were erased, starting at 0
    probability: Tensor  # [steps], with the map's highest cells erased
    random: Tensor  # [controls, steps], with the same shapes erased at random places

    @property
    def gap(self) -> float:
        """How far the map's curve lies below the random ones, on average. About 0 if the map says nothing."""
        return float((self.random.mean(0) - self.probability)[1:].mean())

    def draw(self) -> Image.Image:
        return draw_deletion(self.fractions.numpy(), self.probability.numpy(), self.random.numpy())

    def __repr__(self) -> str:
        ours, random = float(self.probability[1:].mean()), float(self.random[:, 1:].mean())
        return (
            f"Faithfulness: the probability goes from {self.probability[0]:.2f} to a mean of {ours:.2f} "
            f"with the map's cells erased, and {random:.2f} with random regions (gap {self.gap:+.2f})"
        )

    def _repr_html_(self) -> str:
        return html.fragment(html.figure(self.draw(), repr(self)))


def faithfulness(
    run: Run,
    grids: Mapping[int, np.ndarray],
    tokens: Sequence[int],
    fractions: Sequence[float],
    controls: int,
    seed: int,
) -> Faithfulness:
    """`grids` are by picture, and `tokens` index the answer. Each point encodes the pictures again."""
    if not grids:
        raise InputError("The prompt has no picture, so there is nothing to erase: ask again with one.")
    parts = [check_number("fractions", part, 0, 1, above=True) for part in as_list(fractions)]
    if not parts:
        raise InputError("fractions is empty: give at least one, as in [0.1, 0.2].")
    controls, rng = check_int("controls", controls, 1), np.random.default_rng(check_int("seed", seed, 0))
    values = np.concatenate([grid.ravel() for grid in grids.values()])
    counts = sorted({max(1, round(part * len(values))) for part in parts})
    flat_ranks = np.argsort(np.argsort(-values, kind="stable"))
    pieces = np.split(flat_ranks, np.cumsum([grid.size for grid in grids.values()])[:-1])
    ranks = {media: piece.reshape(grid.shape) for (media, grid), piece in zip(grids.items(), pieces)}

    def probability(order: Mapping[int, np.ndarray], count: int) -> float:
        changed = replace(
            run, prompt=erased(run.prompt, {media: rank < count for media, rank in order.items()})
        )
        start = len(run.prompt)
        [done] = run.runtime.engine.run(
            [changed.replay(score_from=start, read_until=start + max(tokens) + 1)]
        )
        return math.exp(sum(done.scores[token].logprob for token in tokens) / len(tokens))

    orders = [ranks, *({media: _moved(rank, rng) for media, rank in ranks.items()} for _ in range(controls))]
    whole = probability(ranks, 0)
    curves = torch.tensor([[whole, *(probability(order, count) for count in counts)] for order in orders])
    return Faithfulness(torch.tensor([0, *counts]) / len(values), curves[0], curves[1:])


def _moved(ranks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Shifted, wrapping at the edges. Scattered cells would be a weak control: they hide no whole thing."""
    rows, cols = ranks.shape[-2:]
    shift = int(rng.integers(1, max(2, rows * cols)))
    return np.roll(ranks, divmod(shift, cols), axis=(-2, -1))
