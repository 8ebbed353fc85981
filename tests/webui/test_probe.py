"""The Probe tab, in headless Chromium. Every answer and map is checked against the Python API."""

import re

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support.dragging import drag, screen_points
from tests.support.scenes import find_task

expect = pytest.importorskip("playwright.sync_api").expect
PICTURE, FIND, SHAPE = find_task(3)
COLOUR = f"What color is the {SHAPE.kind}?"
HOSTILE = '<img src=x onerror=alert(1)> "{0}" ${1+1} </div>'


class ProbeTab:
    def __init__(self, screen):
        screen.open_tab("Probe")
        self.screen, self.root = screen, screen.page.locator("#wb-probe")
        self.picker, self.region = self.root.locator("wb-region"), self.root.get_by_placeholder("x1, y1")
        self.cards, self.answers = self.root.locator("section"), self.root.locator(".answer")

    def press(self, name):
        self.root.get_by_role("button", name=name).click()

    def expect_answers(self, original, edited):
        expect(self.screen.script).to_contain_text("control = ")
        expect(self.answers).to_have_text([original.text, edited.text, edited.control.text])

    def pictures(self):
        return self.screen.pictures("#wb-probe .frame img")


@pytest.fixture
def scene(tmp_path):
    PICTURE.save(path := tmp_path / "scene.png")
    return path


def distance(shown, expected):
    a, b = (np.asarray(one.resize((40, 30), Image.Resampling.BOX), float) for one in (shown, expected))
    return np.abs(a - b).mean()


def test_drag_cover_hide_map_reload_and_copy(screen, shapes, scene):
    original = shapes.ask(PICTURE, COLOUR)
    expect(ProbeTab(screen).root).to_contain_text("Ask about a picture in Chat or Compare")
    screen.open_tab("Chat")
    screen.attach(scene)
    screen.ask(COLOUR)
    tab = ProbeTab(screen)
    tab.press("Cover")
    expect(screen.alert).to_contain_text("No region is chosen")

    box = drag(tab.picker, (250, 170, 20, 4))
    assert box == pytest.approx((20, 4, 250, 170), abs=2)
    expect(tab.region).to_have_value(", ".join(map(str, box)))
    tab.press("Cover")
    covered = original.but(wb.occlude(box))
    assert covered.control.text == original.text != covered.text
    tab.expect_answers(original, covered)
    for shown, own, other in zip(tab.pictures()[1:], (covered, covered.control), (covered.control, covered)):
        assert distance(shown, own.draw()) < min(3, distance(shown, other.draw()))

    tab.press("Hide from attention")
    hidden = original.but(wb.knockout(box))
    expect(tab.cards.nth(1)).to_contain_text(f"{len(original.layout.tokens(box))} tokens")
    tab.expect_answers(original, hidden)

    tab.press("Cover")
    for kind, other in ("attention", "saliency"), ("saliency", "attention"):
        tab.root.get_by_role("button", name=kind.title(), exact=True).click()
        expect(tab.root.get_by_text(f"{kind} for")).to_have_count(3)
        shown = tab.pictures()
        assert distance(shown[0], getattr(original, kind)().draw()) < 0.5
        assert distance(shown[1], getattr(covered, kind)().draw()) < 3
        assert distance(shown[0], getattr(original, other)().draw()) > 0.5
    tab.cards.nth(1).get_by_role("button", name=covered.text).press("Enter")
    expect(tab.cards.nth(1)).to_contain_text(repr(covered.saliency(0)))

    screen.reload()
    tab.expect_answers(original, covered)
    expect(tab.region).to_have_value(", ".join(map(str, box)))
    assert tuple(tab.picker.evaluate("picker => picker.value")) == box
    names = screen.run_copied()
    with names["llm"]:
        assert [repr(names[name]) for name in ("r", "edited", "control")] == [
            repr(result) for result in (original, covered, covered.control)
        ]
        assert names["edited_map"] == covered.saliency(0).draw()


def test_touch_and_keys_on_the_first_of_several_pictures(screen, shapes, scene, tmp_path):
    second = tmp_path / "<b>&amp;.png"
    screen.page.set_viewport_size({"width": 420, "height": 900})
    Image.new("RGB", (90, 200), "white").save(second)
    screen.attach(scene)
    screen.attach(second)
    screen.ask(HOSTILE)
    tab = ProbeTab(screen)
    expect(tab.root.get_by_role("button", name=HOSTILE)).to_have_attribute("aria-pressed", "true")
    expect(tab.root.get_by_role("button", name=second.name)).to_have_attribute("aria-pressed", "true")
    for key in "ArrowUp", "ArrowLeft", "Shift+ArrowDown":  # the middle, then steps of a 32nd
        tab.root.get_by_role("application").press(key)
    expect(tab.region).to_have_value("30, 75, 54, 132")

    tab.press(scene.name)
    expect(tab.picker).to_have_attribute("size", "640,480")
    expect(tab.region).to_have_value("")
    touch = screen.page.context.new_cdp_session(screen.page)
    for line in (100, 100, 200, 220), (150, 150, 0, 70):  # draws a box, then pushes it against the edge
        start, end = screen_points(tab.picker, line)
        for kind, points in ("touchStart", [start]), ("touchMove", [end]), ("touchEnd", []):
            touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    expect(tab.region).to_have_value(re.compile("^0, "))
    box = tuple(map(int, tab.region.input_value().split(",")))
    assert box == pytest.approx((0, 20, 100, 140), abs=3)
    tab.root.get_by_role("button", name="Hide from attention").press("Enter")
    expect(screen.script).to_contain_text(f"wb.knockout({box}, media=0)")
    names = screen.run_copied()
    with names["llm"]:
        expect(tab.answers).to_have_text([names[name].text for name in ("r", "edited", "control")])
    assert screen.page.evaluate("document.documentElement.scrollWidth") <= 420

    tab.press(second.name)
    expect(tab.region).to_have_value("30, 75, 54, 132")
    expect(tab.answers).to_have_count(1)


def test_refusals_a_stop_and_a_second_answer(screen, shapes, scene, slowed):
    screen.ask(COLOUR)
    expect(ProbeTab(screen).root).to_contain_text("This answer saw no picture")
    screen.open_tab("Chat")
    screen.press("New chat")
    screen.attach(scene)
    screen.ask(FIND)
    tab = ProbeTab(screen)
    tab.region.fill("0, 0, 600, 400")
    tab.press("Cover")
    expect(tab.cards.nth(2)).to_contain_text("there is no control")
    for text, cause in (HOSTILE, "four whole numbers"), ("700 0 800 9", "outside"), ("9,9,1,1", "reversed"):
        tab.region.fill(text)
        tab.press("Cover")
        expect(screen.alert).to_contain_text(cause)
        expect(tab.cards.nth(1)).to_contain_text("Region 0, 0, 600, 400")

    tab.region.fill("20, 4, 250, 170")
    slowed.hold(after_steps=6)
    tab.press("Hide from attention")
    expect(tab.cards.nth(1).locator(".writing")).to_contain_text(SHAPE.kind)
    tab.press("Stop")
    expect(tab.root.get_by_text("Stopped")).to_have_count(2)
    names = screen.run_copied()
    with names["llm"]:
        expect(tab.answers).to_have_text([names["r"].text, names["edited"].text, ""])

    screen.open_tab("Chat")
    screen.ask(COLOUR)
    screen.open_tab("Probe")
    expect(tab.answers).to_have_count(1)
    tab.press(FIND)
    expect(tab.cards.nth(1)).to_contain_text("Region 20, 4, 250, 170")


def test_a_video_and_a_model_with_no_token_grid(screen, shapes, monkeypatch):
    screen.press("Which way does it move?")
    expect(screen.prompt).to_have_value("Which way does it move?")
    screen.ask("Which way does it move?")
    tab = ProbeTab(screen)
    tab.region.fill("0, 0, 112, 224")
    tab.press("Cover")
    expect(screen.script).to_contain_text("control = ")
    last = tab.root.get_by_role("group", name="Time").get_by_role("button").last
    last.click()
    expect(last).to_have_attribute("aria-pressed", "true")
    names = screen.run_copied()
    with names["llm"]:
        for shown, name in zip(tab.pictures(), ("r", "edited", "control"), strict=True):
            inside = (slice(8, -8), [*range(8, 104), *range(120, 216)])  # of the region's outline
            assert np.abs(np.asarray(shown, float) - names[name].pixels()[-2].numpy())[inside].mean() < 2

    monkeypatch.setattr("workbench.webui.probe.parts.has_grid", lambda visual: False)
    tab.press("Cover")
    expect(tab.root).to_contain_text("no known token grid")
    expect(tab.root.locator("button:disabled")).to_have_text(["Hide from attention", "Attention", "Saliency"])
