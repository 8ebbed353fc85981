"""How often each map finds the object that was asked about, on COCO photos. Prints Markdown tables.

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
from scipy.stats import binomtest

from workbench import LLM, Result
from workbench.inspect.attention.picture_map import PictureMap
from workbench.inspect.gradients.saliency import METHODS

BASELINE = "attention, contrast"
MAPS: dict[str, Callable[[Result], PictureMap]] = {
    BASELINE: lambda result: result.attention(0),
    **{name: lambda result, name=name: result.saliency(0, method=name) for name in METHODS},  # type: ignore[misc]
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
    return "{:+.2f} ({:+.2f} to {:+.2f})".format(values.mean(), *np.quantile(means, [0.025, 0.975]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations", type=Path, help="COCO's instances file")
    parser.add_argument("images", type=Path, help="the folder of its photos")
    parser.add_argument("--half", choices=("first", "second"), default="second")
    parser.add_argument("--question", default="What color is the {}? Answer with one word.")
    parser.add_argument("--faithfulness", type=int, metavar="N", help="on the first N photos only")
    parser.add_argument("--photos", type=int, metavar="N", help="everything on the first N photos only")
    args = parser.parse_args()
    chosen = list(photos(args.annotations))[args.half == "second" :: 2][: args.photos]

    with LLM("HuggingFaceTB/SmolVLM-256M-Instruct") as llm:
        results = [
            llm.ask(args.images / file, args.question.format(name), max_tokens=1, do_image_splitting=False)
            for file, name, _ in chosen
        ]
        print(f"{len(results)} photos, {args.question!r}")
        print("| Map | Hit rate | Less the attention map's | CPU seconds for a map |\n|---|---|---|---|")
        maps, hits = {}, {}
        for name, make in MAPS.items():
            began = time.process_time()
            maps[name] = [make(result) for result in results]
            seconds = (time.process_time() - began) / len(results)
            hits[name] = np.array([is_hit(made, mask) for made, (*_, mask) in zip(maps[name], chosen)], int)
            low, high = binomtest(int(hits[name].sum()), len(results)).proportion_ci(method="wilson")
            gain = mean_and_interval(hits[name] - hits[BASELINE])
            rate = f"{hits[name].mean():.2f} ({low:.2f} to {high:.2f})"
            print(f"| {name} | {rate} | {gain} | {seconds:.1f} |", flush=True)

        print("\n| Map | Faithfulness gap, with a tenth of the cells erased |\n|---|---|")
        for name, made in maps.items():
            gaps = [one.faithfulness([0.1], controls=1).gap for one in made[: args.faithfulness]]
            print(f"| {name} | {mean_and_interval(np.array(gaps))} |", flush=True)


if __name__ == "__main__":
    main()
