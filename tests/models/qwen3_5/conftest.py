from functools import cache

import pytest

from tests.support.agreement import STEPS
from tests.support.cases import CASES
from tests.support.oracle import Oracle
from tests.support.qwen3_5 import build_qwen3_5
from workbench import LLM


@pytest.fixture(scope="session")
def hybrid_folder(tmp_path_factory):
    return build_qwen3_5(tmp_path_factory.mktemp("qwen3_5"))


@pytest.fixture(scope="session")
def hybrid_oracle(hybrid_folder):
    return Oracle(hybrid_folder)


@pytest.fixture(scope="session")
def hybrid_case(hybrid_oracle, tmp_path_factory):
    """A case's messages, and transformers' answer to them."""

    @cache
    def case(name):
        messages = CASES[name](tmp_path_factory.mktemp(name))
        return messages, hybrid_oracle.generate(messages, STEPS)

    return case


@pytest.fixture(scope="module")
def hybrid(hybrid_folder):
    with LLM(hybrid_folder, device="cpu") as llm:
        yield llm
