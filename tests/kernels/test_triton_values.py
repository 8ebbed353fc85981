"""Every Triton kernel against the reference, in the interpreter. tests/gpu runs the same cases on a card."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from tests.kernels.triton_cases import interpreter_cases

pytest.importorskip("triton")

ROOT = Path(__file__).parents[2]


def interpret(*arguments):
    env = os.environ | {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "kernels"), *sys.path])
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)


@cache
def interpreter_run(dtype):
    return interpret("-m", "tests.kernels.triton_interpreter", dtype)


@pytest.mark.parametrize(
    ("dtype", "capability", "name"),
    [(dtype, *case) for dtype in ("float32", "float16") for case in interpreter_cases(dtype)],
)
def test_in_the_interpreter(dtype, capability, name):
    process = interpreter_run(dtype)
    assert process.returncode == 0, process.stderr
    failure = json.loads(process.stdout)[f"{capability}-{name}"]
    assert failure is None, failure


def test_the_interpreter_refuses_bfloat16():
    assert (
        "ValueError: Triton's interpreter multiplies bfloat16 wrongly" in interpreter_run("bfloat16").stderr
    )
