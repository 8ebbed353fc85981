import os
from pathlib import Path

import pytest
import torch

from tests.support import checkpoints, skips
from tests.support.oracle import Oracle
from workbench import LLM

SCHEDULING = (os.sched_getscheduler(0), os.sched_getparam(0)) if hasattr(os, "sched_getscheduler") else None


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="run each test of tests/gpu once, on the CPU")
    parser.addoption("--shard", default="1/1", metavar="K/N", help="run the Kth of N parts of tests/gpu")


def pytest_configure(config):
    if os.environ.get("CI"):
        config.pluginmanager.register(skips)


def pytest_ignore_collect(collection_path, config):
    """`pytest -m gpu` imports no other tests, since a machine with a card may lack their extras."""
    here = Path(__file__).parent
    if config.option.markexpr == "gpu" and collection_path.parent == here and collection_path.name != "gpu":
        return True
    return None


@pytest.fixture(autouse=True)
def _scheduling_is_left_alone():
    """Later threads and processes would inherit a real-time policy, and two busy ones freeze two cores."""
    yield
    if SCHEDULING and os.sched_getscheduler(0) != SCHEDULING[0]:
        os.sched_setscheduler(0, *SCHEDULING)
        pytest.fail("This test, or a fixture of it, changed the main thread's scheduling policy.")


@pytest.fixture
def restore_threads():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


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
