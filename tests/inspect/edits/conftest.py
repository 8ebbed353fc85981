import pytest

from tests.inspect.edits.test_edits import QUESTION, SETTINGS, noise


@pytest.fixture(scope="module")
def pair(qwen):
    """A result, and a donor that saw another picture."""
    return [qwen.ask(noise(seed), QUESTION, **SETTINGS) for seed in (0, 1)]
