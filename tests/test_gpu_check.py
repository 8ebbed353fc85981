"""`make gpu-check`: its rehearsal on the CPU, and what it does when a check fails, crashes or hangs."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.published import PUBLISHED, needs_published
from workbench import InputError
from workbench.cli import main
from workbench.doctor import fit, gpu
from workbench.doctor.processes import Check, Outcome, run_checks
from workbench.doctor.report import Report

ROOT, GIB = Path(__file__).parents[1], 2**30
HIDDEN = [
    *("av", "pillow_heif", "decord", "qwen_vl_utils", "torchvision", "numba", "llvmlite", "pandas"),
    *("matplotlib", "openai", "fastapi", "prometheus_client", "gradio", "ray", "IPython", "nbformat"),
    *("hypothesis", "xdist"),
]


@pytest.fixture
def bare(tmp_path):
    """The environment of a Python that cannot import those packages, so skips are expected."""
    hide = f"import sys\nsys.modules.update(dict.fromkeys({HIDDEN}))"
    (tmp_path / "sitecustomize.py").write_text(hide)
    return os.environ | {"CI": "", "PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def results_in(report):
    return dict(re.findall(r"(?m)^\| (.+?) \| (.+?) \| \d+ \|", report.partition("\n## ")[0]))


def python(name, source, **options):
    return Check(name, [sys.executable, "-u", "-c", source], **options)


def test_the_rehearsal_passes_with_the_extras_hidden(bare, tmp_path):
    out = tmp_path / "report.md"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--rehearse --minutes 20 --out {out}"]
    done = subprocess.run(command, cwd=ROOT, env=bare, capture_output=True, text=True)
    assert out.exists(), done.stderr
    report = out.read_text()
    assert done.returncode == 0, report
    assert results_in(report) == {
        "answer": "passed",
        "verify": "passed",
        "kernels": "passed",
        "tests/gpu, part 1 of 2": "passed",
        "tests/gpu, part 2 of 2": "passed",
        "bench tiny": "passed",
    }
    assert sum(map(int, re.findall(r"\| (\d+) passed", report))) >= 20
    for text in (
        "rehearsal",
        "shapes on cpu",
        "peak is on the shape",
        "Agrees with transformers",
        torch.__version__.partition("+")[0],
    ):
        assert text in report


def test_the_gpu_marker_collects_with_the_extras_hidden(bare):
    command = [sys.executable, "-m", "pytest", "-m", "gpu", "--collect-only", "-q"]
    done = subprocess.run(command, cwd=ROOT, env=bare, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "deselected" not in done.stdout and done.stdout.count("::") >= 341


def test_no_gpu_test_lies_outside_its_folder():
    marked = [
        path for path in ROOT.glob("tests/**/*.py") if re.search(r"mark\.gpu\b", path.read_text("utf-8"))
    ]
    assert {path.parent.name for path in marked} == {"gpu"}


def test_it_goes_on_past_a_failure_a_crash_and_a_hang(tmp_path, monkeypatch):
    out, deaf = (
        tmp_path / "report.md",
        "import signal, time; signal.signal(2, signal.SIG_IGN); time.sleep(600)",
    )
    hang = f"import subprocess, sys; print(subprocess.Popen([sys.executable, '-c', {deaf!r}]).pid); {deaf}"
    checks = [
        python("fails", "raise ValueError('wrong ``` box')"),
        python("crashes", "import os; os.kill(os.getpid(), 9)"),
        python("hangs", hang, patience=3),
    ]
    monkeypatch.setattr(gpu, "_correctness", lambda *_: checks)
    last = python("reads the report", f"assert '| hangs | FAILED |' in open({str(out)!r}).read()")
    monkeypatch.setattr(gpu, "_benchmark", lambda *_: last)
    assert main(["doctor", "--gpu", "--rehearse", "--out", str(out)]) == 1
    report = out.read_text()
    assert list(results_in(report).values()) == ["FAILED", "FAILED", "FAILED", "passed"]
    assert "ValueError: wrong ``` box\n````" in report and "crashed: Killed" in report
    assert "hung: no output for 3 s" in report
    child = int(re.search(r"## hangs: FAILED\s+```text\n(\d+)", report)[1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("value", "status"), [(True, "unfinished"), (False, "FAILED")])
def test_what_the_time_cuts_off_is_said_and_hides_no_failure(tmp_path, monkeypatch, value, status):
    reached = tmp_path / "reached"
    (tmp_path / "test_slow.py").write_text(
        f"import time\ndef test_first(): assert {value}\n"
        f"def test_slow(): open({str(reached)!r}, 'w').close(); time.sleep(600)\ndef test_last(): pass\n"
    )
    slow = Check("tests", [sys.executable, "-m", "pytest", "-v", str(tmp_path)], is_pytest=True)
    monkeypatch.setattr("workbench.doctor.processes.time", Clock(reached))
    env = os.environ | {"PYTHONUNBUFFERED": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    outcomes = {o.check.name: o for o in run_checks([slow, python("later", "")], 1, 5, tmp_path, env)}
    assert outcomes["later"].status == "not run" and "no time" in outcomes["later"].note
    assert outcomes["tests"].status == status and "2 not finished; out of time" in outcomes["tests"].note


class Clock:
    """Stands still until a file exists, and then runs from 10."""

    sleep = staticmethod(time.sleep)

    def __init__(self, file):
        self.file = file

    def monotonic(self):
        return 10 + time.time() - self.file.stat().st_mtime if self.file.exists() else 0


@pytest.mark.parametrize(
    ("statuses", "ok", "verdict"),
    [
        (["passed", "passed"], True, "All 2 checks passed"),
        (["passed", "unfinished"], True, "Incomplete"),
        (["unfinished", "not run"], False, "Incomplete"),
        (["passed", "FAILED"], False, "FAILED"),
    ],
)
def test_the_verdict(statuses, ok, verdict):
    checks = [Check("first", [], required=True), Check("second", [])]
    outcomes = {
        c.name: Outcome(c, status, output="x" * 99_999 + "end") for c, status in zip(checks, statuses)
    }
    report = Report("", checks, [], outcomes)
    assert report.ok is ok and report.verdict().startswith(verdict)
    assert len(str(report)) < 65_536 and str(report).count("xend") == 2


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--gpu"], 1, "Nothing was checked.*sees no CUDA card.*--rehearse"),
        (["--rehearse"], 2, "add --gpu"),
        (["--gpu", "--minutes", "0"], 2, "--minutes"),
        (["--gpu", "--verify", "shapes"], 2, "command of its own"),
    ],
)
def test_refusals(arguments, code, message, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["doctor", *arguments]) == code
    assert re.search(message, capsys.readouterr().err)


def pretend_card(monkeypatch, gib, capability):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda *_: "A card")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    monkeypatch.setattr(fit, "free_memory", lambda _: (int(gib * GIB),) * 2)


@pytest.mark.parametrize(
    ("gib", "capability", "model", "shapes", "note"),
    [
        (79, (9, 0), "7B-Instruct", ["2b", "7b"], ""),
        (14.5, (7, 5), "7B-Instruct-AWQ", ["2b", "7b-awq"], "its 4-bit shape is benchmarked instead"),
        (6, (8, 6), "2B-Instruct", ["2b"], "it is not benchmarked"),
    ],
)
def test_the_model_and_the_shapes_suit_the_card(monkeypatch, gib, capability, model, shapes, note):
    pretend_card(monkeypatch, gib, capability)
    found = fit.which_models_fit()
    assert found.suggested == f"Qwen/Qwen2-VL-{model}"
    assert ("float16" in found.card) == (capability < (8, 0))
    chosen, notes = gpu._choose_shapes()
    assert chosen == [f"qwen2-vl-{shape}" for shape in shapes]
    assert [note in line for line in notes] == [True] * bool(note)


def test_a_full_card_gets_no_suggestion(monkeypatch):
    pretend_card(monkeypatch, 1, (7, 5))
    found = fit.which_models_fit("shapes")
    assert [estimate.model for estimate in found.estimates if estimate.fits] == ["shapes"]
    with pytest.raises(InputError, match="No Qwen2-VL fits"):
        _ = found.suggested


@needs_published
@pytest.mark.parametrize("release", ["2B-Instruct", "2B-Instruct-AWQ", "7B-Instruct"])
def test_the_built_in_sizes_are_the_published_ones(release):
    *built_in, published = fit.which_models_fit(PUBLISHED / f"Qwen2-VL-{release}").estimates
    assert {e.model: e.need for e in built_in}[f"Qwen/Qwen2-VL-{release}"] == published.need
