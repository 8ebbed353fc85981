"""A card's order of work, on a CPU: each step is launched before the one before it is read."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import workbench as wb
from tests.engine.graph_cases import ids, with_graphs
from tests.support.agreement import GREEDY, stats
from tests.support.cases import texture, user
from workbench import LLM, EngineError
from workbench.engine.runner import Runner
from workbench.runtime.parsing import from_messages
from workbench.runtime.run import Run
from workbench.taps import Capture, Edit

LONG = replace(GREEDY, max_tokens=40)
HOT = replace(LONG, temperature=1, top_p=0.9, repetition_penalty=1.3, frequency_penalty=0.4, seed=5)
TALK = [user({"type": "image", "image": texture(112, 84)}, "What is this?")]


def overlapping(llm):
    llm._runtime.engine.call(lambda runner: setattr(runner, "overlaps", True))
    return llm


@pytest.fixture(scope="module", params=["replay", "graphs"])
def llm(request, qwen_folder):
    made = with_graphs(qwen_folder, "cpu") if request.param == "graphs" else LLM(qwen_folder, device="cpu")
    with overlapping(made):
        yield made


def outcome(result):
    return [(o.token_ids, o.text, o.finish_reason, o.stop_reason) for o in result.outputs]


def request_for(llm, params=LONG, **changes):
    [plain] = Run.prepare(llm._runtime, replace(from_messages(TALK), params=params)).requests()
    return replace(plain, **changes)


def test_a_step_is_launched_before_the_last_is_read(llm, monkeypatch):
    events, execute, read = [], Runner.execute, Runner.read
    monkeypatch.setattr(Runner, "execute", lambda *args: events.append("launch") or execute(*args))
    monkeypatch.setattr(Runner, "read", lambda *args: events.append("read") or read(*args))
    llm.generate(ids(5), replace(GREEDY, max_tokens=4))
    assert events == ["launch", *["launch", "read"] * 3, "read"]


def test_every_way_to_end_is_exact_in_one_batch(llm, qwen):
    [free] = qwen.generate(ids(9), LONG)
    tokens, text = free.outputs[0].token_ids, free.text
    params = [
        *(replace(LONG, max_tokens=count) for count in (1, 2, 7, 8, 23)),
        *(replace(LONG, stop_token_ids=[tokens[at]]) for at in (0, 6, 7, 30)),
        replace(LONG, stop_token_ids=[tokens[3]], min_tokens=4),
        replace(LONG, stop=[text[10:14]]),
        replace(HOT, n=3),
        replace(HOT, max_tokens=5, seed=6),
    ]
    alone = [outcome(qwen.generate(ids(9), each)[0]) for each in params]
    assert [outcome(result) for result in llm.generate([ids(9)] * len(params), params)] == alone
    assert {reason for [(*_, reason, _), *_] in alone} == {"stop", "length"}
    assert stats(llm).pages_held == 0


def test_max_tokens_costs_no_extra_step(llm):
    before = stats(llm).tokens_computed
    llm.generate(ids(5, seed=3), replace(GREEDY, max_tokens=6))
    assert stats(llm).tokens_computed - before == 5 + 5


def test_an_answers_pages_are_found_again_under_their_true_tokens(llm, qwen):
    prompt = ids(7, seed=4)["prompt_token_ids"]
    answer = llm.generate({"prompt_token_ids": prompt}, LONG)[0].outputs[0].token_ids
    longer = {"prompt_token_ids": prompt + answer}
    [again] = llm.generate(longer, GREEDY)
    assert (again.num_cached_tokens, outcome(again)) == (32, outcome(qwen.generate(longer, GREEDY)[0]))


def test_chunked_prefills_and_preemption_beside_unread_tokens(qwen_folder, qwen):
    size = 9 * 16 * qwen._runtime.family.kv_bytes_per_token(torch.float32)
    limits = {"max_model_len": 144, "kv_cache_memory_bytes": size, "max_num_batched_tokens": 13}
    prompts = [ids(length, length) for length in (30, 17, 3, 41, 16, 9)]
    params = [replace(HOT if row % 2 else LONG, max_tokens=50 - 7 * row) for row in range(6)]
    with overlapping(LLM(qwen_folder, device="cpu", **limits)) as tight:
        found = tight.generate(prompts, params)
        assert stats(tight).preemptions > 0 == stats(tight).pages_held
    assert list(map(outcome, found)) == [outcome(qwen.generate(*each)[0]) for each in zip(prompts, params)]


def test_an_edit_never_sees_a_token_after_the_stop(llm, qwen):
    tokens, seen = qwen.chat(TALK, LONG)[0].outputs[0].token_ids, []
    watch = Edit(site="embed", function=lambda x, layer, indices: seen.extend(indices.tolist()))
    request = request_for(llm, replace(LONG, stop_token_ids=[tokens[5]]), taps=(watch,))
    [done] = llm._runtime.engine.run([request])
    assert done.token_ids == tokens[: tokens.index(tokens[5]) + 1]
    assert seen == list(range(len(request.prompt) + len(done.tokens) - 1))


def test_a_capture_of_some_answer_tokens_and_of_the_last(llm, qwen):
    length = len(request_for(llm).prompt)
    capture = Capture(site="resid_post", layers=frozenset({1}), tokens=np.array([3, 4, 20, 39]) + length)
    found, wanted = (
        each._runtime.engine.run([request_for(each, taps=(capture,))])[0].recordings[capture]
        for each in (llm, qwen)
    )
    assert found.tokens.tolist() == capture.tokens.tolist()
    torch.testing.assert_close(found.values[1], wanted.values[1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("where", ["execute", "read"])
def test_a_fault_with_a_step_in_flight_loses_and_repeats_nothing(llm, qwen, monkeypatch, where):
    prompts, calls, right = [ids(5), ids(21)], iter(range(1000)), getattr(Runner, where)
    expected = list(map(outcome, qwen.generate(prompts, HOT)))

    def failing(*args):
        result = right(*args)
        if next(calls) == 6:
            raise MemoryError
        return result

    monkeypatch.setattr(Runner, where, failing)
    assert list(map(outcome, llm.generate(prompts, HOT))) == expected


def test_nan_in_a_neighbour_is_found_a_step_late_and_costs_only_that_request(llm, qwen):
    good = request_for(llm)
    poison = Edit(site="embed", tokens=np.array([len(good.prompt) + 4]), function=lambda x, *_: x * torch.nan)
    first, second = llm._runtime.engine.submit([replace(good, taps=(poison,)), good])
    assert isinstance(first.exception(120), EngineError)
    assert second.result(120).token_ids == qwen.chat(TALK, LONG)[0].outputs[0].token_ids


def test_a_stream_that_is_closed_midway_keeps_a_true_prefix(llm, qwen):
    stream = llm.stream(TALK, wb.SamplingParams(temperature=0, ignore_eos=True))
    next(stream)
    stream.close()
    tokens = stream.result.outputs[0].token_ids
    assert tokens == qwen.chat(TALK, replace(GREEDY, max_tokens=len(tokens)))[0].outputs[0].token_ids
    assert stats(llm).pages_held == 0
