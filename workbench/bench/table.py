"""A benchmark's figures, as Markdown or JSON."""

from dataclasses import dataclass, field

# What stands in a cell in place of its figure. A note under the table gives the reason.
DOES_NOT_FIT, FAILED = "does not fit", "failed"
Cell = str | float | None


@dataclass
class Table:
    title: str
    header: list[str]
    rows: list[list[Cell]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *([_cell(v) for v in row] for row in self.rows)]
        grid = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return "\n\n".join([f"### {self.title}", grid, *self.notes])


def _cell(value: Cell) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return f"{value:,.0f}" if abs(value) >= 100 or isinstance(value, int) else f"{value:.3g}"
