"""First token, decoding and memory, beside other engines."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from PIL import Image

from workbench import samples
from workbench.bench import report
from workbench.bench.baselines import VLLM, Transformers
from workbench.bench.cases import (
    BATCHES,
    CASES,
    CPU_BATCHES,
    CPU_CASES,
    QUESTION,
    UNTIMED_STEPS,
    Work,
    Workload,
)
from workbench.bench.our_engine import OurEngine
from workbench.bench.rounds import Side, check_same_prompts, closing_all, take_turns
from workbench.bench.table import Table
from workbench.checks import check_names
from workbench.errors import InputError
from workbench.media import load_image
from workbench.models.loading.quantization import ROUNDINGS

BASELINES = ("transformers-float32", "transformers-bfloat16", "transformers-float16", "vllm")


@dataclass(frozen=True)
class Options:
    """What the user asked for. None leaves the choice to the device."""

    cases: Sequence[str] | None
    batches: Sequence[int] | None
    rounds: int
    steps: int
    quick: bool

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The engine's, with room for the largest batch and for all the staggered requests."""
        return {"max_num_seqs": max(64, *(self.batches or BATCHES)), **given}

    def workload(self, card: bool, picture_tokens: int, context: int) -> Workload:
        everything = card or self.quick
        cases = self.cases or (CASES if everything else CPU_CASES)
        batches = sorted(set(self.batches or (BATCHES if everything else CPU_BATCHES)))
        text, long, requests, answer = (32, 4000, 16, 32) if self.quick else (picture_tokens, 8000, 64, 64)
        long = max(1, min(long, context - self.steps - UNTIMED_STEPS - 1))
        return Workload(CASES if "all" in cases else cases, batches, self.steps, text, long, requests, answer)


def check_rivals(against: Sequence[str]) -> None:
    check_names("engine to compare with", against, BASELINES)
    if "vllm" in against and not find_spec("vllm"):
        raise InputError("vLLM is not installed: install it, or leave it out of --against.")


def compare(
    model: str, settings: Mapping[str, Any], against: Sequence[str] | None, options: Options
) -> Table:
    """The first of `against` is the base of the ratios."""
    ours = Side("workbench", True, OurEngine, model, options.settings(settings))
    with closing_all([ours]):
        facts, workload, picture_tokens = _prepare(ours, options)
        costs = ours.process().call("costs", _photo(), QUESTION)
        names = default_baselines(facts, options.quick) if against is None else dict.fromkeys(against)
        longest = max(workload.long_tokens, picture_tokens + workload.answer_tokens) + workload.steps
        sides = [ours] + [
            Side(name, False, VLLM, facts, longest)
            if name == "vllm"
            else Side(name, False, Transformers, facts, name.partition("-")[2])
            for name in names
        ]
        limits = _measure(sides, workload, options.rounds, _on_card(facts))

    title = "{model} on {device}, {weights} weights, computing in {dtype}".format(**facts)
    table = Table(title, ["Work", *(side.name for side in sides), "Ratio", "Share of the machine"])
    shares = report.shares(ours, workload, costs, limits) if limits else {}
    table.rows = [[*row, shares.get(str(row[0]), "")] for row in report.rows(sides, workload)]
    table.notes = report.notes(sides, workload, options.rounds, picture_tokens)
    if limits:
        table.notes[0] += (
            f" The machine read {limits['bandwidth'] / 1e9:,.0f} GB/s and multiplied at "
            f"{limits['matmul'] / 1e9:,.0f} GFLOP/s."
        )
    if against is None and _is_packed(facts):
        table.notes.append(
            "transformers needs another package for 4-bit weights, so it runs only if --against names it."
        )
    return table


def compare_widths(models: Mapping[str, tuple[str, Mapping[str, Any]]], options: Options) -> Table:
    """Our engine on both sides. Each has a name, a model and settings, and the second is the base."""
    sides = [
        Side(name, True, OurEngine, model, options.settings(settings))
        for name, (model, settings) in models.items()
    ]
    with closing_all(sides):
        facts, workload, picture_tokens = _prepare(sides[0], options)
        _measure(sides, workload, options.rounds, _on_card(facts), limits=False)
    return Table(
        "{model} on {device}, computing in {dtype}".format(**facts),
        ["Work", *models, "Ratio"],
        [row for row in report.rows(sides, workload) if row[0] != report.SECOND_QUESTION],
        report.notes(sides, workload, options.rounds, picture_tokens),
    )


def default_baselines(facts: Mapping[str, Any], quick: bool) -> list[str]:
    """A quick run leaves out those that take minutes: bfloat16 on a CPU, and vLLM's compilation."""
    if facts["device"] == "cpu":
        dtypes = ["float32"] if quick else ["float32", "bfloat16"]
    else:
        dtypes = [facts["dtype"]]
    names = [] if _is_packed(facts) else [f"transformers-{dtype}" for dtype in dtypes]
    return names + (["vllm"] if _on_card(facts) and not quick and find_spec("vllm") else [])


def _prepare(ours: Side, options: Options) -> tuple[dict[str, Any], Workload, int]:
    """Load our engine, and fit the work to its device. The number is a picture prompt's tokens."""
    facts = ours.process().call("describe")
    picture_tokens = ours.process().call("prompt_tokens", _photo(), QUESTION)
    return facts, options.workload(_on_card(facts), picture_tokens, facts["max_model_len"]), picture_tokens


def _measure(
    sides: Sequence[Side], workload: Workload, rounds: int, card: bool, limits: bool = True
) -> dict[str, float] | None:
    """Returns the machine's limits, probed in the first side's process.

    A CPU's speed drifts, so the sides take turns. On a card, each side has all the memory to itself.
    """

    def works(turn: int) -> Iterator[Work]:
        """The untimed round compiles kernels, and on a card grows the KV cache."""
        if turn or card:
            return workload.works(_photo(), turn)
        return workload.shortened().works(_photo().resize((112, 112)), 0)

    probed = None
    for group in [[side] for side in sides] if card else [list(sides)]:
        with closing_all(group):
            take_turns(group, works, rounds)
            if limits and sides[0] in group:
                probed = sides[0].run(Work("the machine's rates", "limits", ()))
    check_same_prompts(sides)
    return probed


def _is_packed(facts: Mapping[str, Any]) -> bool:
    """Whether the checkpoint itself is quantised."""
    return facts["quantization"] not in (None, *ROUNDINGS)


def _on_card(facts: Mapping[str, Any]) -> bool:
    return facts["device"].startswith("cuda")


def _photo() -> Image.Image:
    return load_image(samples.photo("astronaut")).resize((448, 448))
