"""How often a sweep's 95% intervals cover the truth, and how often its paired test rejects a true null.

python benchmarks/intervals.py
"""

import numpy as np

from workbench.sweep.scores.uncertainty import difference, estimate

# The name, the number of pictures, the most questions about one, the true mean, and if scores are 0 or 1.
DESIGNS = [
    ("Right or wrong", 30, 1, 0.7, True),
    ("Right or wrong", 200, 1, 0.5, True),
    ("Right or wrong", 200, 1, 0.95, True),
    ("Right or wrong", 30, 10, 0.7, True),
    ("Right or wrong", 100, 10, 0.9, True),
    ("Graded, as IoU", 30, 1, 0.7, False),
    ("Graded, as IoU", 60, 10, 0.7, False),
]


def simulate(pictures: int, most: int, mean: float, binary: bool, trials: int) -> tuple[float, float]:
    """The shares of trials with the truth covered, and with p under 0.05 between two equal settings."""
    rng, covered, rejected = np.random.default_rng(0), 0, 0
    for _ in range(trials):
        clusters = np.repeat(np.arange(pictures), rng.integers(1, most + 1, pictures))
        # A picture is easy or hard for all its questions, and more or less so under each setting.
        ease = rng.beta(2 * mean, 2 * (1 - mean), pictures).clip(1e-9, 1 - 1e-9)
        chances = rng.beta(2 * ease, 2 * (1 - ease), (2, pictures))[:, clusters]
        noise = rng.random(chances.shape)
        scores = noise < chances if binary else chances + (2 * noise - 1) * np.minimum(chances, 1 - chances)
        first, second = (np.stack([side, np.ones(len(side))], axis=1) for side in scores)
        _, low, high = estimate(first, clusters)
        covered += low <= mean <= high
        rejected += difference(first, second, clusters)[1] < 0.05
    return covered / trials, rejected / trials


if __name__ == "__main__":
    for name, pictures, most, mean, binary in DESIGNS:
        covered, rejected = simulate(pictures, most, mean, binary, 10_000)
        questions = "1" if most == 1 else f"1 to {most}"
        print(f"| {name} | {pictures} | {questions} | {mean} | {covered:.1%} | {rejected:.1%} |")
