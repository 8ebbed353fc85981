"""How often each attention method finds the object that was asked about, on generated scenes.

Every scene has two or three shapes, so a map that shows all objects alike does not score well. Heads are
calibrated on other scenes than those that are scored. Prints a Markdown table.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np
from PIL import Image

from workbench import LLM
from workbench.inspect.attention.combine import METHODS, on_box
from workbench.samples import scenes

SIDE = 512
QUESTIONS = {"color": "What color is the {0.kind}?", "find": "Find the {0.name}."}


def tasks(seed: int, question: str) -> Iterator[tuple[Image.Image, str, scenes.Shape]]:
    rng = random.Random(seed)
    while True:
        if len(shapes := scenes.random_scene(rng)) > 1:
            yield scenes.render(shapes, SIDE, SIDE), question.format(shapes[0]), shapes[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--question", choices=QUESTIONS, default="color")
    parser.add_argument("--suffix", default="", help="added to each question")
    parser.add_argument("--untiled", action="store_true", help="for SmolVLM: one tile")
    parser.add_argument("--scenes", type=int, default=100)
    parser.add_argument("--calibration-scenes", type=int, default=30)
    args = parser.parse_args()
    question = f"{QUESTIONS[args.question]} {args.suffix}".strip()
    # The colour is the answer's first token. A box takes all of them.
    token, max_tokens = (0, 1) if args.question == "color" else (None, 48)
    settings = {"max_tokens": max_tokens} | ({"do_image_splitting": False} if args.untiled else {})

    scores, right = defaultdict(list), []
    with LLM(args.model) as llm:
        asked = []
        for picture, prompt, shape in islice(tasks(1, question), args.scenes):
            result, box = llm.ask(picture, prompt, **settings), shape.xyxy(SIDE, SIDE)
            asked.append((result, box))
            right.append(shape.color in result.text.lower())
            for method in METHODS:
                judged = on_box(result.attention(token, method=method).grid.numpy(), (SIDE, SIDE), box)
                scores["heads, uncalibrated" if method == "heads" else method].append(judged[:2])
            scores["chance"].append(judged[2:])
        examples = islice(tasks(2, question), args.calibration_scenes)
        calibration = llm.calibrate_heads(
            [(picture, prompt, shape.xyxy(SIDE, SIDE), token) for picture, prompt, shape in examples],
            **settings,
        )
        for result, box in asked:
            grid = result.attention(token, method="heads").grid.numpy()
            scores["heads, calibrated"].append(on_box(grid, (SIDE, SIDE), box)[:2])

    print(f"{args.model}, {question!r}, {args.scenes} scenes; right colour in {np.mean(right):.0%}")
    print(calibration)
    print("| Method | Hit rate | Share | Standard errors | Hit rate where the colour was right |")
    print("|---" * 5 + "|")
    for name, rows in scores.items():
        values = np.array(rows, float)
        (hits, share), errors = values.mean(0), values.std(0, ddof=1) / len(values) ** 0.5
        when_right = values[right, 0].mean()
        print(f"| {name} | {hits:.2f} | {share:.2f} | {errors[0]:.2f}, {errors[1]:.2f} | {when_right:.2f} |")


if __name__ == "__main__":
    main()
