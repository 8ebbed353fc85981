"""Decode steps replayed from CUDA graphs, against eager steps on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.engine import graph_cases
from tests.engine.graph_cases import assert_same, ids, with_graphs
from tests.support.agreement import GREEDY
from tests.support.qwen3_5 import build_qwen3_5
from workbench import LLM

pytestmark = pytest.mark.gpu


def test_a_graph_recorded_on_a_short_prompt_holds_past_8192_tokens_and_at_the_context(qwen_folder, qwen):
    graph_cases.check_a_graph_recorded_on_a_short_prompt_holds_past_8192_tokens_and_at_the_context(
        qwen_folder, qwen, "cuda"
    )


def test_every_batch_size_down_from_nine_across_page_edges(qwen_folder, qwen, device):
    graph_cases.check_every_batch_size_down_from_nine_across_page_edges(qwen_folder, qwen, device)


def test_graphs_are_recorded_again_when_the_cache_grows(qwen_folder, qwen, monkeypatch, device):
    graph_cases.check_graphs_are_recorded_again_when_the_cache_grows(qwen_folder, qwen, device, monkeypatch)


def test_two_engines_record_graphs_side_by_side(qwen_folder, qwen, device):
    prompts = [ids(5 + row, row) for row in range(9)]
    params = [replace(GREEDY, max_tokens=3 + 2 * row) for row in range(9)]
    with (
        with_graphs(qwen_folder, device) as first,
        with_graphs(qwen_folder, device) as second,
        ThreadPoolExecutor(2) as callers,
    ):
        list(callers.map(lambda llm: assert_same(llm, qwen, prompts, params), [first, second]))


def test_recurrent_states_advance_once_a_step(tmp_path):
    prompts = [ids(length, length) for length in (15, 16, 1, 33, 147)]
    params = [replace(GREEDY, max_tokens=3 + 2 * row) for row in range(5)]
    folder = build_qwen3_5(tmp_path)
    with with_graphs(folder, "cuda") as llm, LLM(folder, device="cpu", kernels="reference") as eager:
        assert_same(llm, eager, prompts, params)
        assert_same(llm, eager, prompts[::-1], params)


def test_enforce_eager_turns_graphs_off(qwen_folder, device):
    with LLM(qwen_folder, device=device, enforce_eager=True) as llm:
        name = "CUDA graphs" if device == "cuda" else "Step replay"
        assert f"{name}: off (enforce_eager=True)" in llm.explain()
