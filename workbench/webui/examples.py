"""Examples that the loaded model can answer."""

import random
from dataclasses import dataclass
from pathlib import Path

from workbench import samples
from workbench.models.family import Family
from workbench.samples import scenes
from workbench.webui.attachments import Attachment


@dataclass(frozen=True)
class Example:
    file: Attachment
    prompt: str
    budget: str  # for the chat, as typed in its box
    budgets: tuple[str, ...]  # one for each column of a comparison


def is_shapes(family: Family) -> bool:
    return family.checkpoint.folder.resolve() == samples.shapes_model().resolve()


def examples_for(family: Family, folder: Path) -> list[Example]:
    """Files that have to be drawn are written into `folder`."""
    if is_shapes(family):
        return _scenes(folder)
    questions = [
        ("astronaut", "What color is the suit?"),
        ("chelsea", "Describe this picture in one sentence."),
        ("rocket", "What is happening here?"),
        ("ocr", "What does the text say? Answer briefly."),
    ]
    # Where a budget counts tiles of 512 pixels, it can be no smaller than one.
    tiled = "do_image_splitting" in family.media_settings["image"]
    sides = (512, 1024, 1536, 2048) if tiled else (448, 112, 224, 336)
    if (grounding := family.grounding_prompt) and "<" not in grounding:
        questions.insert(0, ("coffee", grounding.replace("{}", "the spoon")))
    budgets = tuple(f"{side}x{side}" for side in sides)
    return [
        Example(Attachment.load(samples.photo(name)), text, budgets[0], budgets) for name, text in questions
    ]


def _scenes(folder: Path) -> list[Example]:
    first = [
        scenes.Shape("red", "circle", (0.56, 0.12, 0.86, 0.42)),
        scenes.Shape("blue", "square", (0.10, 0.20, 0.36, 0.46)),
        scenes.Shape("green", "triangle", (0.34, 0.58, 0.68, 0.92)),
    ]
    second = [
        scenes.Shape("black", "circle", (0.12, 0.55, 0.42, 0.85)),
        scenes.Shape("green", "square", (0.58, 0.20, 0.88, 0.50)),
    ]
    scenes.render(first, 720, 720).save(folder / "three-shapes.png")
    scenes.render(second, 720, 720).save(folder / "two-shapes.png")
    path, _ = scenes.random_clip(random.Random(1), frames=6)
    samples.write_clip(folder / "moving.mp4", [scenes.render([shape], 224, 224) for shape in path], fps=2)
    questions = [
        ("three-shapes.png", "Find the red circle."),
        ("two-shapes.png", "What color is the square?"),
        ("moving.mp4", "Which way does it move?"),
    ]
    budgets = tuple(f"{tokens}*28*28" for tokens in (64, 4, 16, 144))
    return [Example(Attachment.load(folder / name), text, "", budgets) for name, text in questions]
