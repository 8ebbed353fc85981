"""Settings and inputs at the edges are served, or refused with an InputError."""

from functools import reduce
from unittest import mock

import numpy as np
import pytest

from tests.support.agreement import GREEDY, stats
from tests.support.cases import texture, user
from workbench import InputError, media
from workbench.errors import ContextLengthError

HELLO = [user("Hello")]


def with_metadata(llm, **changes):
    metadata = {"fps": 2, "frames_indices": [0, 1, 2, 3], "total_num_frames": 4} | changes
    video = (np.zeros((4, 56, 56, 3), np.uint8), metadata)
    return llm.generate({"prompt": "<|video_pad|>", "multi_modal_data": {"video": video}}, GREEDY)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.ask(None, "a", temperature=1e300), "temperature=1e.300.*at most"),
        (lambda m: m.ask(None, "a", repetition_penalty=1e-45), "repetition_penalty=1e-45.*at least"),
        (lambda m: m.ask(None, "a", system=0), "system must be text"),
        (lambda m: m.chat(HELLO, GREEDY, chat_template_kwargs={"eos_token": "a"}), "cannot set 'eos_token'"),
        (lambda m: with_metadata(m, fps="2"), "fps='2'"),
        (lambda m: with_metadata(m, total_num_frames=0), "total_num_frames=0"),
        (lambda m: with_metadata(m, frames_indices="abcd"), "frames_indices"),
    ],
)
def test_it_is_refused_before_any_compute(qwen, call, message):
    before = stats(qwen).tokens_computed
    with pytest.raises(InputError, match=message):
        call(qwen)
    assert stats(qwen).tokens_computed == before


@pytest.mark.parametrize("penalty", [1e-6, 1e6])
@pytest.mark.parametrize("temperature", [1e-5, 1e6])
def test_the_extremes_that_are_allowed_do_not_overflow(qwen, temperature, penalty):
    # Overflow makes every probability NaN, and then token 0 wins whatever its bias.
    settings = {"temperature": temperature, "repetition_penalty": penalty, "logit_bias": {0: -100}}
    result = qwen.ask(None, "a", **settings, min_tokens=4, max_tokens=4, seed=0)
    assert result.outputs[0].token_ids.count(0) == 0


@pytest.mark.parametrize("name", ["enable_thinking", "tokenizer"])
def test_a_template_variable_without_effect_is_reported(qwen, name):
    with pytest.warns(UserWarning, match=f"does not use '{name}'"):
        [result] = qwen.chat(HELLO, GREEDY, chat_template_kwargs={name: False})
    assert result.prompt == qwen.chat(HELLO, GREEDY)[0].prompt


def test_a_stacked_array_is_several_pictures_in_a_raw_prompt(qwen):
    pictures = [texture(56, 84, seed) for seed in range(2)]
    stacked, listed = qwen.generate(
        [
            {"prompt": "<|image_pad|>" * 2, "multi_modal_data": {"image": given}}
            for given in (np.stack(pictures), pictures)
        ],
        GREEDY,
    )
    assert stacked.outputs[0].token_ids == listed.outputs[0].token_ids


def test_a_replay_that_could_never_be_scheduled_is_refused(qwen):
    run = qwen.chat(HELLO, GREEDY)[0]._run
    with pytest.raises(InputError, match="32,768 tokens, but max_model_len leaves"):
        run.replay(answer=[5] * 32768)


@pytest.mark.parametrize("route", ["ask", "generate"])
def test_a_huge_text_is_refused_after_reading_little_of_it(qwen, monkeypatch, route):
    tokenizer = qwen._runtime.tokenizer
    # The call that releases the GIL is the only one allowed.
    backend = mock.Mock(["encode_batch_fast"], wraps=tokenizer._backend)
    monkeypatch.setattr(tokenizer, "_backend", backend)
    monkeypatch.setattr(tokenizer, "_spaced", backend)
    text = "a b " * 1_000_000
    with pytest.raises(ContextLengthError, match="maximum context length"):
        qwen.ask(None, text) if route == "ask" else qwen.generate(text)
    assert 0 < sum(len(call.args[0][0]) for call in backend.encode_batch_fast.call_args_list) < 200_000


@pytest.mark.parametrize("unit", ["a b ", " picture", "<|vision_start|>", "é😀", " "])
def test_the_quick_count_never_exceeds_the_true_one(qwen, unit):
    tokenizer, text = qwen._runtime.tokenizer, "x" + unit * (70_000 // len(unit))
    exact = len(tokenizer.encode(text))
    assert exact - 100 <= tokenizer.count_at_least(text, 10**9) <= exact


def test_a_huge_min_pixels_is_refused_before_the_resize(qwen, monkeypatch):
    monkeypatch.setattr(media, "fit_image", mock.Mock(side_effect=AssertionError))
    with pytest.raises(ContextLengthError, match=r"min_pixels=200000000.*255,102 tokens.*Lower min_pixels"):
        qwen.ask(texture(56, 56), "Hi", min_pixels=2e8)


@pytest.mark.parametrize(
    "call",
    [
        lambda m, deep: m.ask(deep, "a"),
        lambda m, deep: m.ask({"video": deep}, "a"),
        lambda m, deep: m.chat([{"role": deep, "content": "a"}]),
        lambda m, deep: m.generate({"prompt_token_ids": deep}),
        lambda m, deep: m.generate({"prompt": "a", "multi_modal_data": {"video": deep}}),
        lambda m, deep: media.process_vision_info(deep),
        lambda m, deep: media.load_image(deep),
        lambda m, deep: media.load_video(deep),
    ],
)
def test_deep_nesting_is_refused(qwen, call):
    endless = []
    endless.extend([endless, endless])
    for deep in reduce(lambda inner, _: [inner], range(2000), []), endless:
        with pytest.raises(InputError, match="nested 100 deep"):
            call(qwen, deep)
