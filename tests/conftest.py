import os

import pytest
import torch

from tests.support import checkpoints
from tests.support.oracle import Oracle
from workbench import LLM

SCHEDULING = (os.sched_getscheduler(0), os.sched_getparam(0)) if hasattr(os, "sched_getscheduler") else None


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA card"))


@pytest.fixture(autouse=True)
def _scheduling_is_left_alone():
    """Later threads and processes would inherit a real-time policy, and two busy ones freeze two cores."""
    yield
    if SCHEDULING and os.sched_getscheduler(0) != SCHEDULING[0]:
        os.sched_setscheduler(0, *SCHEDULING)
        pytest.fail("This test, or a fixture of it, changed the main thread's scheduling policy.")


@pytest.fixture(scope="session")
def qwen_folder(tmp_path_factory):
    return checkpoints.build_qwen2_vl(tmp_path_factory.mktemp("qwen2-vl"))


@pytest.fixture(scope="session")
def idefics_folder(tmp_path_factory):
    return checkpoints.build_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="session")
def qwen_oracle(qwen_folder):
    return Oracle(qwen_folder)


@pytest.fixture(scope="session")
def qwen(qwen_folder):
    """A tiny Qwen2-VL with random weights."""
    with LLM(qwen_folder, device="cpu") as llm:
        yield llm


@pytest.fixture(scope="session")
def shapes():
    with LLM("shapes", device="cpu") as llm:
        yield llm


@pytest.fixture(scope="session")
def smolvlm():
    """Tests that use it are marked `hub`."""
    with LLM("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu") as llm:
        yield llm
