"""How far int8 and int4 move a model's answers, beside plain rounding. Prints a Markdown table.

Every model is made to read the unrounded model's answer, and its distribution is compared at each token.
Without photos, the shapes model finds shapes in drawn scenes.
"""

import argparse
import random
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor

import workbench as wb
from workbench.inspect.compare.layer_reader import LayerReader, memory_budget
from workbench.inspect.edits.interventions import run_of
from workbench.models.loading.checkpoint import LAPTOP_MODEL
from workbench.samples import scenes


def plainly_rounded(model: str) -> wb.LLM:
    """Only the decoder's layers: 16 equal steps from the lowest to the highest of each 32 weights."""
    with wb.LLM(model, device="cpu") as llm:
        folder = llm._runtime.family.checkpoint.folder
    loaded = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    for layer in loaded.get_decoder().layers.modules():
        if isinstance(layer, torch.nn.Linear):
            groups = layer.weight.data.view(-1, 32)
            low, high = groups.aminmax(dim=1, keepdim=True)
            step = (high - low) / 15
            groups.copy_(((groups - low) / step).round() * step + low)
    return wb.LLM(loaded, device="cpu")


def questions(photos: list[Path]) -> Iterator[tuple[Path | Image.Image, str]]:
    yield from ((photo, "Describe this photo in detail.") for photo in photos)
    for seed in range(0 if photos else 100):
        shapes = scenes.random_scene(random.Random(seed))
        yield scenes.render(shapes, 448, 448), f"Find the {shapes[0].name}."


def logprobs(result: wb.Result, answer: list[int]) -> Tensor:
    run = run_of(result, "The result")
    rows = np.arange(len(answer)) + len(run.prompt) - 1
    return LayerReader(run, "logits", rows, memory_budget(), answer=answer[:-1]).read(0).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", nargs="*", type=Path, help="for SmolVLM-256M to describe")
    photos = parser.parse_args().photos
    model = LAPTOP_MODEL if photos else "shapes"
    settings = {"do_image_splitting": False} if photos else {}
    base = wb.LLM(model, device="cpu")
    others = {name: wb.LLM(model, device="cpu", quantization=name) for name in ("int8", "int4")}
    others["Plain 4 bits"] = plainly_rounded(model)
    found: dict[str, list[tuple[Tensor, Tensor, float]]] = {name: [] for name in others}
    for picture, prompt in questions(photos):
        wanted = base.ask(picture, prompt, max_tokens=64, **settings)
        answer = list(wanted.outputs[0].token_ids)
        exact = logprobs(wanted, answer)
        for name, llm in others.items():
            result = llm.ask(picture, prompt, max_tokens=1 if photos else 64, **settings)
            moved = logprobs(result, answer)
            overlap = wb.iou(result.boxes[0], wanted.boxes[0]) if result.boxes else 0.0
            divergence = (exact.exp() * (exact - moved)).sum(1)
            found[name].append((divergence, moved.argmax(1) == exact.argmax(1), overlap))
    print(f"| {model} | Tokens | KL divergence | Same top token | Box IoU |\n{'|---' * 5}|")
    for name, rows in found.items():
        divergences, same, overlaps = zip(*rows)
        print(
            f"| {name} | {sum(map(len, same)):,} | {torch.cat(divergences).mean():.2g} "
            f"| {torch.cat(same).float().mean():.1%} | {'' if photos else f'{np.mean(overlaps):.3f}'} |"
        )


if __name__ == "__main__":
    main()
