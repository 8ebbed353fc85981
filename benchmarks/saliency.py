"""How often each map finds the object that was asked about, on COCO photos. Prints a Markdown table.

A photo's object is the class with the largest mask among those that cover 2% to 35% of it. A map hits if its
highest cell is at least a quarter on that mask. In the order of their ids, the photos that have an object go
to the first and the second half in turn. The formulas were chosen on the first half.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from workbench import LLM, Result
from workbench.inspect.attention.picture_map import PictureMap
from workbench.inspect.gradients.saliency import METHODS

BASELINE = "attention, contrast"
MAPS: dict[str, Callable[[Result], PictureMap]] = {
    BASELINE: lambda result: result.attention(0),
    **{name: lambda result, name=name: result.saliency(0, method=name) for name in METHODS},  # type: ignore[misc]
}


QUESTIONS = {
    "color": ["What color is the {}? Answer with one word."],
    "other": [
        "Is there a {} in the picture?",
        "Where is the {}?",
        "Is the {} large or small?",
        "Describe the {}.",
    ],
}


def photos(annotations: Path) -> Iterator[tuple[str, str, Image.Image]]:
    """Each photo's file name, with its object's class and mask."""
    coco = json.loads(annotations.read_text(encoding="utf-8"))
    classes = {category["id"]: category["name"] for category in coco["categories"]}
    polygons = defaultdict(list)
    for one in coco["annotations"]:
        if isinstance(one["segmentation"], list):  # a crowd has no polygons
            polygons[one["image_id"]] += [(classes[one["category_id"]], p) for p in one["segmentation"]]
    for photo in sorted(coco["images"], key=lambda photo: photo["id"]):
        masks: dict[str, Image.Image] = {}
        for name, polygon in polygons[photo["id"]]:
            mask = masks.setdefault(name, Image.new("L", (photo["width"], photo["height"])))
            ImageDraw.Draw(mask).polygon(polygon, fill=255)
        areas = {name: np.mean(np.array(mask) > 0) for name, mask in masks.items()}
        if fitting := [name for name, area in areas.items() if 0.02 <= area <= 0.35]:
            name = max(fitting, key=areas.__getitem__)
            yield photo["file_name"], name, masks[name]


def is_hit(made: PictureMap, mask: Image.Image) -> bool:
    covered = np.array(mask.resize(tuple(made.grid.shape[::-1]), Image.Resampling.BOX)) / 255
    return bool(covered.flat[int(made.grid.argmax())] >= 0.25)


def mean_and_interval(values: np.ndarray) -> str:
    """A 95% bootstrap interval, over photos."""
    means = np.random.default_rng(0).choice(values, (10_000, len(values))).mean(1)
    return "{:.2f} ({:.2f} to {:.2f})".format(values.mean(), *np.quantile(means, [0.025, 0.975]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path, help="COCO's instances file")
    parser.add_argument("images", type=Path, help="the folder of its photos")
    parser.add_argument("--half", choices=("first", "second"), default="second")
    parser.add_argument("--questions", choices=QUESTIONS, default="color")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--faithfulness", action="store_true", help="which takes most of the time")
    parser.add_argument("--photos", type=int, metavar="N", help="the first N photos only")
    args = parser.parse_args()
    chosen = list(photos(args.annotations))[args.half == "second" :: 2][: args.photos]
    questions, names = QUESTIONS[args.questions], [BASELINE, *args.methods]

    # For each map, photo and question: whether it hit, its seconds and its faithfulness gap.
    figures = np.zeros((len(names), len(chosen), len(questions), 3))
    with LLM("HuggingFaceTB/SmolVLM-256M-Instruct") as llm:
        for photo, question in np.ndindex(figures.shape[1:3]):
            file, thing, mask = chosen[photo]
            prompt = questions[question].format(thing)
            result = llm.ask(args.images / file, prompt, max_tokens=1, do_image_splitting=False)
            for index, name in enumerate(names):
                began = time.process_time()
                made = MAPS[name](result)
                seconds = time.process_time() - began
                gap = made.faithfulness([0.1], controls=1).gap if args.faithfulness else np.nan
                figures[index, photo, question] = is_hit(made, mask), seconds, gap

    hits, seconds, gaps = np.moveaxis(figures.mean(2), -1, 0)
    print(f"{len(chosen)} photos, with {questions}")
    print(f"| Map | Hit rate | Gain over attention | CPU seconds | Faithfulness gap |\n{'|---' * 5}|")
    for index, name in enumerate(names):
        rate, gain = mean_and_interval(hits[index]), mean_and_interval(hits[index] - hits[0])
        gap = mean_and_interval(gaps[index]) if args.faithfulness else ""
        print(f"| {name} | {rate} | {gain} | {seconds[index].mean():.1f} | {gap} |")


if __name__ == "__main__":
    main()
