"""Gradio's components, named so that the page's scripts can find them.

None has a Gradio event: those, and `gr.State`, end with the connection. See sync.py.
"""

from collections.abc import Sequence
from typing import Any

import gradio as gr
from markupsafe import Markup

from workbench.webui.settings import Field


class Controls:
    """Use it inside a `gr.Blocks`. Users' text is shown in parts only, never as Markdown."""

    def __init__(self) -> None:
        self.fields: dict[str, dict[str, Any]] = {}  # what static/fields.js needs to know of each

    def html(self, name: str, content: Markup, **options: Any) -> None:
        """HTML that never changes, though it may hold parts."""
        gr.HTML(str(content), elem_id=f"wb-{name}", apply_default_css=False, **options)

    def part(self, name: str) -> None:
        """A place for what a section's `draw` gives under that name."""
        self.html(name, Markup('<div data-part="{}"></div>').format(name))

    def text(
        self,
        name: str,
        label: str,
        *,
        initial: str = "",
        submit: str | None = None,
        taken: bool = False,
        **options: Any,
    ) -> None:
        """Enter sends the action `submit`. That action empties a `taken` box, at once and in the browser."""
        self.fields[name] = {"initial": initial, "submit": submit, "taken": taken}
        options = {"max_lines": 1, "min_width": 76} | options
        gr.Textbox(initial, label=label, elem_id=f"field-{name}", interactive=True, **options)

    def setting(self, prefix: str, field: Field, **options: Any) -> None:
        name = f"{prefix}.{field.name}"
        self.text(name, field.label, initial=field.initial, placeholder=field.when_empty, **options)

    def choice(
        self, name: str, label: str, choices: Sequence[Any], *, action: str | None = None, **options: Any
    ) -> None:
        """Each choice is a text, or a label and a text. The first is the default. A change sends `action`."""
        first = choices[0] if isinstance(choices[0], str) else choices[0][1]
        self.fields[name] = {"initial": first, "change": action}
        gr.Radio(
            list(choices), value=first, label=label, elem_id=f"field-{name}", interactive=True, **options
        )

    def button(self, text: str, action: str, **options: Any) -> None:
        gr.Button(text, elem_id=f"do-{action}", **{"scale": 0, "min_width": 64} | options)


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
