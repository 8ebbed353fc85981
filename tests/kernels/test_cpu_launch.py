"""The CPU kernels among threads, in a fresh process, and on processors other than this one."""

import os
import platform
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from workbench_kernels import cpu

pytest.importorskip("numba")
pytestmark = pytest.mark.usefixtures("restore_threads")
linear, _ = cpu.offer(torch.device("cpu"), torch.float32)["linear"]


def exact_problem(tokens):
    x, weight = torch.randint(-9, 9, (tokens, 300)).float(), torch.randint(-9, 9, (1500, 300)).float()
    return x, weight.bfloat16(), x @ weight.T


def run_python(code, **environment):
    path = os.pathsep.join([str(Path(cpu.__file__).parents[2]), *sys.path])
    result = subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | {"PYTHONPATH": path} | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_callers_on_several_threads_get_their_own_results():
    def count_wrong(tokens, threads):
        torch.set_num_threads(threads)
        x, weight, expected = exact_problem(tokens)
        return sum(not torch.equal(linear(x, weight, None), expected) for _ in range(300))

    with ThreadPoolExecutor(3) as callers:
        assert list(callers.map(count_wrong, [1, 3, 8], [2, 5, 3])) == [0, 0, 0]


def test_results_do_not_depend_on_the_thread_count():
    weight = torch.randn(1000, 2000).bfloat16()
    for x in (torch.randn(1, 2000), torch.randn(79, 2000)):
        results = []
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(linear(x, weight, None))
        assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.skipif(sys.platform != "linux", reason="reads other threads' clocks")
def test_helpers_sleep_when_idle_and_wake_for_work():
    def helper_seconds():
        helpers = [thread for thread in threading.enumerate() if thread.name == "cpu-kernels"]
        return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in helpers)

    def rests():
        before = helper_seconds()
        time.sleep(0.05)
        return helper_seconds() == before

    torch.set_num_threads(2)
    x, weight, _ = exact_problem(500)
    linear(x, weight, None)
    assert any(rests() for _ in range(400))
    asleep = helper_seconds()
    linear(x, weight, None)
    time.sleep(0.1)
    assert helper_seconds() > asleep


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_new_process_uses_the_cache_forks_and_exits():
    torch.set_num_threads(2)
    linear(*exact_problem(1)[:2], None)
    log = run_python(
        """
import os, threading, time, torch
from workbench_kernels.cpu.matmul.linear import linear
torch.set_num_threads(2)
x, weight = torch.ones(1, 512), torch.ones(2048, 512).bfloat16()
def right():
    return linear(x, weight, None).tolist() == [[512] * 2048]
assert right()
if not os.fork():
    os._exit(not right())
assert os.wait()[1] == 0
threading.Thread(target=lambda: (time.sleep(0.01), right())).start()
assert right()
""",
        NUMBA_DEBUG_CACHE="1",
    )
    assert log.count("data loaded") == 3
    assert "data saved" not in log


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
def test_the_oldest_processor_gets_the_same_values():
    """Four lanes, sixteen registers, and no instructions for masks, FMA or float16."""
    run_python(
        """
import torch
from tests.kernels import test_cpu_ops as tests
from workbench_kernels.cpu.target import LANES
assert LANES == 4
torch.manual_seed(0)
tests.test_every_half_precision_weight_is_widened_exactly(torch.float16)
tests.test_linear_matches_float64(torch.float16, 50, 1176)
tests.test_varlen_attention(2, 7)
""",
        NUMBA_CPU_NAME="generic",
        NUMBA_CPU_FEATURES="",
    )
