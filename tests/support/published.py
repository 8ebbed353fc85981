"""The makers' metadata files, which this repository cannot hold.

WORKBENCH_PUBLISHED names a folder with qwen.tiktoken and a folder per release, each with the release's JSON
files and a tensor_names.txt. Tests that need it skip without it. The tests of 4-bit stand-ins also run
make_standin.py, from the folder above it.
"""

import os
from pathlib import Path

import pytest

_GIVEN = os.environ.get("WORKBENCH_PUBLISHED")
PUBLISHED = Path(_GIVEN) if _GIVEN else None
needs_published = pytest.mark.skipif(PUBLISHED is None, reason="set WORKBENCH_PUBLISHED")
