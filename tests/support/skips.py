"""A pytest plugin for CI: a skip fails unless its reason is listed here.

Otherwise a missing package would switch tests off and leave the run green.
"""

import pytest

from tests.support.published import NO_PUBLISHED

ALLOWED = (
    # The machine
    "needs a CUDA card",
    "needs two cards",
    "this card lacks bfloat16",
    "flash attention needs compute capability 8.0",
    "could not import 'flash_attn'",
    "runs x86 code",
    # What no package supplies
    NO_PUBLISHED,
    "the COCO photos are not in ../shared",
    "transformers lacks this family",
    # What CI does not install: llama.cpp has to be compiled, and the panel's other tests use Chromium
    "could not import 'gguf'",
    "could not import 'llama_cpp'",
    "Firefox is not on PATH",
)


def _fail_if_unexpected(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith(ALLOWED):
            report.outcome = "failed"
            report.longrepr = (
                f"Skipped in CI: {reason}. Install what is missing, or allow it in tests/support/skips.py."
            )
    return report


# Reports are changed where they are made, so that xdist's workers send them on as failures.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_unexpected((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_unexpected((yield))
