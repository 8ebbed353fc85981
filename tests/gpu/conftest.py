"""These tests need no extra, no Numba, no network and no downloaded model.

A test that takes the `device` fixture also runs on the CPU under --rehearse, which finds its typos.
"""

from pathlib import Path

import pytest
import torch

from workbench import LLM

# Time may run out, so the tests of whole answers come first, and the many kernel cases last.
FIRST, LAST = ["test_answers", "test_graphs", "test_models"], ["test_kernels"]


def importance(item):
    name = item.path.stem
    return FIRST.index(name) if name in FIRST else len(FIRST) + (name in LAST)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    ours = sorted((item for item in items if item.path.parent == Path(__file__).parent), key=importance)
    chosen, rehearse = ours, config.getoption("--rehearse")
    if rehearse:
        chosen = [item for item in ours if "device" in item.fixturenames]
        firsts = {item.function: item for item in reversed(chosen)}
        chosen = [item for item in chosen if firsts[item.function] is item]
    part, parts = map(int, config.getoption("--shard").split("/"))
    chosen = chosen[part - 1 :: parts]
    if not rehearse and not torch.cuda.is_available():
        for item in chosen:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA card"))
    config.hook.pytest_deselected(items=list(set(ours) - set(chosen)))
    items[:] = [item for item in items if item.path.parent != Path(__file__).parent] + chosen


@pytest.fixture(scope="session")
def device(pytestconfig):
    return "cpu" if pytestconfig.getoption("--rehearse") else "cuda"


@pytest.fixture(autouse=True)
def _fit_the_card(request):
    """Skip bfloat16 where the card lacks it, and leave the memory to the tests in other processes."""
    values = request.node.callspec.params.values() if hasattr(request.node, "callspec") else ()
    bfloat16 = any(str(value) in ("bfloat16", "torch.bfloat16") for value in values)
    if bfloat16 and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card lacks bfloat16")
    yield
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def qwen(qwen_folder):
    """On the CPU's reference ops, which take no time to compile."""
    with LLM(qwen_folder, device="cpu", kernels="reference") as llm:
        yield llm
