"""One browser tab that shows the panel, and what a user does there."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

expect = pytest.importorskip("playwright.sync_api").expect


class Screen:
    def __init__(self, page):
        self.page = page
        self.prompt = page.locator("#wb-composer textarea")
        self.answers = page.locator("#wb-transcript .answer:not(.writing)")
        self.questions = page.locator("#wb-transcript .asked p")
        self.writing = page.locator(".writing:visible")
        self.chips = page.locator(".chip b")
        self.alert = page.get_by_role("alert")
        self.warnings = page.locator("#wb-notice .warning")
        self.script = page.locator(".python:visible pre")
        self._wait()

    def reload(self):
        self.page.reload()
        self._wait()

    def open_tab(self, title):
        self.page.get_by_role("tab", name=title).click()

    def upload(self, *paths):
        self.page.get_by_label("Add pictures or video").set_input_files(paths)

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
