"""A real model's long answer and a follow-up, in the browser."""

import pytest

import workbench as wb
from tests.webui.screen import expect

pytestmark = pytest.mark.hub
DESCRIBE, FOLLOW_UP = "Describe this picture in detail.", "What color are its eyes?"


def test_a_long_answer_streams_and_a_follow_up_reads_it(visit, smolvlm, slowed):
    photo = wb.samples.photo("chelsea")
    with wb.panel(smolvlm) as panel:
        screen = visit(panel)
        screen.page.set_viewport_size({"width": 800, "height": 900})
        screen.attach(photo)
        screen.set("Pixel budget", "512x512")
        screen.set("Max tokens", "160")
        slowed.hold(after_steps=12)
        screen.send(DESCRIBE)
        expect(screen.writing).to_contain_text("cat")
        start = screen.writing.text_content()
        screen.prompt.press_sequentially(FOLLOW_UP[:10])
        screen.reload()
        slowed.release()
        screen.prompt.press("End")
        screen.prompt.press_sequentially(FOLLOW_UP[10:])
        expect(screen.answers).to_have_count(1)
        screen.set("Max tokens", "12")
        screen.press("Ask")
        expect(screen.answers).to_have_count(2)
        expect(screen.page.locator(".facts").last).to_be_in_viewport()
        shown = screen.answers.all_text_contents()
        screen.page.close()

    def chat(messages, tokens):
        params = wb.SamplingParams(temperature=0, max_tokens=tokens)
        return smolvlm.chat(messages, params, mm_processor_kwargs={"max_pixels": 512 * 512})[0]

    messages = [{"role": "user", "content": [{"type": "image", "image": photo}, DESCRIBE]}]
    first = chat(messages, 160)
    messages += [{"role": "assistant", "content": first.text.strip()}, {"role": "user", "content": FOLLOW_UP}]
    assert shown == [first.text.lstrip(), chat(messages, 12).text.lstrip()]
    assert len(first.tokens) > 100 and shown[0].startswith(start) and len(start) < len(shown[0]) / 4
