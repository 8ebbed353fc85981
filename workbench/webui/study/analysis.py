"""What the page shows of a run: its means, plot, paired tests and worst cases. The sweep computes them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from markupsafe import Markup

from workbench.cautions import collecting
from workbench.errors import InputError
from workbench.sweep import Sweep, load_run
from workbench.sweep.scores.scorer import BUILT_IN
from workbench.sweep.views import curves, figures
from workbench.sweep.views.labels import shown
from workbench.sweep.views.table import AVERAGED
from workbench.viz import grid
from workbench.webui.study.runs import Run

if TYPE_CHECKING:
    import pandas as pd

CASES = 8  # at first, and with each press of More
COSTS = ("image_tokens", "seconds")


class Choice(NamedTuple):
    """What the user wants to see of a run. Empty text leaves it to the sweep."""

    score: str = ""
    x: str = ""
    setting: int | None = None  # the row of the summary that the cases come from
    failed: bool = False  # the failed cells, in place of the worst
    cases: int = CASES


@dataclass(frozen=True)
class Analysis:
    """A run under one score. Each of its parts is computed once, when it is first needed."""

    run: Run
    saved: Sweep
    sweep: Sweep  # with the score, if it had to be computed
    score: str
    run_warnings: Sequence[str]
    score_warnings: Sequence[str] = ()
    _plots: dict[str, Markup] = field(default_factory=dict)

    @classmethod
    def load(cls, run: Run) -> Analysis:
        """Under the run's first score."""
        warnings: list[str] = []
        with collecting(warnings):
            saved = load_run(run.folder)
        # The notes tell of missing cells too, and in words that suit the page.
        warnings = [text for text in warnings if not text.startswith(f"{run.folder} holds ")]
        return cls(run, saved, saved, _own_measures(saved)[0], [*warnings, *run.warnings])

    def scored_by(self, score: str) -> Analysis:
        if score in ("", self.score):
            return self
        warnings: list[str] = []
        with collecting(warnings):
            sweep = self.saved if score in self.measures else self.saved.evaluate([score])
        return Analysis(self.run, self.saved, sweep, score, self.run_warnings, warnings)

    @cached_property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys([*self.sweep.notes, *self.score_warnings, *self.run_warnings]))

    @property
    def measures(self) -> list[str]:
        return _own_measures(self.saved)

    @property
    def further_scores(self) -> list[str]:
        return [name for name in BUILT_IN if name not in self.measures]

    @cached_property
    def failed(self) -> int:
        return int(self.sweep.df["error"].notna().sum())

    @property
    def missing(self) -> int:
        return self.saved.provenance[0]["cells"] - len(self.saved)

    @property
    def has_answers(self) -> bool:
        return self.failed < len(self.sweep)

    @cached_property
    def compared(self) -> list[str]:
        """The axes whose values are set against each other."""
        varied = self.sweep._table.varied
        return [name for name in varied if name not in AVERAGED] if self.has_answers else []

    @property
    def default_x(self) -> str:
        return curves.default_x(self.sweep._table)

    @cached_property
    def summary(self) -> pd.DataFrame:
        return self.sweep.summary()

    @cached_property
    def means(self) -> figures.Means:
        return figures.means(self.sweep._table, self.summary)

    @cached_property
    def tests(self) -> dict[str, pd.DataFrame]:
        """By axis. One has none if no question has been scored under two of its values."""
        found = {}
        for axis in self.compared:
            with suppress(InputError):
                found[axis] = self.sweep.compare(axis, self.score)
        return found

    def plot(self, x: str) -> Markup:
        from workbench.viz.plots import as_picture

        if x not in self._plots:
            self._plots[x] = grid.figures([as_picture(self.sweep.plot(self.score, x))])
        return self._plots[x]

    def setting(self, row: int | None) -> Mapping[str, Any]:
        """The values that a row of the summary stands for."""
        if row is None or not self.compared:
            return {}
        values = self.summary[self.compared].iloc[[row]].astype(object)
        return values.where(values.notna(), None).to_dict("records")[0]

    def label(self, axis: str, value: Any) -> str:
        import pandas as pd

        return shown(self.sweep._table, axis, None if pd.isna(value) else value)

    def cases(self, choice: Choice) -> tuple[Sweep, int]:
        """The cells to show, and how many there are to choose from."""
        table = self.sweep.df
        wanted = table["error" if choice.failed else self.score].notna()
        for axis, value in self.setting(choice.setting).items():
            wanted &= table[axis].isna() if value is None else table[axis].isin([value])
        if choice.failed:
            return self.sweep[wanted & (wanted.cumsum() <= choice.cases)], int(wanted.sum())
        return self.sweep[wanted].worst(choice.cases, self.score), int(wanted.sum())


def _own_measures(sweep: Sweep) -> list[str]:
    return [*sweep._table.scores.values(), "logprob"]
