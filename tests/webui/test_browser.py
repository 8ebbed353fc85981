"""The panel as a user meets it, in headless Chromium."""

import numpy as np
import pytest

import workbench as wb
from tests.support.agreement import stats
from tests.support.awkward.media import write_media
from tests.support.scenes import find_task
from tests.webui.screen import Screen, assert_same_picture, expect

HOSTILE = "<img src=x onerror=alert(1)> **bold** ${1+1} {{7}} `a` \\ \"'''</pre>"


def test_upload_ask_click_a_word_and_compare(screen, shapes, tmp_path):
    picture, prompt, shape = find_task(3)
    picture.save(path := tmp_path / "scene.png")
    expected = shapes.ask(path, prompt)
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
    screen.set("Layers", "1-2", "#wb-chat-map")
    page.get_by_role("radio", name="raw").check()
    looked = expected.attention(shape.kind, layers=[1, 2], method="raw")
    expect(screen.script).to_contain_text("method='raw'")
    expect(page.locator("#wb-viewer .share b")).to_have_text(f"{looked.image_share:.1%}")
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
    expect(page.locator(".card .answer:not(.writing)")).to_have_text(texts)
    expect(screen.alert).to_have_count(0)
    assert_same_picture(screen.picture("[data-part=card-B] img"), small.draw())

    screen.set("Layers", "1-2", "#wb-compare-map")
    page.locator(".card").nth(1).get_by_role("button", name=shape.kind).click()
    share = small.attention(shape.kind, layers=[1, 2]).image_share
    expect(page.locator("[data-part=card-B] .share b")).to_have_text(f"{share:.1%}")
    names = screen.run_copied()
    assert [result.text for result in names["results"]] == texts
    assert names["a"].image_share == pytest.approx(share, abs=1e-5)


def test_awkward_files_reach_our_loader_untouched(screen, tmp_path):
    manifest = write_media(tmp_path)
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
    expect(screen.alert).to_contain_text("Top p is '7'")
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


def test_text_stays_text(screen, shapes, tmp_path, monkeypatch):
    # The model cannot be made to write HTML, so one of its words is spelt that way.
    tokenizer = shapes._runtime.tokenizer
    spell = tokenizer.token_bytes
    monkeypatch.setattr(
        tokenizer, "token_bytes", lambda i: HOSTILE.encode() if spell(i) == b"green" else spell(i)
    )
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


def test_stop_aborts_and_tabs_are_apart(screen, visit, panel, shapes, slowed):
    first, second = screen, visit(panel)
    whole = shapes.ask(None, "Find the red circle.").text
    second.press("What color is the square?")
    second.ask("What color is the square?")

    slowed.hold(6)
    first.send("Find the red circle.")
    expect(first.writing).not_to_be_empty()
    second.press("Stop")
    second.press("New chat")
    expect(second.answers).to_have_count(0)
    assert shapes._runtime.engine.stats().running == 1  # stats() would wait for the paused engine
    first.press("Stop")
    expect(first.page.locator(".facts")).to_contain_text("stopped")
    assert (stats(shapes).running, stats(shapes).pages_held) == (0, 0)
    written = first.answers.text_content()
    assert written != whole and whole.startswith(written)
    expect(first.questions).to_have_text(["Find the red circle."])
    expect(first.chips).to_have_count(0)

    # A duplicated tab starts with a copy of the original's storage, as does one that a page opens.
    with first.page.expect_popup() as opened:
        first.page.evaluate("void open(location.href)")
    copy = Screen(opened.value)
    copy.press("What color is the square?")
    expect(copy.chips).to_have_count(1)
    first.press("Ask")  # refused, since the box is empty, and so drawn again
    expect(first.alert).to_contain_text("The prompt is empty")
    expect(first.questions).to_have_text(["Find the red circle."])
