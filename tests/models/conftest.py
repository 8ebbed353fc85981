from contextlib import ExitStack
from functools import cache

import pytest

from tests.support.families import BUILDERS
from workbench import LLM


@pytest.fixture(scope="module")
def tiny_llm(tmp_path_factory):
    """Loads a family's tiny checkpoint, once a module."""
    with ExitStack() as stack:
        yield cache(
            lambda name: stack.enter_context(LLM(BUILDERS[name](tmp_path_factory.mktemp(name)), device="cpu"))
        )
