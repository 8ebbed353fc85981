"""First token, decoding and memory, beside other engines."""

from __future__ import annotations

import random
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from statistics import median
from typing import Any

from PIL import Image

from workbench import samples
from workbench.bench.contenders import VLLM, Ours, Transformers
from workbench.bench.isolation import Isolated
from workbench.bench.table import Table
from workbench.checks import check_names
from workbench.errors import EngineError, InputError
from workbench.media import load_image

RIVALS = ("transformers-float32", "transformers-bfloat16", "transformers-float16", "vllm")
_QUESTION, _SECOND_QUESTION = "Describe this picture.", "What color is the suit?"
_BATCHES = (1, 8)
_PEAK = "Peak memory, loading included (GiB)"


def random_prompts(count: int, length: int) -> list[list[int]]:
    """Ids that are plain text in every vocabulary here, and share no prefix."""
    rng = random.Random(length)
    return [rng.choices(range(20, 250), k=length) for _ in range(count)]


def compare(
    model: str, settings: Mapping[str, Any], against: Sequence[str] | None, rounds: int, steps: int
) -> Table:
    """The first of `against` is the base of the ratios."""
    check_names("engine to compare with", against or (), RIVALS)
    if "vllm" in (against or ()) and not find_spec("vllm"):
        raise InputError("vLLM is not installed: install it, or leave it out of --against.")
    photo = _photo()
    with ExitStack() as stack:
        ours = stack.enter_context(Isolated("workbench", Ours, model, settings))
        facts, sides = ours.call("describe"), {"workbench": ours}
        for name in _default_rivals(facts) if against is None else against:
            build, dtype = (
                (VLLM, facts["dtype"]) if name == "vllm" else (Transformers, name.partition("-")[2])
            )
            sides[name] = stack.enter_context(Isolated(name, build, facts["folder"], facts["device"], dtype))
        times, length = _take_turns(sides, photo, rounds, steps)
        peaks = {name: side.peak_bytes() / 2**30 for name, side in sides.items()}
        step_bytes, kv_bytes, operations = ours.call("costs", photo, _QUESTION)
        bandwidth, matmul_rate = ours.call("limits")

    title = "{model} on {device}, {weights} weights, computing in {dtype}".format(**facts)
    table = Table(title, ["Work", *sides, "Ratio", "Share of the machine"])

    def add(work: str, costs: Mapping[str, float], share: str = "", per: float | None = None) -> None:
        table.rows.append([*_row(work, costs, per), share])

    for batch in _BATCHES:
        step = times[f"decode {batch}"]
        read = (step_bytes + batch * length * kv_bytes) / step["workbench"]
        add(f"Decode, batch {batch} (tok/s)", step, f"{read / bandwidth:.0%} of bandwidth", per=batch)
    rate = operations / times["first"]["workbench"]
    add("First token (s)", times["first"], f"{rate / matmul_rate:.0%} of matmul rate")
    add("Second question, first token (s)", times["first"] | times["second"])
    add(_PEAK, peaks | ({"vllm": float("nan")} if "vllm" in peaks else {}))
    table.notes.append(
        f"{_method(rounds, length, steps)} Only the second question, and only in workbench, uses a cache. "
        f"The machine read {bandwidth / 1e9:,.0f} GB/s and multiplied at {matmul_rate / 1e9:,.0f} GFLOP/s."
    )
    return table


def compare_packed(packed: str, plain: str, settings: Mapping[str, Any], rounds: int, steps: int) -> Table:
    """Our engine on both sides: a 4-bit checkpoint, and one of the same shape in 16 bits."""
    with (
        Isolated("4 bits", Ours, packed, settings) as small,
        Isolated("16 bits", Ours, plain, settings) as large,
    ):
        sides = {"workbench": small, "16 bits": large}
        times, length = _take_turns(sides, _photo(), rounds, steps)
        peaks = {name: side.peak_bytes() / 2**30 for name, side in sides.items()}
        title = "{model} on {device}, computing in {dtype}".format(**small.call("describe"))
    table = Table(title, ["Work", "4 bits", "16 bits", "Ratio"])
    for batch in _BATCHES:
        table.rows.append(_row(f"Decode, batch {batch} (tok/s)", times[f"decode {batch}"], per=batch))
    table.rows += [_row("First token (s)", times["first"]), _row(_PEAK, peaks)]
    table.notes.append(_method(rounds, length, steps))
    return table


def _photo() -> Image.Image:
    return load_image(samples.photo("astronaut")).resize((448, 448))


def _row(work: str, costs: Mapping[str, float], per: float | None = None) -> list[str | float | None]:
    """Each side's cost, or `per` over it, and the second side's cost over the first's."""
    ours, *others = costs.values()
    shown = [cost if per is None else per / cost for cost in costs.values()]
    return [work, *shown, f"{others[0] / ours:.1f}x" if others else ""]


def _method(rounds: int, length: int, steps: int) -> str:
    return (
        f"Medians of {rounds} rounds. A 448x448 picture in a prompt of {length} tokens; "
        f"{steps} decode steps after text prompts of that length."
    )


def _default_rivals(facts: Mapping[str, Any]) -> list[str]:
    if facts["device"] == "cpu":
        return ["transformers-float32", "transformers-bfloat16"]
    return [f"transformers-{facts['dtype']}", *(["vllm"] if find_spec("vllm") else [])]


def _take_turns(
    sides: Mapping[str, Isolated], photo: Image.Image, rounds: int, steps: int
) -> tuple[dict[str, dict[str, float]], int]:
    """Median seconds by work and side, and the prompt's length."""
    for side in sides.values():  # compile kernels and record graphs
        side.call("first_token", photo.resize((112, 112)), _QUESTION)
        for batch in _BATCHES:
            side.call("decode", random_prompts(batch, 4), 4)
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for turn in range(rounds):
        print(f"Round {turn + 1} of {rounds}", file=sys.stderr)
        # New pixels each round, since vLLM keeps encoded pictures whatever its settings.
        picture, lengths = photo.rotate(turn), {}
        for name, side in sides.items():
            elapsed, lengths[name] = side.call("first_token", picture, _QUESTION)
            seconds["first"][name].append(elapsed)
        if len(set(lengths.values())) > 1:
            raise EngineError(f"The prompts differ in length ({lengths}), so the work would not be the same.")
        elapsed, _ = sides["workbench"].call("first_token", picture, _SECOND_QUESTION, False)
        seconds["second"]["workbench"].append(elapsed)
        for batch in _BATCHES:
            for name, side in sides.items():
                prompts = random_prompts(batch, lengths[name])
                seconds[f"decode {batch}"][name].append(side.call("decode", prompts, steps))
    medians = {work: {name: median(values) for name, values in row.items()} for work, row in seconds.items()}
    return medians, lengths["workbench"]
