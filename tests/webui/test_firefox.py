"""The main flow in Firefox. It is skipped where there is none."""

import shutil

import pytest

from tests.webui.firefox import ENTER, launch
from workbench.samples.scenes import Shape, render

PROGRAM = shutil.which("firefox-esr") or shutil.which("firefox")
QUESTION, PROMPT = "What color is the square?", "#wb-composer textarea"


@pytest.mark.skipif(PROGRAM is None, reason="Firefox is not on PATH")
def test_upload_ask_map_reload_and_compare(panel, tmp_path):
    render([Shape("blue", "square", (0.3, 0.3, 0.7, 0.7))], 224, 224).save(tmp_path / "square.png")
    with launch(PROGRAM, tmp_path) as firefox:
        firefox.open(panel.url)
        firefox.find("#wb-upload [data-ready]")
        firefox.upload("#wb-upload input[type=file]", tmp_path / "square.png")
        firefox.type(PROMPT, f"{QUESTION}{ENTER}And the")
        firefox.click("#wb-transcript .answer:not(.writing) [data-action]", "blue")
        assert firefox.find("#wb-viewer", "Attention for blue")

        firefox.open(panel.url)
        assert firefox.find("#wb-transcript .answer", "blue")
        assert firefox.find(PROMPT, "And the")

        firefox.click("[role=tab]", "Compare")
        firefox.type("#wb-column-A textarea", QUESTION)
        firefox.click("button", "Run side by side")
        assert firefox.find("[data-part=card-B] .answer:not(.writing)", "blue")
