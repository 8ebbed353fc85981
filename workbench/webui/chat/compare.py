"""The Compare tab."""

from collections.abc import Sequence

import gradio as gr
from markupsafe import Markup

from workbench.inspect.compare.layer_reader import first_difference
from workbench.webui import python, views
from workbench.webui.chat import forms
from workbench.webui.controls import Controls
from workbench.webui.exchange import Answer, WordAttention
from workbench.webui.section import Press, Section, action
from workbench.webui.tab import COLUMNS, Comparison, Draft
from workbench.webui.visits import Visit


class Compare(Section):
    name, title = "compare", "Compare"

    def lay_out(self, controls: Controls) -> None:
        with gr.Row(elem_id="wb-columns"):
            for name in COLUMNS:
                with gr.Column(min_width=190, elem_id=f"wb-column-{name}"):
                    hint = "Ask about the picture" if name == COLUMNS[0] else "the same as A"
                    controls.text(f"{name}.prompt", f"Prompt {name}", placeholder=hint, max_lines=4)
                    with gr.Row():
                        forms.lay_out_settings(controls, name)
                    forms.lay_out_answer_form(controls, name)
        with gr.Row(elem_id="wb-run"):
            counts = [(f"{count} columns", str(count)) for count in (2, 3, 4)]
            controls.choice("compare.count", "Columns", counts, container=False)
            controls.button("Run side by side", "compare.run", variant="primary")
            controls.button("Stop", "compare.stop", variant="stop")
        cards = views.join(Markup('<div data-part="card-{}"></div>').format(name) for name in COLUMNS)
        controls.html(
            "comparison", Markup('<div data-part="stale"></div><div class="cards">{}</div>').format(cards)
        )
        forms.lay_out_map(controls, self.name)

    def draw(self, visit: Visit) -> dict[str, Markup]:
        comparison = visit.tab.comparison
        columns = comparison.columns
        parts = {f"card-{name}": Markup() for name in COLUMNS} | {"stale": Markup()}
        for name, draft in zip(COLUMNS, columns):
            parts[f"card-{name}"] = card(name, draft, comparison)
        if columns and (seen := columns[0].question.seen) != tuple(visit.tab.files):
            parts["stale"] = Markup(
                '<p class="warning stale">The files have changed. These results are for {}: '
                "run again to renew them.</p>"
            ).format(", ".join(file.name for file in seen) or "no picture")
        return parts

    def python(self, visit: Visit) -> str:
        return python.comparison_script(self.llm._runtime, visit.tab.comparison)

    @action
    def run(self, visit: Visit, press: Press) -> None:
        comparison, runtime = visit.tab.comparison, self.llm._runtime
        names = COLUMNS[: int(press.fields["compare.count"])]
        columns = [[press.fields[f"{name}.prompt"], *forms.setting_texts(press, name)] for name in names]
        comparison.ask(runtime, visit.tab.files, columns)
        visit.start("", lambda: comparison.write(runtime, lambda: visit.abandoned), comparison.stop)

    @action
    def stop(self, visit: Visit, press: Press) -> None:
        visit.tab.comparison.stop()

    @action
    def look(self, visit: Visit, press: Press) -> None:
        answer = visit.tab.answer_with(press.data["key"])
        word, options = answer.word_at(int(press.data["start"])), forms.map_options(press, self.name)
        visit.tab.comparison.map = forms.start_map(visit, WordAttention(answer, word, options))

    @action
    def redraw(self, visit: Visit, press: Press) -> None:
        options, comparison = forms.map_options(press, self.name), visit.tab.comparison
        if shown := comparison.map:
            comparison.map = forms.start_map(visit, WordAttention(shown.answer, shown.word, options))


def card(name: str, draft: Draft, comparison: Comparison) -> Markup:
    frame = Markup(
        '<section class="card"><h2><i>{}</i><span dir="auto">{}</span></h2>'
        '<div class="stage">{}</div>{}</section>'
    )
    if (answer := draft.answer) is None:
        text = views.writing(draft) if comparison.running else views.notes(["This column got no answer."])
        return frame.format(
            name, draft.question.text, views.join(f.thumbnail for f in draft.question.seen), text
        )
    figure, caption = views.pictures(answer), Markup()
    if (shown := comparison.map) and shown.answer is answer and shown.figure:
        figure, caption = shown.figure, views.map_caption(shown)
    row = Markup("<dt>{}</dt><dd>{}</dd>")
    body = Markup('{}<div class="caption">{}</div>{}<dl>{}</dl>').format(
        views.words(answer, shown, "compare.look"),
        caption,
        views.notes(answer.notes),
        views.join(row.format(*cells) for cells in _rows(answer, comparison.columns[0].answer)),
    )
    return frame.format(name, answer.question.text, figure, body)


def _rows(answer: Answer, first: Answer | None) -> list[tuple[str, str]]:
    """What took effect, and what came of it."""
    result, settings, rows = answer.result, answer.settings, []
    for item in settings["media"]:
        rows.append(("Seen as", "{}×{} px".format(*item["size"])))
        if "nframes" in item:
            rows.append(("", views.count(item["nframes"], "frame")))
        rows.append(("", views.count(item["tokens"], "token")))
    sampled = "T {temperature:g}, top p {top_p:g}, seed {seed}".format(**settings)
    rows.append(("Sampling", sampled if settings["temperature"] else "greedy"))
    ours = result.outputs[0].token_ids
    summary = [views.count(len(ours), "token"), f"{result.timings['total']:.2f} s", answer.ending]
    rows.append(("Answer", ", ".join(filter(None, summary))))
    return [*rows, ("Against A", "–" if first is None or answer is first else _against(ours, first))]


def _against(ours: Sequence[int], first: Answer) -> str:
    theirs = first.result.outputs[0].token_ids
    if (index := first_difference(ours, theirs)) is None:
        return "the same"
    # If one is the start of the other, the shorter was stopped or cut off.
    return f"parts at token {index}" if index < min(len(ours), len(theirs)) else "the same, as far as both go"
