"""The panel as a user meets it, in headless Chromium."""

import base64
import io
import time

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support.agreement import stats
from tests.support.awkward.media import write_media
from tests.support.browser import browser, chromium  # noqa: F401
from tests.support.scenes import find_task

expect = pytest.importorskip("playwright.sync_api").expect
HOSTILE = "<img src=x onerror=alert(1)> **bold** ${1+1} {{7}} `a` \\ \"'''</pre>"


class Screen:
    def __init__(self, opened, url):
        self.page = page = opened.open(url)
        self.prompt = page.locator("#wb-composer textarea")
        self.answers = page.locator("#wb-transcript .answer:not(.writing)")
        self.alert = page.get_by_role("alert")
        page.wait_for_selector("#wb-upload [data-ready]")

    def upload(self, path):
        self.page.get_by_label("Add pictures or video").set_input_files(path)

    def attach(self, path):
        self.upload(path)
        expect(self.page.locator("#wb-viewer .caption b")).to_have_text(path.name)

    def press(self, name):
        self.page.get_by_role("button", name=name, exact=True).click()

    def set(self, label, text, within="#wb-settings"):
        self.page.locator(within).get_by_label(label).fill(text)

    def ask(self, text):
        before = self.answers.count()
        self.prompt.fill(text)
        self.press("Ask")
        expect(self.answers).to_have_count(before + 1)
        return self.answers.last.text_content()

    def picture(self, selector="#wb-viewer img"):
        data = self.page.locator(selector).get_attribute("src").partition(",")[2]
        return Image.open(io.BytesIO(base64.b64decode(data)))

    def run_copied(self):
        """The names that the script on the clipboard defines."""
        self.press("Copy")
        self.page.get_by_role("button", name="Copied").wait_for()
        names = {}
        exec(self.page.evaluate("navigator.clipboard.readText()"), names)
        return names


@pytest.fixture
def visit(browser):  # noqa: F811
    """Opens a tab. Afterwards, no page may have failed or asked for anything outside."""
    logged = []
    browser.context.grant_permissions(["clipboard-read", "clipboard-write"])
    # What the panel's content policy blocks never becomes a request, so it shows only here.
    browser.context.on("console", lambda message: message.type == "error" and logged.append(message.text))
    yield lambda panel: Screen(browser, panel.url)
    assert (browser.outside, browser.errors, logged) == ([], [], [])


@pytest.fixture(scope="module")
def panel(shapes):
    with wb.panel(shapes) as running:
        yield running


@pytest.fixture(scope="module")
def talkative(qwen):
    """Its context is long enough to go on writing for minutes."""
    with wb.panel(qwen) as running:
        yield running


def assert_same_picture(shown, expected):
    """Closer than JPEG noise allows two different drawings to be."""
    assert shown.size == expected.size
    assert np.abs(np.asarray(shown, float) - np.asarray(expected, float)).max() < 48


def wait_until_idle(llm):
    deadline = time.monotonic() + 60
    while stats(llm).running:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_upload_ask_click_a_word_and_compare(visit, panel, shapes, tmp_path):
    picture, prompt, shape = find_task(3)
    picture.save(path := tmp_path / "scene.png")
    expected = shapes.ask(path, prompt)
    screen = visit(panel)
    page = screen.page

    screen.attach(path)
    assert screen.ask(prompt) == expected.text
    expect(screen.prompt).to_have_value("")
    assert wb.iou(expected.boxes[0].xyxy, shape.xyxy(*picture.size)) > 0.5
    assert_same_picture(screen.picture(), expected.draw())

    screen.answers.get_by_role("button", name=shape.kind).click()
    looked = expected.attention(shape.kind)
    expect(page.locator("#wb-viewer .share b")).to_have_text(f"{looked.image_share:.1%}")
    assert_same_picture(screen.picture(), looked.draw())
    screen.set("Layers", "1-2", "#wb-map")
    page.get_by_role("radio", name="raw").check()
    looked = expected.attention(shape.kind, layers=[1, 2], method="raw")
    expect(page.locator("#wb-python pre")).to_contain_text("method='raw'")
    assert_same_picture(screen.picture(), looked.draw())
    np.testing.assert_allclose(screen.run_copied()["a"].grid, looked.grid, atol=1e-5)

    page.get_by_role("tab", name="Compare").click()
    page.get_by_role("radio", name="3 columns").check()
    colour = f"What color is the {shape.kind}?"
    screen.set("Prompt A", prompt, "#wb-column-A")
    screen.set("Pixel budget", "4*28*28", "#wb-column-B")
    screen.set("Prompt C", colour, "#wb-column-C")
    screen.set("Temperature", "hot", "#wb-column-C")
    screen.press("Run side by side")
    expect(screen.alert).to_contain_text("Column C: Temperature is 'hot'")
    screen.set("Temperature", "0.1", "#wb-column-C")
    screen.press("Run side by side")
    small = shapes.ask(path, prompt, max_pixels=4 * 28 * 28)
    texts = [expected.text, small.text, shape.color]
    assert len(set(texts)) == 3
    expect(page.locator(".card .answer")).to_have_text(texts)
    expect(screen.alert).to_have_count(0)
    assert_same_picture(screen.picture(".card:nth-child(2) img"), small.draw())

    page.locator(".card").nth(1).get_by_role("button", name=shape.kind).click()
    share = small.attention(shape.kind, layers=[1, 2]).image_share
    expect(page.locator(".card:nth-child(2) .share b")).to_have_text(f"{share:.1%}")
    names = screen.run_copied()
    assert [result.text for result in names["results"]] == texts
    assert names["a"].image_share == pytest.approx(share, abs=1e-5)


def test_awkward_files_reach_our_loader_untouched(visit, panel, tmp_path):
    manifest = write_media(tmp_path)
    screen = visit(panel)
    for name in "grey16.png", "plain.heic", "exif_6.jpg", "rotated_90.mp4":
        entry = manifest["files"][name]
        screen.attach(tmp_path / name)
        expect(screen.page.locator(".chip").last).to_contain_text(f"{entry['width']}×{entry['height']}")
        shown = screen.picture(".chip:last-child img")
        seen = [shown.getpixel((x * shown.width, y * shown.height)) for x, y in manifest["sample_points"]]
        np.testing.assert_allclose(seen, entry["quadrants"], atol=entry["tolerance"] + 3, err_msg=name)

    screen.prompt.fill("Find the red circle.")
    (tmp_path / "notes.png").write_text("not a picture")
    screen.upload(tmp_path / "notes.png")
    expect(screen.alert).to_have_text(
        "notes.png is not a picture or video in a known format. Convert it to PNG, JPEG or MP4."
    )
    screen.set("Top p", "7")
    screen.press("Ask")
    expect(screen.alert).to_contain_text("top_p=7")
    expect(screen.prompt).to_have_value("Find the red circle.")

    screen.set("Top p", "")
    screen.set("Max tokens", "2")
    screen.press("Remove exif_6.jpg")
    expect(screen.page.locator(".chip")).to_have_count(3)
    screen.ask("Find the red circle.")
    *parts, _ = screen.run_copied()["messages"][0]["content"]
    for part, name in zip(parts, ["grey16.png", "plain.heic", "rotated_90.mp4"], strict=True):
        with open(part[part["type"]], "rb") as sent:
            assert sent.read() == (tmp_path / name).read_bytes()


def test_text_stays_text(visit, panel, shapes, tmp_path, monkeypatch):
    # The model cannot be made to write HTML, so one of its words is spelt that way.
    tokenizer = shapes._runtime.tokenizer
    spell = tokenizer.token_bytes
    monkeypatch.setattr(
        tokenizer, "token_bytes", lambda i: HOSTILE.encode() if spell(i) == b"green" else spell(i)
    )
    screen = visit(panel)
    page = screen.page

    screen.press("What color is the square?")
    expect(screen.prompt).to_have_value("What color is the square?")
    assert screen.ask("What color is the square?") == HOSTILE
    screen.answers.get_by_role("button").click()
    expect(page.locator("#wb-viewer .caption b").first).to_have_text(HOSTILE)

    page.get_by_role("tab", name="Compare").click()
    screen.set("Prompt B", HOSTILE, "#wb-column-B")
    screen.set("Max tokens", "2", "#wb-column-B")
    screen.press("Run side by side")
    expect(page.locator(".card h2 span").last).to_have_text(HOSTILE)
    expect(page.locator(".card .answer").first).to_have_text(HOSTILE)
    page.get_by_role("tab", name="Chat").click()

    find_task(0)[0].save(path := tmp_path / "<img src=x>.png")
    screen.attach(path)
    screen.set("Seed", "<img src=x>")
    screen.prompt.fill(HOSTILE)
    screen.press("Ask")
    expect(screen.alert).to_contain_text("'<img src=x>'")
    assert page.locator("img[src=x]").count() == 0
    screen.set("Seed", "")
    screen.set("Max tokens", "2")
    screen.ask(HOSTILE)
    assert page.locator(".asked p").last.text_content() == HOSTILE
    assert page.locator("img[src=x], strong").count() == 0
    assert screen.run_copied()["messages"][-1]["content"][-1]["text"] == HOSTILE


def test_stop_aborts_and_tabs_are_apart(visit, talkative, qwen, endless):
    first, second = visit(talkative), visit(talkative)

    def start(screen):
        screen.set("Max tokens", "")
        screen.prompt.fill("Go on for ever.")
        screen.prompt.press("Enter")
        expect(screen.page.locator(".writing")).not_to_be_empty()

    start(first)
    assert stats(qwen).running == 1
    second.set("Max tokens", "3")
    second.ask("Hello.")
    expect(second.page.locator(".asked")).to_have_text(["Hello."])
    assert stats(qwen).running == 1

    first.press("Stop")
    expect(first.page.locator(".facts")).to_contain_text("stopped")
    assert (stats(qwen).running, stats(qwen).pages_held) == (0, 0)
    expect(first.page.locator(".asked")).to_have_text(["Go on for ever."])

    first.press("New chat")
    expect(first.answers).to_have_count(0)
    start(first)
    first.page.close()
    wait_until_idle(qwen)
