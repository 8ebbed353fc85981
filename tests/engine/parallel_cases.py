"""The check on tensor parallelism that CPU ranks and two cards both run."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from tests.support.agreement import GREEDY
from tests.support.cases import one_picture
from tests.support.checkpoints import build_qwen3_vl
from workbench import LLM


def workers_of(llm):
    return [psutil.Process(process.pid) for process in llm._runtime.workers.processes]


def check_dense_engines_live_side_by_side_and_close(source, tmp_path, device):
    """Qwen3-VL adds norms on each head, and picture features after the first layers."""
    folders, messages = [source, build_qwen3_vl(tmp_path / "qwen3")], one_picture(tmp_path)
    options = {"device": device, "dtype": "float32", "max_model_len": 2048, "tensor_parallel_size": 2}
    with ThreadPoolExecutor(2) as pool:
        llms = list(pool.map(lambda folder: LLM(folder, **options), folders))
        results = list(pool.map(lambda llm: llm.chat(messages, GREEDY)[0], llms))
    for folder, llm, result in zip(folders, llms, results):
        with LLM(folder, **options | {"tensor_parallel_size": 1}) as one:
            [want] = one.chat(messages, GREEDY)
            assert result.outputs[0].token_ids == want.outputs[0].token_ids
            assert result.outputs[0].cumulative_logprob == pytest.approx(
                want.outputs[0].cumulative_logprob, abs=1e-3
            )
            torch.testing.assert_close(result.attention().grids, want.attention().grids, atol=1e-5, rtol=0)
        workers = workers_of(llm)
        llm.close()
        assert not any(worker.is_running() for worker in workers)
