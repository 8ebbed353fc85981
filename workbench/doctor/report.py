"""The Markdown report of `make gpu-check`."""

import re
from collections import Counter
from dataclasses import dataclass, field

from workbench.doctor.processes import FAILED, NOT_RUN, PASSED, UNFINISHED, Check, Outcome

# A GitHub comment holds 65,536 characters.
_MAX_TOTAL_CHARS, _MAX_CHECK_CHARS = 50_000, 8_000


@dataclass
class Report:
    environment: str
    checks: list[Check]  # most important first
    notes: list[str]
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """The tests and the benchmarks may run out of time. The checks before them must have passed."""
        return all(o.status == PASSED if o.check.required else o.status != FAILED for o in self._listed())

    def verdict(self) -> str:
        counts = Counter(outcome.status for outcome in self._listed())
        tally = ", ".join(f"{count} {status}" for status, count in counts.items())
        if FAILED in counts:
            return f"FAILED. Of {len(self.checks)} checks: {tally}."
        if UNFINISHED in counts or NOT_RUN in counts:
            return f"Incomplete. Of {len(self.checks)} checks: {tally}."
        return f"All {len(self.checks)} checks passed."

    def __str__(self) -> str:
        listed = self._listed()
        rows = [f"| {o.check.name} | {o.status} | {o.seconds:.0f} | {o.note} |" for o in listed]
        table = "\n".join(["| Check | Result | Seconds | Note |", "|---|---|---|---|", *rows])
        parts = ["# vlm-workbench GPU check", f"**{self.verdict()}**", *self.notes, table]
        parts += ["## Environment", _fenced(self.environment)]
        shown = [(outcome, text) for outcome in listed if (text := _worth_showing(outcome))]
        for outcome, text in shown:
            room = min(_MAX_CHECK_CHARS, _MAX_TOTAL_CHARS // len(shown))
            tail = text if len(text) <= room else "[earlier output left out]\n" + text[-room:]
            parts += [f"## {outcome.check.name}: {outcome.status}", _fenced(tail)]
        return "\n\n".join(parts) + "\n"

    def _listed(self) -> list[Outcome]:
        waiting = "the run had not got this far"
        return [self.outcomes.get(check.name, Outcome(check, NOT_RUN, waiting)) for check in self.checks]


def _worth_showing(outcome: Outcome) -> str:
    """Of pytest's output: failures, the test that was cut short, and the reasons for skips."""
    if not outcome.check.is_pytest:
        return outcome.output.strip()
    if outcome.status == PASSED:
        return "\n".join(re.findall(r"(?m)^SKIPPED .*", outcome.output))
    return re.sub(r"(?m)^\S+::.+ (PASSED|SKIPPED)\b.*\n", "", outcome.output).strip()


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
