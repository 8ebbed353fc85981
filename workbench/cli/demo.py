"""Ask SmolVLM about a photo and the shapes model for a box, and write one page. It needs no GPU."""

import argparse
import random
from pathlib import Path

from workbench.cli import flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("demo.html"), help="default: demo.html")


def run(args: argparse.Namespace) -> None:
    from workbench.llm import LLM
    from workbench.models.loading.checkpoint import LAPTOP_MODEL
    from workbench.samples import photo, scenes
    from workbench.viz import html

    out = flags.check_output(args.out, (".html",))
    shapes = scenes.random_scene(random.Random(5))
    questions = [
        (LAPTOP_MODEL, photo("astronaut"), "What color is the suit? Answer with one word.", 0),
        ("shapes", scenes.render(shapes, 1200, 900), f"Find the {shapes[0].color} {shapes[0].kind}.", None),
    ]
    cards = []
    for model, picture, prompt, token in questions:
        with LLM(model) as llm:
            result = llm.ask(picture, prompt, max_pixels=512 * 512 if model == LAPTOP_MODEL else None)
            print(f"{model}: {prompt} -> {result.text.strip()}")
            looked = result.attention(token)
            cards.append(result._card(html.figure(looked.draw(), repr(looked), max_side=640)))
    note = "The shapes model is a toy of one million parameters that knows only its own scenes."
    out.write_text(html.page("vlm-workbench", *cards, note), encoding="utf-8")
    print(f"Wrote {out}")
