"""After a fault the others are batched again, with their answers and captures unchanged."""

import multiprocessing
import random
import signal
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.robustness.test_faults import PATIENCE, TALKS, before, out_of_memory, request
from tests.support.agreement import GREEDY, stats
from workbench import LLM, EngineError
from workbench.engine.runner import Runner
from workbench.taps import Capture, Edit

FIFTY = replace(GREEDY, max_tokens=50)


def nan_at(token):
    return Edit(site="resid_post", tokens=np.array([token]), function=lambda x, *_: x * torch.nan)


def steps_for(llm, requests):
    """The steps that they take, and each one's tokens or error."""
    began, futures = stats(llm).steps, llm._runtime.engine.submit(requests)
    found = [future.exception(PATIENCE) or future.result().token_ids for future in futures]
    return stats(llm).steps - began, found


@pytest.fixture(scope="module")
def many(qwen):
    requests = [request(qwen, TALKS[row % 4], FIFTY) for row in range(32)]
    return requests, steps_for(qwen, requests)[1]


def test_a_nan_from_an_edit_costs_the_others_no_step(qwen, many):
    requests, expected = many
    doomed = replace(requests[0], taps=(nan_at(len(requests[0].prompt) - 1),))
    steps, found = steps_for(qwen, [*requests, doomed])
    assert "not finite after an edit" in str(found.pop())
    assert (steps, found) == (50, expected)


def test_after_one_memory_error_the_batch_forms_again(qwen, many, monkeypatch):
    requests, expected = many
    calls = iter(range(10**6))
    before(monkeypatch, Runner, "execute", lambda *_: out_of_memory(next(calls) == 0))
    steps, found = steps_for(qwen, requests)
    assert found == expected and steps <= 1 + 32 + 50


def test_a_batch_that_is_too_large_is_halved_until_it_fits(qwen, many, monkeypatch):
    requests, expected = many
    before(monkeypatch, Runner, "execute", lambda _, chunks: out_of_memory(len(chunks) > 10))
    steps, found = steps_for(qwen, requests)
    assert found == expected and steps <= 3 * (1 + 32) + 4 * 50


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"kernels": "reference"}])
@pytest.mark.parametrize("max_tokens", [0, 4])
def test_a_neighbours_nan_does_not_reach_a_capture(qwen_folder, settings, max_tokens):
    with LLM(qwen_folder, device="cpu", **settings) as llm:
        plain = request(llm, TALKS[0], max_tokens=max_tokens)
        last = len(plain.prompt) - 1
        capture = Capture(site="resid_post", tokens=np.array([last]))
        healthy = replace(plain, taps=(capture,))
        _, future = llm._runtime.engine.submit([replace(plain, taps=(nan_at(last),)), healthy])
        found = future.result(PATIENCE).recordings[capture].values
        wanted = llm._runtime.engine.run([healthy])[0].recordings[capture].values
    torch.testing.assert_close(found, wanted)


def test_a_forked_child_is_refused_at_once(qwen):
    def child(pipe):
        with pytest.raises(EngineError) as error:
            qwen.ask(None, "Hi", max_tokens=1)
        qwen.close()
        pipe.send(str(error.value))

    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=child, args=(theirs,), daemon=True)
    process.start()
    assert ours.poll(PATIENCE) and "spawn" in ours.recv()
    process.join(PATIENCE)
    assert qwen.ask(None, "Hi", max_tokens=1).outputs[0].finish_reason


def captures_for(prompt, layers):
    """Rows, a pooled sum, a sum into the caller's tensor, and the tower. Each request needs its own."""
    answer = np.arange(len(prompt) - 1, len(prompt) + 6)
    return (
        Capture(site="resid_post", tokens=answer),
        Capture(site="mlp_out", tokens=answer, pool="mean"),
        Capture(site="attn_out", tokens=answer, pool="mean", into=torch.zeros(layers)),
        Capture(site="vision.out"),
    )


@pytest.fixture(scope="module", params=[False, True], ids=["in turn", "overlapping"])
def rough(request, qwen_folder):
    with LLM(qwen_folder, device="cpu", kernels="reference", max_num_batched_tokens=48) as llm:
        llm._runtime.engine.call(lambda runner: setattr(runner, "overlaps", request.param))
        yield llm


@pytest.mark.parametrize("seed", range(12))
def test_random_faults_and_interrupts_change_no_other_answer_or_capture(rough, qwen, monkeypatch, seed):
    rng, spec, engine = random.Random(seed), qwen._runtime.family.spec, rough._runtime.engine
    params = replace(GREEDY, temperature=rng.choice([0, 1]), repetition_penalty=1.2, seed=seed)
    plans = [(request(qwen, rng.choice(TALKS), params), rng.randrange(16)) for _ in range(5)]

    def healthy():
        """Each takes the captures that its number's bits name."""
        made = [(plain, captures_for(plain.prompt, (spec.layers, spec.width)), n) for plain, n in plans]
        return [replace(p, taps=tuple(c for i, c in enumerate(cs) if n >> i & 1)) for p, cs, n in made]

    expected = qwen._runtime.engine.run(healthy())
    base = plans[0][0]
    at = rng.randrange(len(base.prompt) + 5)
    doomed = [
        replace(base, taps=(nan_at(at),)),
        replace(base, taps=(Edit(site="k", tokens=np.array([at]), function=lambda *_: 1 / 0),)),
        replace(base),  # its own step fails, every time
    ]
    spoilt, interrupt_at, calls = rng.randrange(1, 30), rng.randrange(1, 30), iter(range(10**6))
    execute, waiting = Runner.execute, threading.Event()

    def faulty(runner, chunks):
        out_of_memory(any(c.sequence.request is doomed[2] and c.stop > at for c in chunks))
        if (call := next(calls)) == spoilt:  # it records wrong values before it fails
            for keys, values in runner.cache.layers:
                keys.fill_(1), values.fill_(torch.nan)
            execute(runner, chunks)
            raise MemoryError
        if call == interrupt_at:
            assert waiting.wait(PATIENCE)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return execute(runner, chunks)

    monkeypatch.setattr(Runner, "execute", faulty)
    mine, endless = healthy(), replace(base, max_tokens=30_000)
    order = rng.sample([*mine, *doomed], len(mine) + len(doomed))
    futures = dict(zip(map(id, order), engine.submit(order)))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            waiting.set()
            engine.run([endless])
    finally:
        signal.signal(signal.SIGINT, previous)

    errors = [type(futures[id(each)].exception(PATIENCE)) for each in doomed]
    assert errors == [EngineError, ZeroDivisionError, EngineError]
    for each, wanted in zip(mine, expected):
        done = futures[id(each)].result(PATIENCE)
        assert done.token_ids == wanted.token_ids
        for found, right in zip(done.recordings.values(), wanted.recordings.values(), strict=True):
            torch.testing.assert_close(found.values, right.values, atol=1e-3, rtol=1e-3)
    now = stats(rough)
    assert (now.running, now.waiting, now.pages_held) == (0, 0, 0)
