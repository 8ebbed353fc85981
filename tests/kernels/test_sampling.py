"""The sampling kernels against the reference: on the CPU, and in Triton's interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kernels.sampling_cases import CASES
from workbench_kernels import reference_sampling
from workbench_kernels.cpu import sampling
from workbench_kernels.selfcheck import Samples

CPU, ROOT = torch.device("cpu"), Path(__file__).parents[2]


@pytest.fixture(scope="module")
def interpreter_failures():
    pytest.importorskip("triton")
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    command = [sys.executable, "-m", "tests.kernels.sampling_cases"]
    process = subprocess.run(command, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("name", CASES)
def test_in_the_interpreter(interpreter_failures, name):
    assert interpreter_failures[name] is None, interpreter_failures[name]


@pytest.mark.parametrize("name", CASES)
def test_the_cpu_kernels(name):
    CASES[name](sampling, CPU, reference_sampling.twister_noise)


def test_philox_gives_its_published_answer():
    """The known answer of Random123 for a key and a counter of zeros."""
    noise = reference_sampling.philox_noise(torch.tensor([0]), 4)[0]
    assert (noise * 2**24).tolist() == [
        w & 0xFFFFFF for w in (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    ]


def test_the_cpu_kernel_refuses_a_row_outside_the_history():
    logits, history, rows, penalties = Samples(CPU, torch.float32).penalise(9)
    with pytest.raises(IndexError, match="outside the history"):
        sampling.penalise(logits, history[:3], rows, penalties)
