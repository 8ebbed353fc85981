import pytest

from tests.media.conftest import awkward  # noqa: F401
from workbench import LLM


@pytest.fixture
def llm(qwen_folder):
    """An engine of the test's own, with cold caches, which it may break."""
    with LLM(qwen_folder, device="cpu") as fresh:
        yield fresh
