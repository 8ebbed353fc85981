from dataclasses import replace

import pytest
from PIL import Image

from tests.engine.graph_cases import ids
from tests.support.agreement import GREEDY, stats
from tests.support.cases import texture, user
from workbench import LLM
from workbench.engine.memory import capacity
from workbench.models.tower import VisionTower
from workbench.runtime import core


def about(picture, question="What is this?", **settings):
    return [user({"type": "image", "image": picture, **settings}, question)]


def total(result):
    return result.outputs[0].cumulative_logprob


@pytest.fixture
def llm(qwen_folder):
    with LLM(qwen_folder) as fresh:
        yield fresh


def test_a_second_question_reuses_the_picture(llm):
    llm.chat(about(texture(280, 280)), GREEDY)
    [second] = llm.chat(about(texture(280, 280), "And where?"), GREEDY)
    assert second.num_cached_tokens >= 100
    llm.chat([user("First some text.", {"type": "image", "image": texture(280, 280)})], GREEDY)
    assert stats(llm).visuals_encoded == 1
    llm.reset_prefix_cache()
    [cold] = llm.chat(about(texture(280, 280), "And where?"), GREEDY)
    assert (cold.num_cached_tokens, stats(llm).visuals_encoded) == (0, 2)
    assert total(second) == pytest.approx(total(cold), abs=1e-4)


def test_requests_of_one_batch_share_their_picture(llm):
    results = llm.chat([about(texture(280, 280), f"Question {i}?") for i in range(6)], GREEDY)
    assert stats(llm).tokens_computed < 2 * len(results[0].prompt_token_ids) + 6 * 40
    llm.reset_prefix_cache()
    assert total(llm.chat(about(texture(280, 280), "Question 5?"), GREEDY)[0]) == pytest.approx(
        total(results[5]), abs=1e-4
    )


def test_the_key_covers_pixels_shape_and_budget(llm, qwen_folder):
    red = Image.new("RGB", (280, 112), "red")
    conversations = [
        about(texture(280, 280)),
        about(texture(280, 280, seed=1)),
        about(texture(280, 280), max_pixels=64 * 28 * 28),
        about(red),
        about(red.transpose(Image.Transpose.TRANSPOSE)),  # the same bytes and token count
    ]
    with LLM(qwen_folder, enable_prefix_caching=False) as plain:
        for messages in conversations:
            plain.reset_prefix_cache()
            expected = total(plain.chat(messages, GREEDY)[0])
            assert total(llm.chat(messages, GREEDY)[0]) == pytest.approx(expected, abs=1e-4)
    assert stats(llm).visuals_encoded == len(conversations)


def test_the_pool_grows_under_running_requests(llm, qwen_folder, monkeypatch):
    monkeypatch.setattr(capacity, "_FIRST_TOKENS", 64)
    params = replace(GREEDY, max_tokens=100)
    with LLM(qwen_folder) as small:
        assert stats(small).pages_allocated == 4
        [grown] = small.chat([user("Hi")], params)
        assert stats(small).pages_allocated > 4
        assert stats(small).pages_held == 0
    assert grown.outputs[0].token_ids == llm.chat([user("Hi")], params)[0].outputs[0].token_ids


def distinct_prompts(count):
    return [ids(100, seed) for seed in range(count)]


def cached_the_second_time(llm, prompts):
    for _ in range(2):
        found = [
            llm.generate(prompt, replace(GREEDY, max_tokens=1))[0].num_cached_tokens for prompt in prompts
        ]
    return found


def test_the_pool_grows_to_its_limit_before_it_evicts(qwen_folder, qwen, monkeypatch):
    monkeypatch.setattr(capacity, "_FIRST_TOKENS", 128)
    size = 125 * qwen._runtime.capacity.page_bytes
    with LLM(qwen_folder, device="cpu", kv_cache_memory_bytes=size, max_model_len=128) as llm:
        assert cached_the_second_time(llm, distinct_prompts(20)) == [96] * 20
        assert cached_the_second_time(llm, distinct_prompts(40)) == [0] * 40
        assert stats(llm).pages_allocated == 125


def test_cached_prompts_take_no_memory_that_has_since_gone_to_something_else(qwen_folder, monkeypatch):
    monkeypatch.setattr(capacity, "_FIRST_TOKENS", 128)
    with LLM(qwen_folder, device="cpu") as llm:
        monkeypatch.setattr(capacity, "free_memory", lambda _: (llm._runtime.capacity.kept_free, 2**40))
        assert cached_the_second_time(llm, distinct_prompts(4)) == [0] * 4
        assert stats(llm).pages_allocated == 8
        assert len(llm.generate(ids(300), GREEDY)[0].outputs[0].token_ids) == 8  # a live one still fits


def test_the_pictures_of_one_step_are_encoded_together_and_each_once(llm, monkeypatch):
    calls, encode_many = [], VisionTower.encode_many
    monkeypatch.setattr(VisionTower, "encode_many", lambda *a: calls.append(len(a[1])) or encode_many(*a))
    talks = [[user(f"{row}.", {"type": "image", "image": texture(84, 112, row % 3)})] for row in range(5)]
    results = llm.chat(talks, GREEDY)
    assert calls == [3]
    assert [result.timings["encode"] > 0 for result in results] == [True] * 3 + [False] * 2
    llm.reset_prefix_cache()
    assert total(llm.chat(talks[2], GREEDY)[0]) == pytest.approx(total(results[2]), abs=1e-4)


def test_an_idle_model_gives_up_its_cache_to_one_that_would_not_fit(llm, qwen_folder, monkeypatch):
    [first], call = llm.generate(ids(100), GREEDY), llm._runtime.engine.call
    monkeypatch.setattr(core, "free_memory", lambda _: (0 if call(lambda r: r.cache.pages) else 2**34, 2**34))
    LLM(qwen_folder, device="cpu").close()
    [again] = llm.generate(ids(100), GREEDY)
    assert (again.num_cached_tokens, again.text) == (0, first.text)
