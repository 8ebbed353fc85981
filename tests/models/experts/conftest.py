from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from tests.support.oracle import Oracle
from tests.support.qwen_moe import build_qwen3_5_moe, build_qwen3_vl_moe
from workbench import LLM

SMALL_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1}
BUILD = {
    # Its middle layer has a plain MLP.
    "qwen3_vl_moe": lambda folder: build_qwen3_vl_moe(folder, experts={"mlp_only_layers": [1]}),
    "qwen3_5_moe": lambda folder: build_qwen3_5_moe(
        folder, vision=SMALL_TOWER, num_hidden_layers=2, linear_value_head_dim=32
    ),
}


@dataclass
class Subject:
    folder: Path
    oracle: Oracle
    llm: LLM


@pytest.fixture(scope="session")
def subject_of(tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def subject(name):
            folder = BUILD[name](tmp_path_factory.mktemp(name))
            llm = stack.enter_context(LLM(folder, device="cpu", max_num_batched_tokens=97))
            return Subject(folder, Oracle(folder), llm)

        yield subject


@pytest.fixture(params=BUILD)
def moe(subject_of, request):
    return subject_of(request.param)


@pytest.fixture
def vl(subject_of):
    return subject_of("qwen3_vl_moe")


@pytest.fixture
def hybrid_moe(subject_of):
    return subject_of("qwen3_5_moe")
