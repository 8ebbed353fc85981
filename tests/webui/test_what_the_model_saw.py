"""The page shows what the model saw, or will see, and says when an answer may mislead."""

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.support.awkward.videos import encode
from tests.support.scenes import find_task
from tests.webui.screen import assert_same_picture, expect

# The shapes model names the colour of the square in each.
COLOUR = "What color is the square?"


@pytest.fixture
def squares(tmp_path):
    paths = tmp_path / "red.png", tmp_path / "blue.png"
    for path in paths:
        square = wb.samples.scenes.Shape(path.stem, "square", (0.2, 0.2, 0.6, 0.6))
        wb.samples.scenes.render([square], 224, 224).save(path)
    return paths


def test_a_question_waits_for_its_upload(screen, squares):
    red, blue = squares
    with blue.open("ab") as file:
        file.write(bytes(3_000_000))  # a reader stops at the picture's end
    screen.attach(red)
    screen.press("Remove red.png")
    screen.limit_uploads(100_000)
    screen.upload(blue)
    screen.send(COLOUR)
    screen.page.wait_for_function("document.querySelector('.upload progress')?.value > 0")
    expect(screen.page.locator(".turn.waiting")).to_contain_text("Waiting for the upload")
    assert screen.page.locator(".upload progress").evaluate("bar => bar.value") < 1
    expect(screen.answers).to_have_count(0)
    screen.limit_uploads(None)
    expect(screen.answers).to_have_text(["blue"])
    assert_same_picture(screen.picture(), Image.open(blue))

    screen.limit_uploads(1000)
    screen.upload(blue)
    screen.send("And this one?")
    screen.press("Cancel")
    expect(screen.alert).to_contain_text("its files are missing")
    expect(screen.prompt).to_have_value("And this one?")
    expect(screen.answers).to_have_count(1)


def test_each_answer_brings_back_its_own_pictures(screen, squares):
    for path in squares:
        screen.attach(path)
        screen.ask(COLOUR)
    expect(screen.captions).to_have_text(["red.png", "blue.png"])
    screen.questions.first.click()
    expect(screen.captions).to_have_text(["red.png"])
    assert_same_picture(screen.picture(), Image.open(squares[0]))
    screen.page.locator(".facts").last.press("Enter")
    expect(screen.captions).to_have_text(["red.png", "blue.png"])
    for shown, path in zip(screen.pictures(), squares, strict=True):
        assert_same_picture(shown, Image.open(path))


def test_a_removed_picture_is_no_longer_seen(screen, squares, prompts_run):
    screen.attach(squares[0])
    assert screen.ask(COLOUR) == "red"
    screen.press("Remove red.png")
    expect(screen.chips).to_have_count(0)
    expect(screen.page.locator("#wb-viewer img")).to_have_count(0)
    screen.ask(COLOUR)
    assert [len(prompt.spans) for prompt in prompts_run] == [1, 0]
    expect(screen.notes).to_contain_text(["Removed, and so not seen: red.png"])


def test_a_video_shows_the_frames_that_were_used(screen, tmp_path):
    # Frame n is a flat grey of 7n, so a frame that is shown tells its own time.
    frames = [Image.new("RGB", (56, 56), (7 * n,) * 3) for n in range(32)]
    screen.attach(wb.samples.write_clip(tmp_path / "clip.mp4", frames, fps=8))
    screen.set("Pixel budget", "56x56")
    screen.set("Max tokens", "1")
    for fps, count in ("2", 8), ("4", 16):
        screen.set("Video fps", fps)
        screen.ask("Which way does it move?")
        labels = screen.page.locator("#wb-viewer figcaption")
        expect(labels).to_have_count(count)
        taken = np.linspace(0, 31, count).round()
        assert labels.all_text_contents() == [f"{n / 8:.2f} s" for n in taken]
        np.testing.assert_allclose([np.mean(shown) for shown in screen.pictures()], 7 * taken, atol=3)


def test_a_cut_video_is_flagged_in_the_page(screen, tmp_path, recwarn):
    whole = encode(path := tmp_path / "cut.mp4", muxer_options={"movflags": "faststart"}, options={"g": "1"})
    path.write_bytes(whole[: len(whole) * 65 // 100])
    screen.attach(path)
    expect(screen.warnings).to_contain_text(["cut.mp4 is damaged"])
    screen.set("Pixel budget", "56x56")
    screen.set("Max tokens", "1")
    screen.ask("Which way does it move?")
    expect(screen.notes.filter(has_text="cut.mp4 is damaged")).to_have_count(1)
    assert [str(warning.message) for warning in recwarn if "damaged" in str(warning.message)] == []


def test_a_comparison_shows_all_its_pictures_and_is_marked_when_they_change(screen, squares):
    for path in squares:
        screen.attach(path)
    screen.open_tab("Compare")
    screen.set("Prompt A", COLOUR, "#wb-column-A")
    screen.press("Run side by side")
    expect(screen.cards).to_have_count(2)
    for shown, path in zip(screen.pictures(".card img"), squares * 2, strict=True):
        assert_same_picture(shown, Image.open(path))
    stale = screen.page.locator(".stale")
    expect(stale).to_have_count(0)

    screen.press("Remove blue.png")
    screen.attach(squares[0].replace(squares[1]))  # another picture under the same name
    expect(stale).to_contain_text("These results are for red.png, blue.png")
    screen.press("Run side by side")
    expect(stale).to_have_count(0)


def test_an_answer_that_may_be_a_guess_has_a_note(screen, tmp_path):
    screen.set("Seed", "5")
    screen.ask(COLOUR)
    expect(screen.notes).to_contain_text(["The model saw no picture", "Seed had no effect"])
    screen.set("Seed", "")
    screen.press("New chat")
    picture, prompt, _ = find_task(3)
    picture.save(tmp_path / "scene.png")
    screen.attach(tmp_path / "scene.png")
    screen.ask(prompt)
    expect(screen.notes).to_have_count(0)
    screen.ask(prompt)
    expect(screen.notes).to_contain_text(["The shapes model was not trained on conversations"])


def test_columns_stream_stop_and_are_named_in_errors(screen, shapes, slowed):
    screen.press(find := "Find the red circle.")
    screen.open_tab("Compare")
    screen.page.get_by_role("radio", name="4 columns").check()
    screen.set("Pixel budget", "0", "#wb-column-C")
    screen.press("Run side by side")
    expect(screen.alert).to_have_text("Column C: Pixel budget is '0': give a finite number, at least 1.")
    screen.set("Pixel budget", "", "#wb-column-C")
    screen.set("Prompt C", "circle " * shapes._runtime.capacity.context, "#wb-column-C")
    screen.press("Run side by side")  # only the model can refuse this one
    expect(screen.alert).to_contain_text("Column C: The prompt")

    screen.set("Prompt C", "", "#wb-column-C")
    slowed.hold(after_steps=8)
    screen.press("Run side by side")
    expect(screen.writing).to_contain_text(["red circle"] * 4)
    screen.press("Stop")
    expect(screen.page.locator(".card dl")).to_contain_text(["stopped"] * 4)
    assert shapes._runtime.engine.stats().running == 0
    names = screen.run_copied()
    assert screen.cards.all_text_contents() == [result.text for result in names["results"]]
    whole = shapes.ask(
        names["conversations"][0][0]["content"][0]["image"], find, max_pixels=64 * 28 * 28
    ).text
    assert whole.startswith(names["results"][0].text) and whole != names["results"][0].text
