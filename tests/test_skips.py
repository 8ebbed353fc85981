"""In CI an unexpected skip fails, also when a worker of xdist meets it."""

import os
import subprocess
import sys
from pathlib import Path

TESTS = """
import pytest
def test_allowed(): pytest.skip("needs a CUDA card")
def test_unexpected(): pytest.skip("too slow")
@pytest.mark.skip(reason="later")
def test_marked(): pass
@pytest.mark.xfail
def test_known_fault(): assert False
"""


def test_only_listed_reasons_may_skip(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_whole.py").write_text("import pytest\npytest.importorskip('not_installed')")
    command = [sys.executable, "-m", "pytest", "-q", "-n", "1", "-p", "tests.support.skips"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "1 failed, 1 skipped, 1 xfailed, 2 errors" in done.stdout
    for reason in "too slow", "later", "could not import 'not_installed'":
        assert f"Skipped in CI: {reason}" in done.stdout
