"""The lower half of the tab, as HTML: one run's means, plot, paired tests and cases."""

import math
from typing import NamedTuple

from markupsafe import Markup

from workbench.errors import InputError
from workbench.runtime.core import Runtime
from workbench.sweep.views import figures
from workbench.sweep.views.labels import TITLES
from workbench.viz import grid, html
from workbench.webui.study.analysis import COSTS, Analysis, Choice
from workbench.webui.study.forms import problem, select, warnings
from workbench.webui.study.script import study_script
from workbench.webui.views import attributes, count, hint, join

_MOST_CASES = 200


class Results(NamedTuple):
    html: Markup = Markup()
    script: str = ""


def results(runtime: Runtime, analysis: Analysis, choice: Choice, refusal: str = "") -> Results:
    """A `refusal` of the chosen score stands in place of all that depends on the score."""
    parts = [figures.heading(analysis.sweep._table), _toolbar(analysis, choice), warnings(analysis.warnings)]
    script = ""
    if refusal:
        parts.append(problem(refusal))
    elif len(analysis.sweep):
        choice = choice if analysis.has_answers else choice._replace(failed=True)
        plot, x = _plot(analysis, choice)
        pair = Markup('<div class="pair"><div>{}</div><div>{}</div></div>').format(plot, _tests(analysis))
        parts += [_means(analysis), pair, _cases(analysis, choice)]
        script = study_script(runtime, analysis, choice, x)
    return Results(Markup(analysis.run.uploads.shortened(html.fragment(*parts))), script)


def _title(name: str) -> str:
    return TITLES.get(name, name)


def _button(analysis: Analysis, text: str, action: str, **data: object) -> Markup:
    return Markup("<button{}>{}</button>").format(
        attributes(action=f"study.{action}", run=analysis.run.key, **data), text
    )


def _toolbar(analysis: Analysis, choice: Choice) -> Markup:
    def choose(label: str, what: str, options: dict[str, str], chosen: str) -> Markup:
        name = f"study.{what}.{analysis.run.key}"
        return select(
            label, name, options, chosen, change="study.view", run=analysis.run.key, what=what, field=name
        )

    parts = []
    if analysis.has_answers:
        scores = {name: _title(name) for name in analysis.measures}
        scores |= {name: f"Compute: {_title(name)}" for name in analysis.further_scores}
        parts.append(choose("Score to show", "score", scores, choice.score or analysis.score))
    if analysis.compared:
        axes = {name: _title(name) for name in (*analysis.compared, *COSTS)}
        parts.append(choose("Plot against", "x", axes, choice.x or analysis.default_x))
    if analysis.run.source and (analysis.missing or analysis.failed):
        parts.append(
            _button(analysis, "Resume" if analysis.missing else "Try the failed cells again", "resume")
        )
    if len(analysis.sweep):
        parts.append(_button(analysis, "Download the table", "download"))
    return Markup('<div class="toolbar">{}</div>').format(join(parts))


def _means(analysis: Analysis) -> Markup:
    header, rows, notes = analysis.means
    linked = []
    for number, (row, found) in enumerate(zip(rows, analysis.summary.to_dict("records"))):
        links = _button(analysis, "Worst cases", "cases", setting=number) * (found["failed"] < found["cells"])
        links += _button(analysis, "Failed cells", "cases", setting=number, failed="yes") * bool(
            found["failed"]
        )
        linked.append([*row, links])
    return Markup('<div class="means">{}{}</div>').format(
        html.table([*header, ""], linked), grid.notes(notes)
    )


def _plot(analysis: Analysis, choice: Choice) -> tuple[Markup, str | None]:
    """With its x, if it could be drawn."""
    if not analysis.compared:
        return hint("A plot and paired tests need answers under two values of an axis."), None
    x = choice.x or analysis.default_x
    try:
        return analysis.plot(x), x
    except InputError as error:
        return problem(str(error)), None


def _tests(analysis: Analysis) -> Markup:
    def number(value: float, form: str) -> str:
        return "–" if math.isnan(value) else format(value, form)

    tables = []
    for axis, tests in analysis.tests.items():
        rows = [
            [
                analysis.label(axis, test[axis]),
                "{} [{}, {}]".format(*(number(test[name], "+.3f") for name in ("difference", "low", "high"))),
                number(test["p_holm"], ".2g"),
                f"{test['pairs']:,}" + f" ({test['dropped']:,} dropped)" * bool(test["dropped"]),
            ]
            for test in tests.to_dict("records")
        ]
        baseline = analysis.label(axis, tests["baseline"].tolist()[0])
        title = Markup("<h3>{} against {} <b>{}</b></h3>").format(_title(analysis.score), axis, baseline)
        tables.append(title + html.table([axis, "Difference", "p", "Pairs"], rows))
    note = "Differences are paired, with 95% intervals. Within each table, p is corrected by Holm's method."
    return Markup('<div class="tests">{}</div>').format(join(tables) + grid.notes([note] * bool(tables)))


def _cases(analysis: Analysis, choice: Choice) -> Markup:
    cases, total = analysis.cases(choice)
    setting = analysis.setting(choice.setting)
    title = "Failed cells" if choice.failed else f"Worst cases by {_title(analysis.score)}"
    facts = [f"{axis} {analysis.label(axis, value)}" for axis, value in setting.items()]
    facts.append(f"{len(cases):,} of {count(total, 'cell')}")
    is_filtered = analysis.has_answers and (setting or choice.failed)
    back = _button(analysis, "Show the worst of all", "cases") if is_filtered else ""
    more = _button(analysis, "Show more", "more") if len(cases) < min(total, _MOST_CASES) else ""
    notes = ["Dashed boxes are the expected ones."] * any(
        cell.expected_box and not cell.error for cell in cases
    )
    return Markup('<div class="cases"><h3>{} <span>{}</span> {}</h3>{}{}{}</div>').format(
        title, " · ".join(facts), back, figures.cell_by_cell(cases._table), grid.notes(notes), more
    )
