"""Files, answers and typing outlive a lost connection, a reload and a hasty click."""

import re

import pytest

import workbench as wb
from tests.webui.screen import expect

FIND, COLOUR = "Find the red circle.", "What color is the square?"


@pytest.fixture
def screen(screen):
    """With the first example loaded."""
    screen.press(FIND)
    expect(screen.prompt).to_have_value(FIND)
    return screen


@pytest.fixture(scope="module")
def found(shapes, tmp_path_factory):
    """The whole answer to the first example."""
    from workbench.webui.examples import examples_for

    example = examples_for(shapes._runtime.family, tmp_path_factory.mktemp("examples"))[0]
    return shapes.ask(example.file.path, FIND).text


def test_work_outlives_a_lost_connection_and_a_reload(screen, slowed, found):
    slowed.hold(after_steps=6)
    screen.press("Ask")
    expect(screen.writing).not_to_be_empty()
    screen.page.context.set_offline(True)
    expect(screen.page.locator(".offline")).to_be_visible()
    slowed.release()
    screen.send(COLOUR)
    expect(screen.page.locator(".turn.waiting")).to_contain_text("Waiting for the connection")
    screen.prompt.fill("Half a thought")
    screen.set("Seed", "7")
    screen.page.wait_for_timeout(4000)
    screen.page.context.set_offline(False)
    for _ in "as it reconnects", "after a reload":
        expect(screen.questions).to_have_text([FIND, COLOUR])
        expect(screen.answers).to_have_text([found, re.compile(".")])
        expect(screen.chips).to_have_text(["three-shapes.png"])
        expect(screen.prompt).to_have_value("Half a thought")
        expect(screen.page.locator("#wb-settings").get_by_label("Seed")).to_have_value("7")
        if _ == "as it reconnects":
            screen.reload()


def test_typing_straight_after_enter_loses_nothing(screen, found):
    screen.prompt.press("End")
    screen.page.keyboard.type(f"\n{COLOUR}")
    expect(screen.answers).to_have_text([found])
    expect(screen.questions).to_have_text([FIND])
    expect(screen.prompt).to_have_value(COLOUR)


def test_the_next_question_stays_after_an_early_stop_or_an_example(screen, slowed):
    slowed.hold()
    screen.press("Ask")
    expect(screen.writing).to_have_count(1)
    screen.prompt.fill("The next question")
    screen.press("Stop")
    expect(screen.writing).to_have_count(0)
    expect(screen.questions).to_have_text([FIND])
    expect(screen.prompt).to_have_value("The next question")

    slowed.hold()
    screen.press("Ask")
    expect(screen.writing).to_have_count(1)
    screen.press(COLOUR)
    expect(screen.chips).to_have_text(["two-shapes.png"])
    expect(screen.prompt).to_have_value(COLOUR)
    screen.press("Ask")
    expect(screen.answers).to_have_text(["green"])
    expect(screen.prompt).to_have_value("")


def test_a_double_click_gives_one_whole_answer(screen, slowed, found):
    slowed.hold(after_steps=3)
    screen.page.get_by_role("button", name="Ask", exact=True).dblclick(delay=150)
    expect(screen.writing).to_have_count(1)
    slowed.release()
    expect(screen.answers).to_have_text([found])
    expect(screen.page.locator(".facts")).not_to_contain_text("stopped")
    expect(screen.alert).to_have_count(0)


def test_an_example_and_a_new_chat_can_be_undone(screen, found):
    screen.ask(FIND)
    screen.attach(wb.samples.photo("chelsea"))
    screen.prompt.fill("My own question")
    screen.set("Pixel budget", "99x99")
    for button in COLOUR, "New chat":
        screen.press(button)
        expect(screen.answers).to_have_count(0)
        screen.press("Undo")
        expect(screen.answers).to_have_text([found])
        expect(screen.chips).to_have_text(["three-shapes.png", wb.samples.photo("chelsea").name])
        expect(screen.prompt).to_have_value("My own question")
        expect(screen.page.locator("#wb-settings").get_by_label("Pixel budget")).to_have_value("99x99")


def test_a_panel_that_has_forgotten_the_tab_says_so_and_asks_nothing(screen, panel, monkeypatch):
    monkeypatch.setattr(panel._app._sync.visits, "_visits", {})  # as after a restart
    screen.press("Ask")
    expect(screen.warnings).to_contain_text(["no longer has this tab's files"])
    expect(screen.prompt).to_have_value(FIND)
    expect(screen.answers).to_have_count(0)
    expect(screen.chips).to_have_count(0)
