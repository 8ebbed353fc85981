"""A sweep beside the loop that one would write with transformers, doing the same work."""

from collections.abc import Mapping
from itertools import product
from time import perf_counter
from typing import Any

from workbench import samples
from workbench.bench.baselines import Transformers
from workbench.bench.table import Table
from workbench.checks import check_int
from workbench.errors import EngineError, InputError
from workbench.llm import LLM
from workbench.media import load_image
from workbench.models.loading.checkpoint import LAPTOP_MODEL

PROMPTS = (
    "Describe the picture.",
    "What is the person wearing?",
    "What is in the background?",
    "Write a caption for this photo.",
)
TEMPERATURES = (0.0, 0.7, 1.0)


def time_sweep(
    model: str = LAPTOP_MODEL, settings: Mapping[str, Any] | None = None, new_tokens: int = 32
) -> dict[str, Any]:
    """Seconds for 4 prompts x 2 budgets x 3 temperatures on one photo, by `llm.sweep` and by transformers.

    Both start loaded and warm, with nothing cached, and write exactly `new_tokens` tokens in every cell.
    `settings` go to `LLM`. The model is SmolVLM, or another Idefics3.
    """
    from transformers import AutoProcessor

    new_tokens = check_int("new_tokens", new_tokens, 1)
    picture = load_image(samples.photo("astronaut"))
    with LLM(model, **(settings or {})) as llm:
        checkpoint, facts = llm._runtime.family.checkpoint, llm._runtime.describe()
        if checkpoint.config["model_type"] not in ("idefics3", "smolvlm"):
            raise InputError(f"The sweep benchmark counts its budgets in tiles: use {LAPTOP_MODEL}.")
        processor = AutoProcessor.from_pretrained(checkpoint.folder)
        loop = Transformers(facts | {"folder": checkpoint.folder, "media": {}}, facts["dtype"], processor)
        tile = checkpoint.config["vision_config"]["image_size"]
        # The budgets, as max_pixels and as the processor's options: one tile, and four with their overview.
        budgets: dict[int, dict[str, Any]] = {
            tile**2: {"do_image_splitting": False},
            (2 * tile) ** 2: {"size": {"longest_edge": 2 * tile}},
        }
        fixed: dict[str, Any] = {"seed": 0, "ignore_eos": True, "use_tqdm": False}
        llm.sweep(picture, list(PROMPTS), max_pixels=tile**2, max_tokens=2, **fixed)
        loop.answer(picture, PROMPTS[0], budgets[tile**2], 0.0, 2)
        llm.reset_prefix_cache()

        began = perf_counter()
        sweep = llm.sweep(
            picture, PROMPTS, max_pixels=[*budgets], temperature=TEMPERATURES, max_tokens=new_tokens, **fixed
        )
        ours = perf_counter() - began

        grid = list(product(PROMPTS, budgets.values(), TEMPERATURES))
        began = perf_counter()
        answers = [loop.answer(picture, prompt, tiling, t, new_tokens) for prompt, tiling, t in grid]
        theirs = perf_counter() - began

        cells: list[Any] = list(sweep)
        for cell, (prompt_ids, answer_ids) in zip(cells, answers):
            if cell.prompt_token_ids != prompt_ids or len(cell.token_ids) != len(answer_ids):
                raise EngineError("The sweep and the loop did different work, so their times do not compare.")
        greedy = [cell.token_ids == ids for cell, (_, ids), (*_, t) in zip(cells, answers, grid) if t == 0]
        return {
            **{name: facts[name] for name in ("model", "device", "dtype")},
            "cells": len(grid),
            "new_tokens": new_tokens,
            "prompt_tokens": sum(len(prompt_ids) for prompt_ids, _ in answers),
            "sweep_seconds": ours,
            "loop_seconds": theirs,
            "speedup": theirs / ours,
            "greedy_cells": len(greedy),
            "greedy_cells_equal": sum(greedy),
        }


def as_table(figures: Mapping[str, Any]) -> Table:
    header = ["Cells", "llm.sweep (s)", "transformers loop (s)", "Ratio"]
    row = [figures["cells"], figures["sweep_seconds"], figures["loop_seconds"], f"{figures['speedup']:.1f}x"]
    note = (
        "4 prompts, 2 budgets (1 tile and 5) and 3 temperatures, {new_tokens} tokens each, from cold caches. "
        "{greedy_cells_equal} of the {greedy_cells} greedy cells had the same tokens on both sides."
    )
    return Table("A sweep on {model}, in {dtype}".format(**figures), header, [row], [note.format(**figures)])
