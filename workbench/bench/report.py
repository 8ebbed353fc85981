"""From what the sides measured to the rows and notes of a table."""

from collections import defaultdict
from collections.abc import Sequence

from workbench.bench.cases import ARRIVAL_GAP, SAMPLED, Figures, Workload
from workbench.bench.rounds import Side
from workbench.bench.table import Cell

FIRST_TOKEN, SECOND_QUESTION = "First token (s)", "Second question, first token (s)"


def rows(sides: Sequence[Side], workload: Workload) -> list[list[Cell]]:
    """Each has the work, a cell for each side, and the ratio."""
    cases = workload.cases

    def row(label: str, work: str, figure: str, per: float | None = None) -> list[Cell]:
        return compared(label, [side.figure(work, figure) for side in sides], per)

    def our_cells(work: str, figure: str) -> list[Cell]:
        return [side.figure(work, figure) if side.ours else None for side in sides]

    decodes = list(workload.decodes())
    rates = {label: row(f"{label} (tok/s)", work, "step", batch) for label, work, batch, _ in decodes}
    found = [rates.pop(label) for label, work, *_ in decodes if work.startswith("decode")]
    if "first-token" in cases:
        # The others have no cache, so a second question costs them what the first did.
        second = [side.figure("second question" if side.ours else "first token", "seconds") for side in sides]
        found += [row(FIRST_TOKEN, "first token", "seconds"), compared(SECOND_QUESTION, second)]
    # vLLM takes most of the card whatever it needs, and in another process.
    peaks = [side.peak_bytes / 2**30 if side.peak_bytes and side.name != "vllm" else None for side in sides]
    found += [compared("Peak memory, loading included (GiB)", peaks), *rates.values()]
    if "long-context" in cases:
        found.append(row(f"First token after {workload.long_tokens:,} tokens (s)", "long context", "first"))
    if "staggered" in cases:
        found.append(row("Staggered pictures (tok/s)", "staggered", "token", per=1))
        found += [row(f"Staggered pictures, first token, {p} (s)", "staggered", p) for p in ("p50", "p95")]
    for label, work, *_ in decodes:
        times = [1000 * cell if isinstance(cell, float) else cell for cell in our_cells(work, "host")]
        found.append(compared(f"Host time per step: {label.lower()} (ms)", times))
    if "attention-map" in cases:
        maps, answers = our_cells("attention map", "map"), our_cells("attention map", "answer")
        percents = [
            100 * one / whole if isinstance(one, float) and isinstance(whole, float) else one
            for one, whole in zip(maps, answers)
        ]
        # A short max_model_len cuts the answer.
        tokens = sides[0].figure("attention map", "tokens")
        length = int(tokens) if isinstance(tokens, int | float) else workload.map_tokens
        found.append(compared("Attention map (s)", maps))
        found.append(compared(f"Attention map, share of a {length}-token answer's time (%)", percents))
    return found


def shares(ours: Side, workload: Workload, costs: tuple[int, int, int], limits: Figures) -> dict[str, str]:
    """By row, how much of the machine's limit our engine reached. `costs` is from `OurEngine.costs`."""
    step_bytes, kv_bytes, operations = costs
    found = {}
    for label, work, batch, length in workload.decodes():
        if isinstance(step := ours.figure(work, "step"), float):
            read = (step_bytes + batch * length * kv_bytes) / step
            found[f"{label} (tok/s)"] = f"{read / limits['bandwidth']:.0%} of bandwidth"
    if "first-token" in workload.cases and isinstance(first := ours.figure("first token", "seconds"), float):
        found[FIRST_TOKEN] = f"{operations / first / limits['matmul']:.0%} of matmul rate"
    return found


def notes(sides: Sequence[Side], workload: Workload, rounds: int, picture_tokens: int) -> list[str]:
    """The method, and then the reason for each missing figure."""
    method = [
        f"Medians of {rounds} rounds." if rounds > 1 else "One round.",
        f"A 448x448 picture in a prompt of {picture_tokens} tokens; {workload.steps} decode steps after "
        f"text prompts of {workload.text_tokens} tokens.",
    ]
    if "sampling" in workload.cases:
        method.append(f"Sampling has {', '.join(f'{name}={value}' for name, value in SAMPLED.items())}.")
    if "staggered" in workload.cases:
        method.append(
            f"{workload.requests} staggered requests arrive {1000 * ARRIVAL_GAP:.0f} ms apart, and each "
            f"gets {workload.answer_tokens} tokens."
        )
    method.append("Only a second question and an attention map, and only in workbench, use a cache.")
    problems = defaultdict(list)
    for side in sides:
        for work, (cell, reason) in side.problems.items():
            problems[side.name, cell, reason].append(work)
    reasons = [f"{name}, {', '.join(works)}: {cell}. {why}" for (name, cell, why), works in problems.items()]
    return [" ".join(method), *reasons]


def compared(label: str, costs: Sequence[Cell], per: float | None = None, digits: int = 1) -> list[Cell]:
    """Each side's cost, or `per` over it, and the second side's cost over the first's."""
    shown = [per / cost if per and isinstance(cost, float) else cost for cost in costs]
    ours, base = [*costs, None][:2]
    ratio = (
        f"{base / ours:.{digits}f}x" if isinstance(ours, float) and isinstance(base, float) and ours else ""
    )
    return [label, *shown, ratio]
