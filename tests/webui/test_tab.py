"""What a tab does, and the Python that repeats it, without a browser."""

import re

import pytest

import workbench as wb
from tests.support.agreement import stats
from workbench.webui.chat.compare import card
from workbench.webui.chat.conversation import viewer
from workbench.webui.examples import examples_for
from workbench.webui.exchange import WordAttention
from workbench.webui.python import chat_script, comparison_script
from workbench.webui.settings import FIELDS, LAYERS, read_field
from workbench.webui.tab import Tab


def boxes(**texts):
    return [texts.get(field.name, field.initial) for field in FIELDS]


def ask(tab, llm, text, system="", **texts):
    tab.write(llm._runtime, tab.ask(llm._runtime, text, system, boxes(**texts)))
    return tab.chat[-1]


def compare(tab, llm, columns):
    """The cards, as HTML."""
    tab.comparison.ask(llm._runtime, tab.files, columns)
    tab.comparison.write(llm._runtime)
    return "".join(card("A", draft, tab.comparison) for draft in tab.comparison.columns)


def run_script(llm, tab):
    names = {}
    exec(chat_script(llm._runtime, tab), names)
    return names


@pytest.fixture
def tab():
    tab = Tab()
    tab.attach([(wb.samples.photo("chelsea"), "cat.png")])
    return tab


def test_later_turns_carry_the_conversation_and_only_new_files(qwen, tab):
    settings = {"max_tokens": "5", "max_pixels": "112x112"}
    first = ask(tab, qwen, "One?", "Be brief.", **settings)
    tab.attach([(wb.samples.photo("rocket"), "rocket.jpg")])
    second = ask(tab, qwen, "Two?", "Be brief.", **settings)

    def user(photo, text):
        return {"role": "user", "content": [{"type": "image", "image": wb.samples.photo(photo)}, text]}

    messages = [
        {"role": "system", "content": "Be brief."},
        user("chelsea", "One?"),
        {"role": "assistant", "content": first.result.text.strip()},
        user("rocket", "Two?"),
    ]
    params = wb.SamplingParams(temperature=0, max_tokens=5)
    [expected] = qwen.chat(messages, params, mm_processor_kwargs={"max_pixels": 112 * 112})
    assert second.result.prompt_token_ids == expected.prompt_token_ids
    assert second.result.text == expected.text


def test_a_saliency_map_is_shown_and_repeated_in_python(shapes, tab):
    answer = ask(tab, shapes, "What color is the circle?", max_pixels="112x112")
    tab.focus = WordAttention(answer, answer.words[0], {"method": "saliency"})
    tab.focus.compute()
    assert "Saliency for" in viewer(tab)
    copied, expected = run_script(shapes, tab)["a"], answer.result.saliency(0)
    assert (copied.grid - expected.grid).abs().max() < 1e-5


def test_an_earlier_box_goes_back_in_as_it_came_out(shapes, tmp_path):
    example = examples_for(shapes._runtime.family, tmp_path)[0]
    tab = Tab([example.file])
    first = ask(tab, shapes, example.prompt).result
    so_far = first.prompt_token_ids + first.outputs[0].token_ids
    assert (
        ask(tab, shapes, "What shape is blue?", max_tokens="1").result.prompt_token_ids[: len(so_far)]
        == so_far
    )


def test_the_script_repeats_a_drawn_seed_and_the_engines_settings(qwen_folder, tab):
    settings = {
        "mm_processor_kwargs": {"max_pixels": 84 * 84},
        "hf_overrides": {"rms_norm_eps": 0.5},
        "max_num_batched_tokens": 16,
        "kernels": "reference",
    }
    with wb.LLM(qwen_folder, device="cpu", dtype="float32", **settings) as llm:
        answer = ask(tab, llm, "Line one\n'two' \"three\" \\", temperature="1.5", max_tokens="12")
        names = run_script(llm, tab)
    again = names["r"]
    with names["llm"] as copy:
        assert copy._runtime.config == llm._runtime.config
    assert again.prompt_token_ids == answer.result.prompt_token_ids
    assert again.outputs[0].token_ids == answer.result.outputs[0].token_ids


def test_an_answer_that_no_page_reads_is_stopped_and_the_script_repeats_it(qwen, endless):
    tab = Tab()
    tab.write(
        qwen._runtime, tab.ask(qwen._runtime, "Go on for ever.", "", boxes(max_tokens="")), lambda: True
    )
    [answer] = tab.chat
    assert answer.finish_reason == "abort"
    assert run_script(qwen, tab)["r"].outputs[0].token_ids == answer.result.outputs[0].token_ids


def test_stopping_while_the_files_are_read(qwen, endless):
    tab = Tab()
    draft = tab.ask(qwen._runtime, "Go on for ever.", "", boxes(max_tokens=""))
    tab.stop()
    tab.write(qwen._runtime, draft)
    assert (tab.chat, tab.draft, stats(qwen).running) == ([], None, 0)


def test_the_script_repeats_a_comparison(qwen, tab):
    small = {"max_tokens": "6", "max_pixels": "56x56"}
    cards = compare(tab, qwen, [["What?", *boxes(**small)], ["", *boxes(**small, temperature="2", fps="3")]])
    exec(comparison_script(qwen._runtime, tab.comparison), names := {})
    again = [r.outputs[0].token_ids for r in names["results"]]
    assert again == [answer.result.outputs[0].token_ids for answer in tab.compared]
    assert cards.count("Video fps had no effect") == 1


def test_a_comparison_says_how_many_frames_each_rate_gave(shapes, tmp_path):
    tab = Tab([examples_for(shapes._runtime.family, tmp_path)[2].file])  # six frames in three seconds
    cards = compare(
        tab, shapes, [["a", *boxes(fps=fps, max_pixels="112x112", max_tokens="1")] for fps in ("2", "1.4")]
    )
    assert re.findall(r"(\d+) frames", cards) == ["6", "4"]


def test_words_cover_the_answer(qwen):
    answer = ask(Tab(), qwen, "Noise.", temperature="3", seed="1", max_tokens="120")
    assert "".join(word.text for word in answer.words if not word.is_markup) == answer.result.text
    for word in answer.words:
        assert word.text == "".join(answer.result.tokens[word.start : word.stop])
    assert any(word.stop - word.start > 1 for word in answer.words)


def test_the_shapes_model_gets_its_examples_right(shapes, tmp_path):
    answers = []
    for example in examples_for(shapes._runtime.family, tmp_path):
        answers.append(ask(Tab([example.file]), shapes, example.prompt, max_pixels=example.budget).result)
    found, colour, way = answers
    assert wb.iou(found.boxes[0].xyxy, [720 * side for side in (0.56, 0.12, 0.86, 0.42)]) > 0.8
    assert (colour.text, way.text) == ("green", "right")


def test_examples_of_a_tiled_model_differ_in_tiles(idefics_folder, tmp_path):
    with wb.LLM(idefics_folder, device="cpu") as llm:
        examples = examples_for(llm._runtime.family, tmp_path)
    assert {example.file.path.parent for example in examples} == {wb.samples.photo("ocr").parent}
    assert examples[0].budgets[:2] == ("512x512", "1024x1024")


@pytest.mark.parametrize(
    ("text", "texts", "message"),
    [
        (" ", {}, "The prompt is empty"),
        ("Hi", {"max_pixels": "big"}, "Pixel budget is 'big'"),
        ("Hi", {"max_pixels": "0"}, r"Pixel budget is '0': give a finite number, at least 1\.$"),
        ("Hi", {"temperature": "1e9"}, r"at least 0 and at most 1,000,000\.$"),
        ("Hi", {"fps": "0"}, r"Video fps is '0': give a finite number, at least 0\.000001\.$"),
        ("Hi", {"temperature": "nan"}, "Temperature is 'nan'"),
        ("Hi", {"max_tokens": "1.5"}, "Max tokens is '1.5'"),
    ],
)
def test_bad_input_leaves_the_tab_usable(qwen, tab, text, texts, message):
    with pytest.raises(wb.InputError, match=message):
        ask(tab, qwen, text, **texts)
    assert (tab.chat, tab.draft) == ([], None)
    assert ask(tab, qwen, "Hi", max_tokens="1", max_pixels="56x56").question.files == tuple(tab.files)


def test_one_bad_file_does_not_keep_the_others_out(tmp_path):
    (tmp_path / "empty.png").touch()
    still = wb.samples.write_clip(tmp_path / "still.mp4", [wb.load_image(wb.samples.photo("ocr"))], fps=1)
    tab = Tab()
    with pytest.raises(wb.InputError, match=r"^mine\.png"):
        tab.attach([(tmp_path / "empty.png", "mine.png"), (still, "still.mp4")])
    assert [(file.name, file.kind) for file in tab.files] == [("still.mp4", "video")]


def test_layers():
    assert read_field(LAYERS, "3, 20-22, -1") == [3, 20, 21, 22, -1]
    assert read_field(LAYERS, " ") is None
    with pytest.raises(wb.InputError, match="Layers is '0, 2-1'"):
        read_field(LAYERS, "0, 2-1")
