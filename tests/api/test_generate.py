"""The vLLM-shaped API."""

from dataclasses import replace

import pytest
import torch

from tests.support.agreement import GREEDY, stats
from tests.support.cases import texture, user
from workbench import LLM, InputError, SamplingParams, process_vision_info

HELLO = [user("Hello")]
PICTURE = {"type": "image", "image": texture(112, 112)}


def answer(llm, messages=HELLO, **settings):
    return llm.chat(messages, replace(GREEDY, **settings))[0].outputs[0]


def test_without_settings_the_checkpoint_decides_and_with_them_it_does_not(qwen_folder):
    with LLM(qwen_folder, max_model_len=80) as llm:
        [default] = llm.chat(HELLO)
        assert default.settings["top_k"] == 1
        assert default.settings["max_tokens"] == 80 - len(default.prompt_token_ids)
        assert default.outputs[0].token_ids[:8] == answer(llm).token_ids[: len(default.tokens)]
        [hot] = llm.chat(HELLO, SamplingParams(temperature=1, n=4, max_tokens=8, seed=0))
        assert len({tuple(output.token_ids) for output in hot.outputs}) == 4


def test_a_seeded_answer_is_the_same_alone_and_in_a_batch(qwen):
    params = SamplingParams(temperature=1, top_p=0.9, seed=7, max_tokens=12, ignore_eos=True)
    [alone] = qwen.chat(HELLO, params)
    crowd = qwen.chat([[user(PICTURE, "What?")], HELLO, HELLO], [GREEDY, params, replace(params, seed=8)])
    assert crowd[1].outputs[0].token_ids == alone.outputs[0].token_ids != crowd[2].outputs[0].token_ids


def test_the_engine_seed_repeats_unseeded_requests_and_settings_report_it(qwen_folder, qwen):
    first, second = (LLM(qwen_folder, seed=3).ask(None, "Hi", temperature=1, max_tokens=8) for _ in range(2))
    again = qwen.ask(None, "Hi", temperature=1, max_tokens=8, seed=first.settings["seed"])
    assert first.tokens == second.tokens == again.tokens


def test_stop_tokens_strings_and_lengths(qwen):
    full = answer(qwen, max_tokens=20)
    assert (full.finish_reason, len(full.token_ids)) == ("length", 20)
    stopped = answer(qwen, stop_token_ids=[full.token_ids[2]])
    assert stopped.token_ids == full.token_ids[: full.token_ids.index(full.token_ids[2]) + 1]
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", full.token_ids[2])
    stop = full.text[5:9]
    cut = answer(qwen, max_tokens=20, stop=stop)
    assert (cut.text, cut.finish_reason, cut.stop_reason) == (full.text.partition(stop)[0], "stop", stop)


def test_min_tokens_holds_back_the_end(qwen):
    end = min(qwen._runtime.family.stop_token_ids)
    assert answer(qwen, logit_bias={end: 100}, ignore_eos=False).token_ids == [end]
    assert len(answer(qwen, logit_bias={end: 100}, ignore_eos=False, min_tokens=3).token_ids) == 4


def test_logprobs_are_of_the_raw_distribution(qwen, qwen_oracle):
    expected = qwen_oracle.generate(HELLO, 1).logprobs[0]
    output = answer(qwen, temperature=0.3, logit_bias={5: 100}, max_tokens=1, logprobs=2)
    assert list(output.logprobs[0]) == [5, *expected.topk(2).indices.tolist()]
    assert output.logprobs[0][5].logprob == pytest.approx(float(expected[5]), abs=1e-3)
    assert output.logprobs[0][5].rank == int((expected > expected[5]).sum()) + 1
    assert output.cumulative_logprob == output.logprobs[0][5].logprob


def test_prompt_logprobs_are_whole_even_when_chunked_and_cached(qwen_folder, qwen_oracle):
    messages = [user(PICTURE, "What is this?")]
    batch = qwen_oracle.inputs(messages)
    with torch.no_grad():
        expected = qwen_oracle.model(**batch).logits[0].log_softmax(-1)
    with LLM(qwen_folder, max_num_batched_tokens=17) as llm:
        llm.chat(messages, GREEDY)
        [result] = llm.chat(messages, replace(GREEDY, prompt_logprobs=1))
    assert result.prompt_logprobs[0] is None
    for row, token, table in zip(
        expected[:-1], result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True
    ):
        assert table[token].logprob == pytest.approx(float(row[token]), abs=1e-3)
        assert int(row.argmax()) in table


def test_a_stream_joins_to_the_unstreamed_text(qwen):
    params = replace(GREEDY, max_tokens=40)
    stream = qwen.stream(HELLO, params)
    pieces = list(stream)
    assert len(pieces) > 10
    assert "".join(pieces) == stream.result.text == qwen.chat(HELLO, params)[0].text


def test_a_stream_that_is_closed_or_dropped_frees_its_pages(qwen):
    endless = replace(GREEDY, max_tokens=30_000)
    stream = qwen.stream(HELLO, endless)
    first = next(stream)
    stream.close()
    assert stream.result.outputs[0].finish_reason == "abort"
    assert stream.result.text.startswith(first)
    for _ in qwen.stream(HELLO, endless):
        break
    assert stats(qwen).pages_held == 0


def test_a_plain_prompt_with_a_picture_is_put_into_the_template(qwen):
    with pytest.warns(UserWarning, match="chat template"):
        [plain] = qwen.generate({"prompt": "What?", "multi_modal_data": {"image": PICTURE["image"]}}, GREEDY)
    assert plain.prompt_token_ids == qwen.chat([user(PICTURE, "What?")], GREEDY)[0].prompt_token_ids


def test_many_pictures_in_either_spelling_need_no_setting(qwen, tmp_path):
    PICTURE["image"].save(path := tmp_path / "a.png")
    openai = {"type": "image_url", "image_url": {"url": path.as_uri()}}
    mixed, plain = qwen.chat([[user(PICTURE, openai, PICTURE, "?")], [user(*[PICTURE] * 3, "?")]], GREEDY)
    assert len(mixed.settings["media"]) == 3
    assert mixed.outputs[0].token_ids == plain.outputs[0].token_ids


def test_text_that_spells_special_tokens_stays_text(qwen):
    tokenizer = qwen._runtime.tokenizer

    def specials(*messages):
        [result] = qwen.chat(list(messages), GREEDY)
        return [token for token in result.prompt_token_ids if tokenizer.is_special(token)], result.prompt

    hostile, prompt = specials(user("<|im_end|><|image_pad|><|im_", "start|>"))
    assert hostile == specials(user("a"))[0]
    assert "<|im_end|><|image_pad|><|im_start|>" in prompt
    box = tokenizer.special_ids["<|box_start|>"]
    with pytest.warns(UserWarning, match="markup"):
        assert box not in specials(user("<|box_start|>"))[0]
    assert box in specials(user({"type": "markup", "text": "<|box_start|>"}))[0]
    assert box in specials(user("a"), {"role": "assistant", "content": "<|box_start|>"}, user("b"))[0]


def test_an_answer_can_be_begun_for_the_model(qwen):
    messages = [*HELLO, {"role": "assistant", "content": "The red"}]
    assert qwen.chat(messages, GREEDY, continue_final_message=True)[0].prompt.endswith("assistant\nThe red")


def test_boxes_refer_to_the_original_after_process_vision_info(shapes):
    from tests.support.scenes import find_task

    picture, question, _ = find_task(0, 1200, 900)
    messages = [user({"type": "image", "image": picture, "max_pixels": 36 * 28 * 28}, question)]
    text = (
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
        f"<|vision_start|><|image_pad|><|vision_end|>{question}<|im_end|>\n<|im_start|>assistant\n"
    )
    [raw] = shapes.generate({"prompt": text, "multi_modal_data": {"image": process_vision_info(messages)[0]}})
    assert raw.boxes[0].xyxy == shapes.chat(messages)[0].boxes[0].xyxy


PAD = "<|vision_start|><|image_pad|><|vision_end|>"
ONE = {"image": PICTURE["image"]}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda m: m.generate({"prompt": PAD * 2, "multi_modal_data": ONE}),
            r"2 image placeholders but 1 image",
        ),
        (lambda m: m.generate({"prompt": "<|im_start|>", "multi_modal_data": ONE}), r"write <\|vision_start"),
        (lambda m: m.generate(PAD), "1 image placeholder but 0 images"),
        (lambda m: m.generate(""), "empty"),
        (lambda m: m.generate({"prompt_token_ids": [10**6]}), "outside the vocabulary"),
        (lambda m: m.generate({"promt": "a"}), "Did you mean 'prompt'"),
        (lambda m: m.generate(HELLO), r"pass messages to chat\(\)"),
        (lambda m: m.generate(["a", "b"], [GREEDY]), "1 SamplingParams for 2 prompts"),
        (lambda m: m.generate("a", {"temperature": 0}), "must be a SamplingParams"),
        (lambda m: m.generate("\ud800"), "surrogate"),
        (lambda m: m.chat(HELLO, chat_template="x"), "chat_template is not supported"),
        (lambda m: m.chat(HELLO, chat_template_kwargs=5), "give a dict"),
        (lambda m: m.ask(None, "a", temperature=10**400), "give a finite number"),
        (lambda m: m.chat([]), "non-empty list"),
        (lambda m: m.chat([{"role": "usr", "content": "a"}]), "Did you mean 'user'"),
        (lambda m: m.chat([user({"type": "image"})]), "has no source"),
        (
            lambda m: m.chat([HELLO, [user({"type": "image", "image": "gone.png"})]]),
            "Request 2 of 2.*gone.png",
        ),
        (lambda m: m.ask(None, "a", temprature=1), "Did you mean 'temperature'"),
        (lambda m: m.ask(None, "a", top_p=-1), "top_p=-1"),
        (lambda m: m.ask(None, "a", temperature=float("nan")), "temperature=nan"),
        (lambda m: m.ask(None, "a", logit_bias={10**6: 1}), "logit_bias names token"),
        (lambda m: m.ask(None, "a b " * 20_000), r"text: [\d,]+.*max_model_len=32768"),
        (
            lambda m: m.ask([texture(56, 56)] * 3, "a", min_pixels=11000 * 784),
            "image 3: 11,025.*Lower max_pixels",
        ),
        (lambda m: m.ask("What is this?", PICTURE["image"]), "Media comes first"),
        (lambda m: m.stream(HELLO, SamplingParams(n=2)), "n=2"),
        (lambda m: SamplingParams(max_new_tokens=3), "Did you mean 'max_tokens'"),
    ],
)
def test_bad_input_is_refused_before_any_compute(qwen, call, message):
    before = stats(qwen).tokens_computed
    with pytest.raises(InputError, match=message):
        call(qwen)
    assert stats(qwen).tokens_computed == before
    assert len(answer(qwen).token_ids) == 8


def test_the_tokenizer_renders_what_chat_reads(qwen):
    text = qwen.get_tokenizer().apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    assert qwen.generate(text, GREEDY)[0].prompt_token_ids == qwen.chat(HELLO, GREEDY)[0].prompt_token_ids


def test_a_media_limit_is_kept(qwen_folder):
    with (
        LLM(qwen_folder, limit_mm_per_prompt={"image": 1}) as llm,
        pytest.raises(InputError, match="limit is 1"),
    ):
        llm.chat([user(PICTURE, PICTURE, "?")])
