"""The checks on graph replay that a card and a recording of calls on the CPU both run."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.support.agreement import GREEDY, stats
from tests.support.cases import texture
from workbench import LLM
from workbench.engine.graphs import DecodeGraphs
from workbench.engine.memory import capacity
from workbench_kernels import reference


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a host read inside a graph"
        return self.note(function, *args, **kwargs or {})

    def note(self, function, *args, **kwargs):
        with _disable_current_modes():
            output = function(*args, **kwargs)
        self.calls.append((function, args, kwargs, output))
        return output

    def replay(self):
        for function, args, kwargs, output in self.calls:
            for old, new in zip(tree_leaves(output), tree_leaves(function(*args, **kwargs))):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapeRecorder:
    def __init__(self):
        self.tape, self.recorded, self.replays = None, [], 0

    def __call__(self, function):
        self.tape = tape = Tape()
        with tape:
            output = function()
        self.tape = None
        self.recorded.append(len(output))

        def replay():
            self.replays += 1
            tape.replay()

        return output, replay

    def attention(self, *args):
        def from_tensors(q, k_cache, v_cache, batch, scale):
            batch = replace(batch, host_context_lens=tuple(batch.context_lens.tolist()))
            return reference.paged_attention(q, k_cache, v_cache, batch, scale)

        return self.tape.note(from_tensors, *args) if self.tape else from_tensors(*args)


def with_graphs(folder, device, recorder=None, **settings):
    if device == "cuda":
        return LLM(folder, device="cuda", dtype="float32", **settings)
    llm = LLM(folder, device="cpu", dtype="float32", kernels="reference", **settings)
    runtime, recorder = llm._runtime, recorder or TapeRecorder()

    def install(runner):
        runner.ops = replace(runner.ops, paged_attention=recorder.attention)
        sizes = runtime.config.max_num_seqs, runtime.capacity.context
        runner.graphs = DecodeGraphs(*sizes, runner.device, lambda: recorder)

    runtime.engine.call(install)
    return llm


def ids(length, seed=0):
    tokens = torch.randint(0, 250, (length,), generator=torch.Generator().manual_seed(seed))
    return {"prompt_token_ids": tokens.tolist()}


def assert_same(llm, eager, prompts, params):
    for got, wanted in zip(llm.generate(prompts, params), eager.generate(prompts, params), strict=True):
        assert got.outputs[0].token_ids == wanted.outputs[0].token_ids
        assert got.outputs[0].cumulative_logprob == pytest.approx(
            wanted.outputs[0].cumulative_logprob, abs=1e-3
        )
    failure, buckets = llm._runtime.engine.call(lambda r: (r.graphs.failure, len(r.graphs._buckets)))
    assert failure is None
    assert buckets


def check_a_graph_recorded_on_a_short_prompt_holds_past_8192_tokens_and_at_the_context(
    qwen_folder, qwen, device
):
    recorder = TapeRecorder()
    with with_graphs(qwen_folder, device, recorder, max_model_len=8300) as llm:
        assert_same(llm, qwen, [ids(5)], GREEDY)
        assert_same(llm, qwen, [ids(8188)], GREEDY)
        assert_same(llm, qwen, [ids(8292)], GREEDY)
    assert device == "cuda" or (recorder.recorded, recorder.replays) == ([1], 21)


def check_every_batch_size_down_from_nine_across_page_edges(qwen_folder, qwen, device):
    prompts = [ids(length, length) for length in (15, 16, 17, 31, 32, 33, 1, 47, 250)]
    prompts[2] = {
        "prompt": "<|vision_start|><|image_pad|><|vision_end|>",
        "multi_modal_data": {"image": texture(140, 84)},
    }
    params = [replace(GREEDY, max_tokens=3 + 2 * row) for row in range(9)]
    recorder = TapeRecorder()
    with with_graphs(qwen_folder, device, recorder, max_num_seqs=12) as llm:
        assert_same(llm, qwen, prompts, params)
        assert_same(llm, qwen, prompts[::-1], params)
    assert device == "cuda" or recorder.recorded == [12, 8, 4, 2, 1]


def check_graphs_are_recorded_again_when_the_cache_grows(qwen_folder, qwen, device, monkeypatch):
    monkeypatch.setattr(capacity, "_FIRST_TOKENS", 32)
    with with_graphs(qwen_folder, device) as llm:
        assert_same(llm, qwen, [ids(20)], replace(GREEDY, max_tokens=50))
        assert stats(llm).pages_allocated > 2
