"""Gradio's components, laid out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gradio as gr

from workbench.webui import views
from workbench.webui.examples import Example
from workbench.webui.settings import ANSWER_FIELDS, FIELDS, LAYERS, Field
from workbench.webui.tab import COLUMNS, Tab

_COMMON_FIELDS = FIELDS[: -len(ANSWER_FIELDS)]
_UPLOAD = (
    '<label><input type="file" multiple aria-label="Add pictures or video">'
    "<b>+</b><span>Add pictures or video</span></label>"
)


class Page:
    """Make it inside a `gr.Blocks`. Text is shown through views.py only, never as Markdown."""

    def __init__(self, facts: Mapping[str, Any], examples: Sequence[Example]) -> None:
        empty = Tab()
        self.tab = gr.State(empty)  # Gradio copies it for each browser tab
        _html("header", views.header(facts))
        with gr.Row(elem_id="wb-files"):
            self.upload = _html("upload", _UPLOAD, "upload.js")
            self.tray = _html("tray")
            self.examples = _html("examples", views.examples(examples))
        self.notice = _html("notice")
        with gr.Tabs():
            with gr.Tab("Chat"):
                self._lay_out_chat(empty)
            with gr.Tab("Compare"):
                self._lay_out_comparison()
        with gr.Row(elem_id="wb-map"):
            self.method = gr.Radio(
                ["default", "raw", "relative", "heads", "saliency"],
                value="default",
                label="Map",
                min_width=280,
            )
            self.layers = _box(LAYERS)
        self.python = _html("python")

    def _lay_out_chat(self, empty: Tab) -> None:
        with gr.Row(elem_id="wb-chat"):
            with gr.Column(scale=5, min_width=300):
                self.viewer = _html("viewer", views.viewer(empty))
            with gr.Column(scale=6, min_width=360, elem_id="wb-talk"):
                self.transcript = _html("transcript", views.transcript(empty))
                with gr.Row(elem_id="wb-composer"):
                    self.prompt = gr.Textbox(
                        label="Prompt", placeholder="Ask about the picture", container=False, max_lines=4
                    )
                    self.ask = _button("Ask", variant="primary", elem_id="wb-ask")
                    self.stop = _button("Stop", variant="stop", elem_id="wb-stop")
                    self.new_chat = _button("New chat")
        with gr.Row(elem_id="wb-settings"):
            self.settings = [_box(field) for field in _COMMON_FIELDS]
            self.system = gr.Textbox(
                label="System prompt", placeholder="default", scale=2, min_width=160, max_lines=4
            )
        self.settings += _answer_boxes()

    def _lay_out_comparison(self) -> None:
        self.columns: list[gr.Column] = []
        self.column_boxes: list[list[gr.Textbox]] = []  # a prompt, then FIELDS
        with gr.Row(elem_id="wb-columns"):
            for index, name in enumerate(COLUMNS):
                with gr.Column(min_width=190, visible=index < 2, elem_id=f"wb-column-{name}") as column:
                    hint = "the same as A" if index else "Ask about the picture"
                    prompt = gr.Textbox(label=f"Prompt {name}", placeholder=hint, max_lines=4)
                    with gr.Row():
                        self.column_boxes.append([prompt, *map(_box, _COMMON_FIELDS)])
                    self.column_boxes[-1] += _answer_boxes()
                self.columns.append(column)
        with gr.Row(elem_id="wb-run"):
            self.count = gr.Radio(
                [(f"{n} columns", n) for n in (2, 3, 4)], value=2, label="Columns", container=False
            )
            self.compare = _button("Run side by side", variant="primary")
        self.comparison = _html("comparison")


def theme() -> gr.themes.Base:
    # These fonts come with Gradio. Its semibold Sans lacks most letters, so bold stands in.
    fonts = gr.themes.LocalFont
    return gr.themes.Base(
        primary_hue="blue",
        neutral_hue="slate",
        font=[fonts("IBM Plex Sans", (400, 700)), "system-ui", "sans-serif"],
        font_mono=[fonts("IBM Plex Mono"), "ui-monospace", "monospace"],
    ).set(
        layout_gap="14px",
        input_border_width="1px",
        input_background_fill="*background_fill_primary",
        input_background_fill_dark="*background_fill_secondary",
        input_border_color_focus="*primary_500",
        input_border_color_focus_dark="*primary_500",
        button_primary_background_fill="*primary_600",
        button_large_text_size="*text_md",
    )


def asset(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _html(name: str, value: str = "", script: str = "events.js") -> gr.HTML:
    return gr.HTML(str(value), elem_id=f"wb-{name}", js_on_load=asset(script), apply_default_css=False)


def _box(field: Field) -> gr.Textbox:
    return gr.Textbox(
        field.initial, label=field.label, placeholder=field.when_empty, max_lines=1, min_width=76
    )


def _answer_boxes() -> list[gr.Textbox]:
    with gr.Accordion("Form of the answer", open=False), gr.Row():
        return [_box(field) for field in ANSWER_FIELDS]


def _button(text: str, **options: Any) -> gr.Button:
    return gr.Button(text, scale=0, min_width=64, **options)
