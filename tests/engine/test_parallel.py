"""Several gloo ranks, each a real process, against one rank and against transformers."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch

from tests.engine.parallel_cases import check_dense_engines_live_side_by_side_and_close, workers_of
from tests.support.agreement import GREEDY, STEPS, assert_agrees
from tests.support.cases import one_picture, several_turns
from tests.support.checkpoints import build_qwen2_vl
from tests.support.oracle import Oracle
from tests.support.quantized import SIZES, quantize
from workbench import LLM, EngineError, InputError, SamplingParams
from workbench.engine.parallel.group import Group
from workbench.engine.parallel.workers import Workers
from workbench.engine.runner import Runner
from workbench.taps import SITES, Capture, Edit, Knockout

PATIENCE = 30  # seconds; far more than is needed, and far less than any collective's timeout
DECODER_SITES = [site for site in SITES if not site.startswith("vision.") and site != "router"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return build_qwen2_vl(tmp_path_factory.mktemp("source"), **SIZES)


# Nine groups of neurons. Four ranks copy each of the two KV heads, and split its three query heads 1 + 2.
@pytest.fixture(scope="module", params=[(2, "awq", None), (4, "gptq", "own")], ids=str)
def pair(request, source, tmp_path_factory):
    ranks, method, act_order = request.param
    scratch = tmp_path_factory.mktemp("pair")
    folder, twin = quantize(source, scratch / "model", method, act_order=act_order)
    messages, options = one_picture(scratch), {"device": "cpu", "max_num_batched_tokens": 64}
    with LLM(folder, **options) as one, LLM(folder, tensor_parallel_size=ranks, **options) as many:
        yield SimpleNamespace(one=one, many=many, twin=twin, messages=messages, ranks=ranks)


def with_taps(llm, messages, taps):
    run = llm.chat(messages, replace(GREEDY, max_tokens=3))[0]._run
    return llm._runtime.engine.run(replace(run, taps=tuple(taps)).requests())[0]


def assert_same_recordings(pair, taps):
    want, got = (with_taps(llm, pair.messages, taps) for llm in (pair.one, pair.many))
    assert got.token_ids == want.token_ids
    assert got.recordings.keys() == want.recordings.keys() != set()
    for capture, recording in want.recordings.items():
        assert got.recordings[capture].tokens.tolist() == recording.tokens.tolist() != []
        torch.testing.assert_close(got.recordings[capture].values, recording.values, atol=2e-4, rtol=0)
    return got


def assert_all_end(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + PATIENCE
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert processes and not any(map(alive, processes))


def test_ranks_agree_with_transformers(pair, tmp_path):
    conversations, oracle = [pair.messages, several_turns(tmp_path)], Oracle(pair.twin)
    for messages, result in zip(conversations, pair.many.chat(conversations, GREEDY)):
        assert_agrees(result, oracle.generate(messages, STEPS))
    assert f"{pair.ranks} ranks" in pair.many.explain()


def test_ranks_sample_the_tokens_of_one_rank(pair):
    params = SamplingParams(temperature=1, seed=3, n=2, max_tokens=12, ignore_eos=True)
    want, got = (llm.chat(pair.messages, params)[0].outputs for llm in (pair.one, pair.many))
    assert [output.token_ids for output in got] == [output.token_ids for output in want]


def test_rank_0_holds_only_its_share(pair):
    def layer_bytes(runner):
        return sum(parameter.nbytes for parameter in runner.model.model.layers.parameters())

    whole, share = (llm._runtime.engine.call(layer_bytes) for llm in (pair.one, pair.many))
    assert share < 1.05 * whole / pair.ranks


def test_captures_are_whole(pair):
    taps = [Capture(site=site) for site in DECODER_SITES]
    taps.append(Capture(site="pattern", layers=frozenset({1}), tokens=np.arange(70, 90), pool="mean"))
    assert_same_recordings(pair, taps)


@pytest.mark.parametrize("site", [site for site in DECODER_SITES if site != "pattern"])
def test_edits_see_whole_tensors_and_reach_every_rank(pair, site):
    # Reversing the second axis moves values from each rank to another.
    edit = Edit(site=site, tokens=np.arange(30, 200), function=lambda x, *_: x.flip(1) / 2)
    got = assert_same_recordings(pair, [edit, Capture(site="resid_post"), Capture(site="logits")])
    assert got.tokens[0].logprob != pytest.approx(with_taps(pair.many, pair.messages, []).tokens[0].logprob)


@pytest.mark.parametrize("heads", [None, (2,), (0, 4, 5)])
def test_knockouts_name_heads_of_the_whole_model(pair, heads):
    knockout = Knockout(layers=frozenset({0}), keys=np.arange(20, 60), heads=heads)
    assert_same_recordings(pair, [knockout, Capture(site="pattern"), Capture(site="resid_post")])


def test_a_failing_edit_ends_only_its_request(pair):
    taps = [Edit(site="q", function=lambda *_: 1 / 0), Capture(site="pattern"), Capture(site="mlp_act")]
    with pytest.raises(ZeroDivisionError):
        with_taps(pair.many, pair.messages, taps)
    assert_same_recordings(pair, [Capture(site="resid_post")])


def test_a_step_that_fails_outside_the_layers_ends_only_its_request(pair, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "choose", lambda *_: 1 / 0)
        with pytest.raises(EngineError, match="ZeroDivisionError"):
            pair.many.chat(pair.messages, GREEDY)
    assert_same_recordings(pair, [Capture(site="resid_post")])


def test_ranks_listen_on_loopback_only(pair):
    sockets = [socket for worker in workers_of(pair.many) for socket in worker.net_connections("inet")]
    assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
    assert not torch.distributed.is_initialized()


def test_a_worker_that_dies_midway_fails_this_request_and_later_ones(pair):
    """It comes after the other tests of `pair`, which it leaves dead."""
    workers = workers_of(pair.many)

    def kill(x, layer, indices):
        if layer == 0 and indices[0] == 0:
            workers[len(workers) // 2].kill()

    message = f"rank {len(workers) // 2 + 1} was killed.*Load it again"
    with ThreadPoolExecutor(1) as caller:
        for taps in [Edit(site="attn_out", function=kill)], []:
            with pytest.raises(EngineError, match=message):
                caller.submit(with_taps, pair.many, pair.messages, taps).result(PATIENCE)
    assert_all_end(workers)
    # A sweep stops, where it would otherwise record every cell as failed.
    with pytest.raises(EngineError, match=r"(?i)load it again"):
        pair.many.sweep(None, prompt=["a", "b"], max_tokens=1)


def test_dense_engines_live_side_by_side_and_close(source, tmp_path):
    check_dense_engines_live_side_by_side_and_close(source, tmp_path, "cpu")


SCRIPT = """
import os, sys, time
from workbench import LLM
llm = LLM("shapes", device="cpu", tensor_parallel_size=2)  # with no __main__ guard
assert llm.ask(None, "Hello", max_tokens=2).outputs[0].token_ids
if os.fork() == 0:  # as a data loader does; the copy keeps the worker's pipe open
    sys.stdin.read()
    os._exit(0)
print(llm._runtime.workers.processes[0].pid, flush=True)
time.sleep(600)
"""


def test_no_worker_outlives_a_killed_parent(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    root = Path(__file__).parents[2]
    env = os.environ | {"TMPDIR": str(tmp_path), "PYTHONPATH": f"{root}{os.pathsep}{root / 'kernels'}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], env=env, **pipes) as parent:
        try:
            worker = psutil.Process(int(parent.stdout.readline()))
            assert list(tmp_path.glob("workbench-ranks-*"))
        finally:
            parent.send_signal(signal.SIGKILL)
        assert_all_end([worker])
    assert not list(tmp_path.glob("workbench-ranks-*"))


def test_a_worker_that_cannot_start_is_reported(source, monkeypatch):
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.raises(EngineError, match="loading, rank 1 died with exit code 1"):
        LLM(source, device="cpu", tensor_parallel_size=2)


def test_a_worker_that_dies_while_the_group_forms_is_reported(source, monkeypatch):
    """NCCL would wait for it for ever."""
    before, over = set(psutil.Process().children()), threading.Event()

    def never_forms(*_):
        for worker in set(psutil.Process().children()) - before:
            worker.kill()
        over.wait(PATIENCE)
        over.set()

    monkeypatch.setattr("workbench.engine.parallel.workers.Group", never_forms)
    with pytest.raises(EngineError, match="rank 1 was killed"):
        LLM(source, device="cpu", tensor_parallel_size=2)
    assert not over.is_set()
    over.set()


def test_a_collective_that_nccl_gave_up_on_stops_the_model():
    states = torch._C._distributed_c10d.ErrorType
    workers, group = Workers([]), Group.__new__(Group)
    group._on_cards, workers._group = True, group
    group._backend = mock.Mock(**{"get_error.side_effect": [states.SUCCESS, states.TIMEOUT]})
    workers.check()
    with pytest.raises(EngineError, match=r"NCCL gave up on a collective \(TIMEOUT\)"):
        workers.check()
    workers.close()
    group._backend.abort.assert_called_once()


def test_a_refusal_on_rank_0_leaves_no_worker(source, tmp_path):
    folder, _ = quantize(source, tmp_path / "model", "awq")
    (folder / "model.safetensors").write_bytes(b"cut short")
    before = set(psutil.Process().children())
    with pytest.raises(InputError, match="damaged or cut short"):
        LLM(folder, device="cpu", tensor_parallel_size=2)
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(("ranks", "message"), [(0, "tensor_parallel_size=0"), (7, "give at most 6")])
def test_impossible_rank_counts_are_refused(source, ranks, message):
    with pytest.raises(InputError, match=message):
        LLM(source, device="cpu", tensor_parallel_size=ranks)
