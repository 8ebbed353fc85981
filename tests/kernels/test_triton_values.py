"""Every Triton kernel against the reference: in the interpreter, and with `-m gpu` on a card."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.kernels.triton_cases import CASES, run_case
from workbench_kernels import select_ops

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]
DTYPES = ["float32", "float16", "bfloat16"]


def interpret(*arguments):
    env = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), *sys.path])
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)


@cache
def interpreter_run(dtype):
    return interpret("-m", "tests.kernels.triton_interpreter", dtype)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_in_the_interpreter(dtype, name):
    process = interpreter_run(dtype)
    assert process.returncode == 0, process.stderr
    failure = json.loads(process.stdout)[name]
    assert failure is None, failure


def test_the_interpreter_refuses_bfloat16():
    assert (
        "ValueError: Triton's interpreter multiplies bfloat16 wrongly" in interpreter_run("bfloat16").stderr
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_on_a_card(dtype, name):
    # With no self-check, the reference cannot stand in for a faulty kernel.
    device, dtype = torch.device("cuda", 0), getattr(torch, dtype)
    run_case(name, select_ops(device, dtype, "triton", self_check=False), device, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_on_a_card_that_is_not_the_current_one(dtype):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    device, dtype = torch.device("cuda", 1), getattr(torch, dtype)
    run_case("self_check_passes", select_ops(device, dtype, "triton", self_check=False), device, dtype)
    assert torch.cuda.current_device() == 0
