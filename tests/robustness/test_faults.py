"""A fault gives a clear error, costs only its own request, and leaks no page."""

import gc
import shutil
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.agreement import GREEDY, stats
from tests.support.cases import texture, user
from workbench import LLM, EngineError, capture
from workbench.engine.memory import capacity, kv_cache
from workbench.engine.runner import Runner
from workbench.engine.scheduling.scheduler import Scheduler
from workbench.models.tower import VisionTower
from workbench.runtime.parsing import from_messages
from workbench.runtime.run import Run
from workbench.taps import Edit

PATIENCE = 120  # seconds; only a hang takes this long
ENDLESS = replace(GREEDY, max_tokens=30_000)
TALKS = [
    [user({"type": "image", "image": texture(112, 84 + 28 * seed, seed)}, f"Question {seed}?")]
    for seed in range(4)
]


@pytest.fixture(scope="module")
def expected(qwen):
    return [qwen.chat(messages, GREEDY)[0].outputs[0].token_ids for messages in TALKS]


def request(llm, messages, params=GREEDY, **changes):
    [plain] = Run.prepare(llm._runtime, replace(from_messages(messages), params=params)).requests()
    return replace(plain, **changes)


def assert_sound(llm, expected):
    now = stats(llm)
    assert (now.running, now.waiting, now.pages_held) == (0, 0, 0)
    assert [result.outputs[0].token_ids for result in llm.chat(TALKS, GREEDY)] == expected


def assert_only_one_is_lost(llm, expected, doomed, error, message):
    """`doomed` runs in the middle of a batch of TALKS."""
    good = [request(llm, messages) for messages in TALKS]
    futures = llm._runtime.engine.submit([*good[:2], doomed, *good[2:]])
    with pytest.raises(error, match=message):
        futures.pop(2).result(PATIENCE)
    assert [future.result(PATIENCE).token_ids for future in futures] == expected
    assert_sound(llm, expected)


def before(monkeypatch, owner, name, action):
    """Call `action` with the arguments of `owner.name`, ahead of it."""
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: (action(*args), original(*args, **kw))[1])


def out_of_memory(when=True):
    if when:
        torch.empty(2**60, dtype=torch.uint8)


WAYS_TO_WAIT = {
    "chat": lambda llm, kept: llm.chat(TALKS, ENDLESS, use_tqdm=False),
    "ask": lambda llm, kept: llm.ask(None, "Hello", ignore_eos=True),
    "capture": lambda llm, kept: llm.chat(TALKS, ENDLESS, capture=capture("resid_post", 0, "last")),
    "sweep": lambda llm, kept: llm.sweep(None, ["a", "b"], ignore_eos=True),
    "engine.run": lambda llm, kept: llm._runtime.engine.run([request(llm, TALKS[0], ENDLESS)]),
    # A notebook keeps its variables, so the stream is not simply collected.
    "stream": lambda llm, kept: kept.append(llm.stream(TALKS[0], ENDLESS)) or list(kept[0]),
    "stream.result": lambda llm, kept: kept.append(llm.stream(TALKS[0], ENDLESS)) or kept[0].result,
}


@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_an_interrupt_drops_the_requests_of_its_call(llm, expected, monkeypatch, way):
    steps, kept = iter(range(10**6)), []

    def interrupt(*_):
        if next(steps) == 30:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before(monkeypatch, Runner, "execute", interrupt)
    # A shell starts background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            WAYS_TO_WAIT[way](llm, kept)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_sound(llm, expected)


@pytest.mark.parametrize("posted", [False, True])
@pytest.mark.parametrize("way", WAYS_TO_WAIT)
def test_an_interrupt_inside_submit_drops_the_requests_too(llm, expected, monkeypatch, way, posted):
    post = llm._runtime.engine._post

    def interrupt(message):
        if getattr(message, "func", None) != llm._runtime.engine._accept:
            return post(message)
        if posted:
            post(message)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(llm._runtime.engine, "_post", interrupt)
        # A notebook keeps the traceback, so nothing is cancelled by being collected.
        with pytest.raises(KeyboardInterrupt) as kept:
            WAYS_TO_WAIT[way](llm, [])
    assert_sound(llm, expected)
    assert kept.traceback


def test_out_of_memory_in_the_tower(llm, expected, monkeypatch):
    def fail(_, visuals, *__):
        out_of_memory(any(visual.num_tokens > 50 for visual in visuals))

    before(monkeypatch, VisionTower, "encode_many", fail)
    doomed = request(llm, [user({"type": "image", "image": texture(280, 280)}, "?")])
    assert_only_one_is_lost(llm, expected, doomed, EngineError, "Out of memory.*max_pixels")


def test_out_of_memory_in_the_middle_of_an_answer(llm, expected, monkeypatch):
    doomed = request(llm, TALKS[0])

    def fail(_, hidden, jobs):
        if any(job.request is doomed and len(job.sampled) == 3 for job in jobs):
            raise torch.OutOfMemoryError("CUDA out of memory.")

    before(monkeypatch, Runner, "choose", fail)
    assert_only_one_is_lost(llm, expected, doomed, EngineError, "Out of memory")


def test_a_batch_that_never_fits_is_answered_one_by_one(llm, expected, monkeypatch):
    before(monkeypatch, Runner, "choose", lambda _, hidden, jobs: out_of_memory(len(jobs) > 1))
    streams = [llm.stream(messages, GREEDY) for messages in TALKS]
    assert [stream.result.outputs[0].token_ids for stream in streams] == expected
    assert ["".join(stream) for stream in streams] == [stream.result.text for stream in streams]
    assert_sound(llm, expected)


def test_out_of_memory_halfway_through_growing_the_pool(qwen_folder, expected, monkeypatch):
    monkeypatch.setattr(capacity, "_FIRST_TOKENS", 64)
    large = iter(range(10**6))
    # The first layer grows and the second does not.
    before(monkeypatch, kv_cache, "_resized", lambda _, n: out_of_memory(n > 40 and next(large) % 3 == 2))
    with LLM(qwen_folder, device="cpu") as llm:
        doomed = request(llm, [user("a b " * 500)])
        assert_only_one_is_lost(llm, expected, doomed, EngineError, "Out of memory")


def test_a_lone_request_is_tried_again_once_the_caches_are_given_back(qwen_folder, expected, monkeypatch):
    monkeypatch.setattr(capacity, "_FIRST_TOKENS", 64)
    with LLM(qwen_folder, device="cpu") as llm:
        llm.ask(None, "a b " * 500, max_tokens=1)
        before(monkeypatch, Runner, "execute", lambda runner, _: out_of_memory(runner.cache.pages > 40))
        assert llm.chat(TALKS[0], GREEDY)[0].outputs[0].token_ids == expected[0]


def test_a_fault_outside_a_step_fails_the_callers_instead_of_hanging_them(llm, expected, monkeypatch):
    def fail(_):
        raise MemoryError

    before(monkeypatch, Scheduler, "schedule", fail)
    engine = llm._runtime.engine
    [future] = engine.submit([request(llm, TALKS[0])])
    while engine._thread.is_alive() and not future.done():
        engine._thread.join(0.01)
    assert isinstance(future.exception(0), EngineError)
    monkeypatch.undo()
    assert_sound(llm, expected)


@pytest.mark.parametrize("site", ["vision.block", "k", "resid_post", "logits"])
@pytest.mark.parametrize("error", [ZeroDivisionError, SystemExit])
def test_an_exception_in_an_edit(llm, expected, site, error):
    def fail(*_):
        raise error("from the hook")

    doomed = request(llm, TALKS[3], taps=(Edit(site=site, function=fail),))
    assert_only_one_is_lost(llm, expected, doomed, error, "from the hook")


def test_an_exception_in_on_update(llm, expected):
    doomed = request(llm, TALKS[3], on_update=lambda _: 1 / 0)
    assert_only_one_is_lost(llm, expected, doomed, ZeroDivisionError, "division")


def test_a_hook_that_asks_its_own_model_is_refused_instead_of_waiting_for_itself(llm, expected):
    doomed = request(llm, TALKS[3], on_update=lambda _: llm.ask(None, "Hello"))
    assert_only_one_is_lost(llm, expected, doomed, EngineError, "hook cannot use the model")


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_nan_left_in_a_page_does_not_reach_its_next_owner(qwen_folder, expected, kernels):
    poison = Edit(site="embed", function=lambda x, *_: x * torch.nan)
    hot = replace(GREEDY, temperature=1, top_p=0.5)
    with LLM(qwen_folder, device="cpu", kernels=kernels) as llm:
        doomed = request(llm, [user("a b " * 300)], hot, taps=(poison,))
        assert_only_one_is_lost(llm, expected, doomed, EngineError, "not finite after an edit")
        llm.reset_prefix_cache()
        assert_sound(llm, expected)


@pytest.fixture(scope="module")
def loud(qwen_folder, tmp_path_factory):
    """A checkpoint whose picture features overflow float16."""
    folder = shutil.copytree(qwen_folder, tmp_path_factory.mktemp("loud"), dirs_exist_ok=True)
    for shard in folder.glob("*.safetensors"):
        weights = load_file(shard)
        for name in weights.keys() & {"visual.merger.mlp.0.weight", "visual.merger.mlp.2.weight"}:
            weights[name] = weights[name] * 2000
        save_file(weights, shard)
    return folder


def test_float16_overflow_names_a_remedy_that_works(loud):
    with LLM(loud, device="cpu", dtype="float16") as half:
        with pytest.raises(EngineError, match=r"float16 overflowed.*bfloat16"):
            half.chat(TALKS[0], GREEDY)
        assert stats(half).pages_held == 0
    with LLM(loud, device="cpu", dtype="bfloat16") as wide:
        assert wide.chat(TALKS[0], GREEDY)[0].outputs[0].cumulative_logprob < 0


def test_float16_overflow_does_not_spoil_the_cached_system_prompt(loud):
    with LLM(loud, device="cpu", dtype="float16") as half:
        with pytest.raises(EngineError, match="float16 overflowed"):
            half.chat(TALKS[0], GREEDY)
        assert half.chat([user("Hello")], GREEDY)[0].outputs[0].cumulative_logprob < 0


@pytest.mark.parametrize("only_reads", [False, True])
def test_an_edit_that_makes_nan_does_not_spoil_the_prefix_that_others_share(llm, expected, only_reads):
    poison = Edit(site="embed", tokens=np.array([20]), function=lambda x, *_: x * torch.nan)
    doomed, engine = request(llm, TALKS[0], taps=(poison,)), llm._runtime.engine
    if only_reads:
        engine.run([replace(doomed, max_tokens=0)])
    else:
        first, second = engine.submit([doomed, request(llm, TALKS[1])])
        assert "not finite after an edit" in str(first.exception(PATIENCE))
        assert second.result(PATIENCE).token_ids == expected[1]
    assert_sound(llm, expected)


def test_a_request_that_joins_a_running_one_changes_neither_answer(llm, qwen, expected):
    params, decoding, joined = replace(GREEDY, max_tokens=40), threading.Event(), threading.Event()

    def pause(_):
        decoding.set()
        assert joined.wait(PATIENCE)

    [first] = llm._runtime.engine.submit([request(llm, TALKS[0], params, on_update=pause)])
    assert decoding.wait(PATIENCE)
    [second] = llm._runtime.engine.submit([request(llm, TALKS[1])])
    joined.set()
    assert second.result(PATIENCE).token_ids == expected[1]
    assert first.result(PATIENCE).token_ids == qwen.chat(TALKS[0], params)[0].outputs[0].token_ids


def test_two_models_serve_many_threads_that_ask_look_abort_and_reset(llm, shapes, expected):
    toy = [shapes.chat(messages, GREEDY)[0].outputs[0].token_ids for messages in TALKS]

    def work(index):
        model, right = [(llm, expected), (shapes, toy)][index % 2]
        messages, chore = TALKS[index // 2 % 4], index // 8
        if chore == 1:
            model.reset_prefix_cache()
        elif chore == 2:
            model.stream(messages, ENDLESS).close()
        [result] = model.chat(messages, GREEDY)
        assert result.outputs[0].token_ids == right[index // 2 % 4]
        if chore == 3:
            assert result.attention(0).weights.sum(-1) == pytest.approx(1, abs=1e-4)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [index * 7 % 40 for index in range(40)], timeout=PATIENCE))
    assert_sound(llm, expected)
    assert_sound(shapes, toy)


def test_closing_fails_what_is_running_and_spares_another_model(llm, qwen, expected):
    stream = llm.stream(TALKS[0], ENDLESS)
    next(stream)
    llm.close()
    llm.close()
    with pytest.raises(EngineError, match="closed while"):
        list(stream)
    with pytest.raises(EngineError, match="closed: load it again"):
        llm.ask(None, "Hello")
    assert_sound(qwen, expected)


def watch_tensors(llm):
    def refs(runner):
        features = runner.encoder.cache._features.values()
        return [weakref.ref(t) for t in (*runner.model.parameters(), *runner.cache.layers[0], *features)]

    return llm._runtime.engine.call(refs)


def test_close_frees_weights_and_caches_although_results_live_on(llm):
    results = llm.chat(TALKS, GREEDY)
    looked = results[0].attention(0)
    tensors = watch_tensors(llm)
    llm.close()
    assert tensors and not any(ref() is not None for ref in tensors)
    assert results[0].text and looked.draw().size == (112, 84)


def test_close_frees_the_weights_although_a_notebook_keeps_the_last_error(llm):
    doomed = request(llm, TALKS[0], taps=(Edit(site="resid_post", function=lambda *_: 1 / 0),))
    with pytest.raises(ZeroDivisionError) as kept:
        llm._runtime.engine.run([doomed])
    tensors = watch_tensors(llm)
    llm.close()
    assert kept.value and not any(ref() is not None for ref in tensors)


def test_a_model_that_is_dropped_without_close_is_freed_too(qwen_folder):
    llm = LLM(qwen_folder, device="cpu")
    llm.chat(TALKS, GREEDY)
    tensors, thread = watch_tensors(llm), llm._runtime.engine._thread
    del llm
    gc.collect()
    thread.join(PATIENCE)
    gc.collect()
    assert not thread.is_alive() and not any(ref() is not None for ref in tensors)
