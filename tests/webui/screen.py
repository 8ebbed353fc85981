"""One browser tab that shows the panel, and what a user does there."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

from tests.support.browser import VIEWPORT

expect = pytest.importorskip("playwright.sync_api").expect
# The page takes a new key when told that another tab has its own.
START_OVER = """() => {
    const name = `vlm-workbench ${location.pathname}`;
    new BroadcastChannel(name).postMessage({ taken: JSON.parse(sessionStorage[name]).visit });
    for (const { props } of gradio_config.components) {
        const inputs = `[id="${props.elem_id}"][id^=field-] :is(input, textarea)`;
        for (const input of document.querySelectorAll(inputs)) {
            if (input.type !== "radio") input.value = props.value;
            else if (input.value === props.value) input.checked = true;
            else continue;
            input.dispatchEvent(new Event("input", { bubbles: true }));
            input.dispatchEvent(new Event("change", { bubbles: true }));
        }
    }
}"""


class Screen:
    def __init__(self, page):
        self.page = page
        self.prompt = page.locator("#wb-composer textarea")
        self.answers = page.locator("#wb-transcript .answer:not(.writing)")
        self.questions = page.locator("#wb-transcript .asked p")
        self.writing = page.locator(".writing:visible")
        self.chips = page.locator(".chip b")
        self.captions = page.locator("#wb-viewer .caption b")
        self.notes = page.locator("#wb-transcript .note")
        self.cards = page.locator(".card .answer:not(.writing)")
        self.alert = page.get_by_role("alert")
        self.warnings = page.locator("#wb-notice .warning")
        self.script = page.locator(".python:visible pre")
        self._network = None
        self._wait()

    def reload(self):
        self.page.reload()
        self._wait()

    def start_over(self):
        """As a new tab, without the seconds that Gradio takes to load."""
        self.page.context.set_offline(False)
        if self._network:
            self.limit_uploads(None)
        self.page.set_viewport_size(VIEWPORT)
        self.open_tab("Chat")
        self.page.evaluate(START_OVER)
        expect(self.page.locator(".chip, .turn, .card, .undo, #wb-notice p")).to_have_count(0)

    def open_tab(self, title):
        self.page.get_by_role("tab", name=title).click()

    def upload(self, *paths):
        self.page.get_by_label("Add pictures or video").set_input_files(paths)

    def limit_uploads(self, bytes_per_second):
        self._network = self._network or self.page.context.new_cdp_session(self.page)
        self._network.send("Network.enable")
        speeds = {"downloadThroughput": -1, "uploadThroughput": bytes_per_second or 10**9}
        self._network.send("Network.emulateNetworkConditions", {"offline": False, "latency": 0, **speeds})

    def attach(self, path):
        self.upload(path)
        expect(self.chips.last).to_have_text(path.name)

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def set(self, label, text, within="#wb-settings"):
        self.page.locator(within).get_by_label(label).fill(text)

    def send(self, text):
        self.prompt.fill(text)
        self.prompt.press("Enter")

    def ask(self, text):
        before = self.answers.count()
        self.prompt.fill(text)
        self.press("Ask")
        expect(self.answers).to_have_count(before + 1)
        return self.answers.last.text_content()

    def pictures(self, selector="#wb-viewer img"):
        sources = self.page.locator(selector).evaluate_all("images => images.map(image => image.src)")
        return [Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2]))) for source in sources]

    def picture(self, selector="#wb-viewer img"):
        [picture] = self.pictures(selector)
        return picture

    def run_copied(self):
        """The names that the script on the clipboard defines."""
        self.press("Copy")
        self.page.get_by_role("button", name="Copied").wait_for()
        names = {}
        exec(self.page.evaluate("navigator.clipboard.readText()"), names)
        return names

    def _wait(self):
        self.page.wait_for_selector("#wb-upload [data-ready]")


def assert_same_picture(shown, expected):
    """Closer than JPEG noise allows two different drawings to be."""
    assert shown.size == expected.size
    assert np.abs(np.asarray(shown, float) - np.asarray(expected, float)).max() < 48
