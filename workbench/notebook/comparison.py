"""Answers side by side, each under its own controls."""

import math
from collections.abc import Mapping
from contextlib import closing
from time import monotonic
from typing import Any

import ipywidgets as widgets

from workbench.errors import EngineError, InputError
from workbench.llm import LLM
from workbench.notebook.still import Still
from workbench.result import Result
from workbench.runtime.parsing import from_question
from workbench.viz import grid, html

_REDRAW_SECONDS = 0.1
_MOST_COLUMNS = 4
# Each control's title, its value if none is given, and its stops. A value that is given joins them.
_SLIDERS: dict[str, tuple[str, Any, list[Any]]] = {
    "max_pixels": ("Budget", None, [(28 * n) ** 2 for n in (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)]),
    "temperature": ("Temperature", 0, [n / 10 for n in range(21)]),
    "top_p": ("Top p", 1, [n / 20 for n in range(1, 21)]),
    "seed": ("Seed", 0, list(range(20))),
    "max_tokens": ("Max tokens", 256, [2**n for n in range(11)]),
}
_STYLE = """<style>
.wb-compare { max-width: 1240px; color: var(--jp-content-font-color1); }
.wb-compare .wb-column { container-type: inline-size; }
.wb-compare .widget-html-content { min-width: 0; line-height: 1.5; }
.wb-compare .widget-label { width: 84px; text-align: start; }
.wb-compare .widget-readout { min-width: 62px; text-align: end; }
.wb-compare .widget-slider .slider-container { min-width: 40px; }
.wb-compare .wb.wb > * { margin: 0; }
.wb-compare .wb.wb figure { margin-bottom: 7px; }
.wb-compare .wb-label i { font-style: normal; }
@container (width < 230px) {
  .wb-compare .widget-inline-hbox { flex-wrap: wrap; height: auto; line-height: 20px; }
  .wb-compare .widget-readout { height: auto; margin-inline-start: auto; line-height: inherit; }
  .wb-compare .widget-slider .slider-container, .wb-compare input { order: 1; flex-basis: 80%; }
  .wb-compare .widget-slider .slider-container { margin-inline: 9px; }
}
</style>"""


class Comparison(Still, widgets.VBox):
    """`results` has each column's current Result, or None where its controls were refused."""

    def __init__(self, llm: LLM, media: Any, arguments: Mapping[str, Any]) -> None:
        if not isinstance(llm, LLM):
            raise InputError(f"compare() takes an LLM first, not a {type(llm).__name__}: use wb.LLM(model).")
        items = list(from_question(media, "").media)  # read once, for every column and every change
        columns, self._listed = _by_column(arguments)
        self._columns = [Column(llm, items, settings, self._listed) for settings in columns]
        self._heading = grid.heading("", {"model": llm._runtime.family.checkpoint.name})
        layout = {"grid_template_columns": f"repeat({len(columns)}, minmax(140px, 1fr))", "grid_gap": "20px"}
        super().__init__(
            [
                widgets.HTML(_STYLE + html.fragment(self._heading)),
                widgets.GridBox([column.view for column in self._columns], layout=layout),
            ],
            _dom_classes=["wb-live", "wb-compare"],
        )

    @property
    def results(self) -> list[Result | None]:
        return [column.result for column in self._columns]

    def __repr__(self) -> str:
        return f"Comparison({[column.tile.text for column in self._columns]!r})"

    def _still(self) -> str:
        settings = [column.settings for column in self._columns]
        moved = [name for name in _SLIDERS if any(own[name] != settings[0][name] for own in settings)]
        shown = dict.fromkeys(["prompt", *self._listed, *moved])
        headings = [[(name, _label(name, own[name])) for name in shown] for own in settings]
        table = grid.answers(headings, [grid.Band((), [[column.tile] for column in self._columns])])
        return html.fragment(self._heading, table, grid.notes(["Run the cell for the live controls."]))


class Column:
    """One request. It is asked again, with its answer streamed, whenever a control comes to rest."""

    def __init__(self, llm: LLM, media: list[Any], settings: Mapping[str, Any], listed: list[str]) -> None:
        """`listed` names the settings that were given a value for each column."""
        self._llm, self._media = llm, media
        self._given = {name: default for name, (_, default, _) in _SLIDERS.items()} | dict(settings)
        self._output = widgets.HTML(layout={"margin": "10px 2px 0"})
        self.result: Result | None = None
        self._ask(self._given)  # before any control is built from them, so that bad values raise

        prompt, wide = self._given["prompt"], {"width": "auto"}
        # Enter ends a line of text, but would only add to a text area.
        box = widgets.Textarea if "\n" in prompt else widgets.Text
        self.controls = {"prompt": box(prompt, description="Prompt", continuous_update=False, layout=wide)}
        for name, (title, default, stops) in _SLIDERS.items():
            values = sorted({default, self._given[name], *stops}, key=lambda v: math.inf if v is None else v)
            self.controls[name] = widgets.SelectionSlider(
                options=[(_label(name, value), value) for value in values],
                index=values.index(self._given[name]),
                description=title,
                continuous_update=False,
                layout=wide,
            )
        for control in self.controls.values():
            control.observe(self._ask_again, "value")
        fixed = [(name, _label(name, settings[name])) for name in listed if name not in self.controls]
        labels = [widgets.HTML(html.fragment(grid._labels(fixed)))] if fixed else []
        self.view = widgets.VBox([*self.controls.values(), *labels, self._output], _dom_classes=["wb-column"])

    @property
    def settings(self) -> dict[str, Any]:
        return self._given | {name: control.value for name, control in self.controls.items()}

    def _ask_again(self, _: Any) -> None:
        try:
            self._ask(self.settings)
        except (InputError, EngineError) as error:
            # An exception in a callback would reach only the log.
            self._show(grid.Tile(str(error), failed=True))

    def _ask(self, settings: Mapping[str, Any]) -> None:
        others = {name: value for name, value in settings.items() if name != "prompt"}
        self.result, text, drawn = None, "", monotonic()
        with closing(self._llm._ask_streaming(self._media, settings["prompt"], others)) as stream:
            # The last picture stays while the text is written, so that the column does not jump.
            picture = self.tile.picture if hasattr(self, "tile") else None
            self._show(grid.Tile("▍", picture=picture))
            for piece in stream:
                text += piece
                if monotonic() - drawn > _REDRAW_SECONDS:
                    self._show(grid.Tile(text + "▍", picture=picture))
                    drawn = monotonic()
            self.result = stream.result
        self._show(_tile(self.result))

    def _show(self, tile: grid.Tile) -> None:
        self.tile = tile
        self._output.value = html.fragment(grid._tile(tile))


def _by_column(arguments: Mapping[str, Any]) -> tuple[list[dict[str, Any]], list[str]]:
    """Each column's arguments, and the names of those that were lists."""
    lists = {
        name: value.tolist() if hasattr(value, "tolist") else list(value)
        for name, value in arguments.items()
        if _is_list(name, value)
    }
    counts = {len(values) for values in lists.values()} or {2}
    if len(counts) > 1 or not 2 <= min(counts) <= _MOST_COLUMNS:
        lengths = ", ".join(f"{name} has {len(values)}" for name, values in lists.items())
        raise InputError(
            f"A list has one value for each of 2 to {_MOST_COLUMNS} columns, but {lengths}: "
            "match them, or use llm.sweep for every combination."
        )
    columns = [{**arguments, **{name: lists[name][at] for name in lists}} for at in range(min(counts))]
    return columns, list(lists)


def _is_list(name: str, value: Any) -> bool:
    if not isinstance(value, list | tuple | range) and not getattr(value, "ndim", 0):
        return False
    # As in a sweep, a flat list of choices is one value.
    return name != "choices" or not all(isinstance(choice, str) for choice in value)


def _label(name: str, value: Any) -> str:
    if value is None:
        return "default"
    if isinstance(value, str) and name != "prompt" and (not value or value != value.strip()):
        return repr(value)  # or an empty system prompt, or a newline to stop at, would not show
    if not isinstance(value, int | float) or isinstance(value, bool) or name == "seed":
        return str(value)
    if name == "max_pixels" and math.isqrt(int(value)) ** 2 == value:
        return f"{math.isqrt(int(value))}² px"
    return f"{value:,.10g}"


def _tile(result: Result) -> grid.Tile:
    visuals = [span.visual for span in result._run.prompt.spans]
    facts = [f"{sum(visual.num_tokens for visual in visuals):,} image tokens"] if visuals else []
    facts += [f"{len(result.tokens):,} out", f"{result.timings['total']:.2f} s"]
    picture = html.figure(result.draw(), max_side=560) if visuals else None
    return grid.Tile(result.text, facts, picture=picture, cut=result.outputs[0].finish_reason == "length")
