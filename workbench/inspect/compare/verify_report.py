"""What `r.verify()` returns."""

from dataclasses import dataclass

from PIL import Image

from workbench.errors import InputError
from workbench.viz import html
from workbench.viz.series import draw_errors

_HEADER = ("Stage", "Error", "Limit", "Drift", "Verdict")


@dataclass(frozen=True)
class Stage:
    """One comparison. docs/differences.md gives each stage's unit."""

    name: str
    error: float  # what this stage adds, when both sides start it from the same input
    limit: float  # the most that the dtype explains
    drift: float | None = None  # for a layer: the distance when each side runs on its own
    detail: str = ""

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


@dataclass(frozen=True, repr=False)
class Verification:
    stages: tuple[Stage, ...]  # in the order that the model computes them
    reference: str
    dtype: str
    shared: tuple[str, ...]  # inputs that the reference took from us, and so did not check
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return self.first_divergence is None

    @property
    def first_divergence(self) -> str | None:
        """The name of the first stage that departs by more than the dtype explains."""
        return next((stage.name for stage in self.stages if not stage.ok), None)

    def draw(self) -> Image.Image:
        """Each layer's error against its limit."""
        layers = [stage for stage in self.stages if stage.drift is not None]
        if not layers:
            raise InputError(f"No layer was compared with {self.reference}: see stages.")
        series = {
            "added by this stage": [stage.error for stage in layers],
            "drift so far": [stage.drift or 0 for stage in layers],
        }
        names, limits = [stage.name for stage in layers], [stage.limit for stage in layers]
        return draw_errors(names, series, limits, self.first_divergence)

    def __repr__(self) -> str:
        rows = [_HEADER, *self._rows()]
        widths = [max(len(row[column]) for row in rows) for column in range(len(_HEADER))]
        table = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self._verdict(), *table, *self._remarks()])

    def _repr_html_(self) -> str:
        plot = [html.figure(self.draw())] if any(stage.drift is not None for stage in self.stages) else []
        return html.fragment(self._verdict(), *plot, html.table(_HEADER, self._rows()), *self._remarks())

    def _verdict(self) -> str:
        if self.ok:
            return f"Agrees with {self.reference}, to within {self.dtype} rounding."
        return f"Departs from {self.reference} at: {self.first_divergence}."

    def _remarks(self) -> list[str]:
        shared = [f"Taken from us, and so not checked: {'; '.join(self.shared)}."] if self.shared else []
        return [*shared, *self.notes]

    def _rows(self) -> list[tuple[str, ...]]:
        """Neighbouring layers with one verdict share a row, which shows the one nearest its limit."""
        groups: list[list[Stage]] = []
        for stage in self.stages:
            last = groups[-1][-1] if groups and groups[-1][-1].name != self.first_divergence else None
            if last and (_stem(last), last.ok, last.detail) == (_stem(stage), stage.ok, stage.detail):
                groups[-1].append(stage)
            else:
                groups.append([stage])
        rows: list[tuple[str, ...]] = []
        for group in groups:
            name = group[0].name + (f" to {group[-1].name.split()[-1]}" if len(group) > 1 else "")
            worst = max(group, key=lambda stage: stage.error / (stage.limit or 1))
            drift = "" if worst.drift is None else _number(max(stage.drift or 0 for stage in group))
            verdict = ("ok" if worst.ok else "DEPARTS") + (f": {worst.detail}" if worst.detail else "")
            rows.append((name, _number(worst.error), _number(worst.limit), drift, verdict))
        return rows


def _stem(stage: Stage) -> str:
    return stage.name.rstrip("0123456789")


def _number(value: float) -> str:
    return (
        f"{value:.0f}" if value == 0 or value >= 10 else f"{value:.2g}" if value >= 0.01 else f"{value:.1e}"
    )
