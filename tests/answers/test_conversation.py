"""Prefills, follow-ups and reasoning."""

import random

import pytest

import workbench as wb
from workbench.grounding.reasoning import ReasoningSplitter, split_reasoning

GREEDY = wb.SamplingParams(temperature=0, max_tokens=6)


def test_a_prefill_is_continued_and_boxes_are_read_from_both(shapes, picture):
    whole = shapes.ask(picture, "Find the red circle.")
    start = "".join(whole.tokens[:7])
    r = whole.but(prefill=start)
    assert r.prompt_token_ids == whole.prompt_token_ids + whole.outputs[0].token_ids[:7]
    assert whole.text.endswith(r.text) and r.text != whole.text
    assert r.boxes[0].xyxy == whole.boxes[0].xyxy
    assert r.messages[-1] == whole.messages[-1] and len(r.messages) == 2
    assert r.but(prefill=None).text == whole.text
    assert r.verify().ok


def test_a_follow_up_is_the_next_turn_and_reads_nothing_again(shapes, picture, tmp_path):
    picture.save(path := tmp_path / "a.png")
    r = shapes.ask(path, "Find the red circle.", max_pixels=224 * 224, system="Be short.", max_tokens=40)
    path.unlink()
    encoded = shapes._runtime.engine.stats().visuals_encoded
    after = r.follow_up("What color is the circle?")
    said = r.prompt_token_ids + r.outputs[0].token_ids
    assert after.prompt_token_ids[: len(said)] == said
    assert after.num_cached_tokens > len(said) - 17
    assert shapes._runtime.engine.stats().visuals_encoded == encoded
    [same] = shapes.chat(after.messages[:-1], wb.SamplingParams(temperature=0, max_tokens=40))
    assert (same.prompt_token_ids, same.text) == (after.prompt_token_ids, after.text)
    assert [message["role"] for message in after.messages] == ["system", *["user", "assistant"] * 2]


def test_a_follow_up_drops_the_constraint_and_takes_new_media(qwen, picture):
    r = qwen.ask(picture, "a", choices=["x"], prefill="It is ", max_pixels=56 * 56, max_tokens=4)
    after = r.follow_up("b", picture)
    assert "It is x<|im_end|>" in after.prompt and after.prompt.endswith("assistant\n")
    assert after.settings["structured_outputs"] is None and len(after.settings["media"]) == 2
    with pytest.raises(wb.InputError, match="raw prompt"):
        qwen.generate("a", GREEDY)[0].follow_up("b")


def test_a_follow_up_does_not_decode_a_video_again(qwen, monkeypatch):
    r = qwen.ask([[wb.samples.photo("shapes_red")] * 2], "a", max_pixels=128 * 28 * 28, max_tokens=2)
    monkeypatch.setattr(qwen._runtime.family, "fit_video", None)
    assert r.follow_up("the " * 150).num_cached_tokens > 100


def test_the_switch_and_the_reasoning(thinker, closing):
    r = thinker.ask(None, "a", **closing | {"logit_bias": closing["logit_bias"], "regex": "[a-z]{4}"})
    before, after = r.text.split("</think>")
    assert r.prompt.endswith("<think>\n") and (r.reasoning, r.final_text) == (before.strip(), after.strip())
    assert r.messages[-1] == {"role": "assistant", "content": r.final_text, "reasoning_content": r.reasoning}
    assert "<details" in r._repr_html_()
    plain = r.follow_up("b", thinking=False, logit_bias=None, max_tokens=3)
    assert plain.prompt.endswith("<think>\n\n</think>\n\n") and plain.reasoning is None
    assert r.reasoning not in plain.prompt
    kept = {"preserve_thinking": True}
    assert r.reasoning in thinker.chat(plain.messages[:-1], GREEDY, chat_template_kwargs=kept)[0].prompt
    with pytest.raises(wb.InputError, match="no place for reasoning"):
        r.but(thinking=True, prefill="x")


def test_an_answer_cut_off_in_its_reasoning_says_so(thinker):
    with pytest.warns(UserWarning, match="inside its reasoning"):
        r = thinker.ask(None, "a", max_tokens=4)
    assert (r.reasoning, r.final_text) == (r.text.strip(), "")
    assert "inside its reasoning" in r._repr_html_()
    with pytest.warns(UserWarning, match="first words of the reasoning"):
        r.score(["yes", "no"])


@pytest.mark.parametrize(
    ("start", "text", "reasoning", "final"),
    [
        ("<think>", "\na < b </thin\n</think>\n\n c\n", "a < b </thin", " c\n"),
        ("", "\n<think>\nx y\n</think>\n\nz", "x y", "z"),
        ("<think>", "never </thi", "never </thi", None),
        ("", " <thin air", None, " <thin air"),
        ("", "\n", None, "\n"),
        ("The", "\n end", None, "\n end"),
    ],
)
def test_a_stream_splits_as_the_whole_does(start, text, reasoning, final):
    assert split_reasoning(text, start) == (reasoning, final)
    for seed in range(20):
        cuts = sorted(random.Random(seed).choices(range(len(text)), k=seed))
        splitter = ReasoningSplitter(start)
        pieces = [splitter.add(text[a:b], b is None) for a, b in zip([0, *cuts], [*cuts, None])]
        assert list(map("".join, zip(*pieces))) == [reasoning or "", final or ""]
