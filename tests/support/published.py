"""The makers' metadata files, which this repository cannot hold.

They are read from ../shared/checkpoints/published, or from the folder that WORKBENCH_PUBLISHED names. It has
qwen.tiktoken and a folder per release, each with the release's JSON files and a tensor_names.txt. Tests that
need it skip without it. The tests of 4-bit stand-ins also run make_standin.py, from the folder above it.
"""

import os
from pathlib import Path

import pytest

_GIVEN = os.environ.get("WORKBENCH_PUBLISHED")
PUBLISHED = Path(_GIVEN or Path(__file__).parents[3] / "shared/checkpoints/published")
NO_PUBLISHED = "the makers' files are not in ../shared: set WORKBENCH_PUBLISHED"
# A folder that was named but is missing is a mistake, so then the tests run and fail.
needs_published = pytest.mark.skipif(not _GIVEN and not PUBLISHED.is_dir(), reason=NO_PUBLISHED)
