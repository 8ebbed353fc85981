"""A CPU's replayed decode steps give the same bits as eager ones."""

from dataclasses import replace

import pytest
import torch

from tests.engine.graph_cases import ids
from tests.support.agreement import GREEDY
from tests.support.checkpoints import build_qwen2_vl
from tests.support.families import BUILDERS
from tests.support.quantized import SIZES, quantize
from workbench import LLM, capture
from workbench_kernels import cpu
from workbench_kernels.cpu.tape import Tape


@pytest.fixture
def replays(monkeypatch):
    """The batch size of each replay. Two threads share them."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    sizes, replay = [], Tape.replay
    monkeypatch.setattr(Tape, "replay", lambda tape: sizes.append(len(tape.output)) or replay(tape))
    return sizes


def answers(folder, lengths, tokens, **settings):
    with LLM(folder, device="cpu", **settings) as llm:
        params = [replace(GREEDY, max_tokens=count) for count in tokens]
        results = llm.generate([ids(length, length) for length in lengths], params)
        return [(r.outputs[0].token_ids, r.outputs[0].cumulative_logprob) for r in results], llm.explain()


def assert_same(folder, lengths, tokens, **settings):
    found, explanation = answers(folder, lengths, tokens, **settings)
    eager, without = answers(folder, lengths, tokens, enforce_eager=True, **settings)
    assert found == eager
    assert "Step replay: off (enforce_eager=True)" in without
    return explanation


def test_batches_that_shrink_and_cross_pages_stretches_and_tapes(qwen_folder, replays):
    assert "Step replay: on" in assert_same(qwen_folder, [3, 120, 245, 2040], [40, 32, 24, 16])
    assert set(replays) == {1, 2, 3, 4}


def test_a_capture_of_the_prompt_leaves_the_answers_to_the_tape(qwen, replays):
    prompts, params = [ids(9, seed) for seed in range(4)], replace(GREEDY, max_tokens=50)
    qwen.generate(prompts, params, capture=capture("resid_post", 0, "last"))
    assert replays.count(4) >= 49 - 3  # two steps are awaited, and one is recorded


def test_a_cache_that_moves_while_a_tape_is_held(qwen, replays):
    call = qwen._runtime.engine.call
    first = qwen.generate(ids(9), GREEDY)[0].outputs[0]
    assert replays and call(lambda runner: runner.graphs._recorded is not None)
    call(lambda runner: runner.reserve(runner.cache.pages + 1))
    assert call(lambda runner: runner.graphs._recorded is None)
    assert qwen.generate(ids(9), GREEDY)[0].outputs[0].token_ids == first.token_ids


@pytest.mark.parametrize("name", BUILDERS)
def test_every_family(name, tmp_path, replays):
    explanation = assert_same(BUILDERS[name](tmp_path), [14, 9], [12, 6])
    # Qwen-VL-Chat scales its queries with torch.
    assert ("Step replay: off (torch computes" in explanation) == (name == "qwen") == (not replays)


def test_4_bit_weights(tmp_path, replays):
    folder, _ = quantize(build_qwen2_vl(tmp_path / "source", **SIZES), tmp_path / "awq", "awq")
    assert_same(folder, [14], [8])
    assert replays


def test_a_tape_reads_new_values_and_reports_a_bad_index():
    ops = {name: op for name, (op, _) in cpu.offer(torch.device("cpu"), torch.float32).items()}
    x, cache, slots = torch.randn(1, 16), torch.zeros(2, 1, 1, 16, 8), torch.tensor([3])
    keys, values = cache

    def step():
        out = ops["silu_and_mul"](x).view(1, 1, 8)
        ops["write_kv"](out, out, keys, values, slots)
        return out

    tape = Tape(step)
    x.normal_(), slots.fill_(5)
    tape.replay()
    torch.testing.assert_close(keys[0, 0, 5], torch.nn.functional.silu(x[0, :8]) * x[0, 8:])
    slots.fill_(16)
    with pytest.raises(IndexError, match="outside the cache"):
        tape.replay()
    with pytest.raises(RuntimeError, match=r"aten\.add"):
        Tape(lambda: ops["silu_and_mul"](x) + 1).replay()
