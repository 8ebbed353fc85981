"""Graph replay. Without a card, a step's calls are recorded once and run again on the same buffers.

That shows whatever a step bakes in outside attention. tests/kernels shows the same for the Triton launches.
"""

import gc
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.engine import graph_cases
from tests.engine.graph_cases import TapeRecorder, assert_same, ids, with_graphs
from tests.support.agreement import GREEDY
from workbench.engine.graphs import CudaRecorder


def test_a_graph_recorded_on_a_short_prompt_holds_past_8192_tokens_and_at_the_context(qwen_folder, qwen):
    graph_cases.check_a_graph_recorded_on_a_short_prompt_holds_past_8192_tokens_and_at_the_context(
        qwen_folder, qwen, "cpu"
    )


def test_every_batch_size_down_from_nine_across_page_edges(qwen_folder, qwen):
    graph_cases.check_every_batch_size_down_from_nine_across_page_edges(qwen_folder, qwen, "cpu")


def test_graphs_are_recorded_again_when_the_cache_grows(qwen_folder, qwen, monkeypatch):
    graph_cases.check_graphs_are_recorded_again_when_the_cache_grows(qwen_folder, qwen, "cpu", monkeypatch)


def test_a_graph_that_replays_wrongly_is_given_up_with_a_warning(qwen_folder, qwen):
    class Forgetful(TapeRecorder):
        def __call__(self, function):
            return function(), lambda: None

    with (
        with_graphs(qwen_folder, "cpu", Forgetful()) as llm,
        pytest.warns(UserWarning, match="replay differs"),
    ):
        assert llm.generate(ids(5), GREEDY)[0].text == qwen.generate(ids(5), GREEDY)[0].text


class Failing(TapeRecorder):
    """Its first capture of two sequences raises."""

    def __init__(self, error):
        super().__init__()
        self.errors = [error]

    def __call__(self, function):
        if len(function()) == 2 and self.errors:
            raise self.errors.pop()
        return super().__call__(function)


@pytest.mark.parametrize(
    ("error", "recorded"), [(RuntimeError("broken"), [4, 1]), (torch.OutOfMemoryError("full"), [4, 2, 1])]
)
def test_a_failed_capture_costs_one_batch_size_and_a_lack_of_memory_is_retried(
    qwen_folder, qwen, monkeypatch, error, recorded
):
    monkeypatch.setattr("workbench.engine.graphs._RETRY_AFTER", 3)
    recorder, params = Failing(error), [replace(GREEDY, max_tokens=count) for count in (4, 14, 18)]
    with with_graphs(qwen_folder, "cpu", recorder) as llm, pytest.warns(UserWarning, match="Batches of 2"):
        assert_same(llm, qwen, [ids(5, seed) for seed in range(3)], params)
        llm._runtime.why_no_graphs = None
        assert ("not for batches of 2 (broken)" in llm.explain()) == (2 not in recorded)
    assert recorder.recorded == recorded


@pytest.fixture
def cuda(monkeypatch):
    """torch.cuda's functions for streams and graphs, which check their arguments and do nothing."""
    made = mock.Mock()
    for name in "graph_pool_handle", "current_stream", "stream", "graph":
        setattr(made, name, mock.create_autospec(getattr(torch.cuda, name)))
    made.stream.return_value = mock.MagicMock()
    monkeypatch.setattr("workbench.engine.graphs.torch", mock.Mock(cuda=made))
    return made


def test_engines_take_turns_to_capture_and_nothing_is_collected_meanwhile(cuda):
    events = []

    @contextmanager
    def capture(*_, **__):
        events.append(("begin", gc.isenabled()))
        time.sleep(0.05)
        yield
        events.append(("end", gc.isenabled()))

    cuda.graph.side_effect = capture
    with ThreadPoolExecutor(3) as engines:
        list(engines.map(lambda _: CudaRecorder()(lambda: None), range(3)))
    assert events == [("begin", False), ("end", False)] * 3 and gc.isenabled()


def test_a_failed_capture_returns_to_the_engines_stream(cuda):
    cuda.graph.return_value = mock.MagicMock(**{"__exit__.side_effect": RuntimeError("invalidated")})
    with pytest.raises(RuntimeError, match="invalidated"):
        CudaRecorder()(lambda: None)
    assert cuda.stream.return_value.__exit__.call_args.args[0] is RuntimeError
    cuda.current_stream.return_value.wait_stream.assert_called_once_with(cuda.Stream.return_value)
    assert gc.isenabled()
