"""Settings and inputs at the edges are served, or refused with an InputError."""

import numpy as np
import pytest

from tests.support.agreement import GREEDY, stats
from tests.support.cases import texture, user
from workbench import InputError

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
