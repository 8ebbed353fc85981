"""The controls that Chat and Compare both have, and how to read them. A prefix tells their fields apart."""

from typing import Any

import gradio as gr

from workbench.webui.controls import Controls
from workbench.webui.exchange import WordAttention
from workbench.webui.section import Press
from workbench.webui.settings import ANSWER_FIELDS, FIELDS, LAYERS, read_field
from workbench.webui.visits import Visit

_METHODS = ["default", "raw", "relative", "heads", "saliency"]


def lay_out_settings(controls: Controls, prefix: str) -> None:
    for field in FIELDS[: -len(ANSWER_FIELDS)]:
        controls.setting(prefix, field)


def lay_out_answer_form(controls: Controls, prefix: str) -> None:
    with gr.Accordion("Form of the answer", open=False, elem_classes="wb-form"), gr.Row():
        for field in ANSWER_FIELDS:
            controls.setting(prefix, field)


def setting_texts(press: Press, prefix: str) -> list[str]:
    return [press.fields[f"{prefix}.{field.name}"] for field in FIELDS]


def lay_out_map(controls: Controls, section: str) -> None:
    """A change sends the section's `redraw`."""
    with gr.Row(elem_id=f"wb-{section}-map", elem_classes="wb-map"):
        controls.choice(f"{section}.method", "Map", _METHODS, action=f"{section}.redraw", min_width=280)
        controls.setting(section, LAYERS, submit=f"{section}.redraw")


def map_options(press: Press, section: str) -> dict[str, Any]:
    method, layers = press.fields[f"{section}.method"], read_field(LAYERS, press.fields[f"{section}.layers"])
    options = {"method": None if method == "default" else method, "layers": layers}
    return {name: value for name, value in options.items() if value is not None}


def start_map(visit: Visit, attention: WordAttention) -> WordAttention:
    visit.start("Finding where the model looked", attention.compute)
    return attention
