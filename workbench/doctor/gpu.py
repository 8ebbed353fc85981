"""`make gpu-check`: which checks run on a card, in what order, and for how long."""

import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
import torch

from workbench.doctor.environment import describe
from workbench.doctor.fit import which_models_fit
from workbench.doctor.processes import GRACE, Check, run_checks
from workbench.doctor.report import Report
from workbench.engine.memory.capacity import free_memory
from workbench.errors import EngineError, InputError

_CLONE = Path(__file__).resolve().parents[2]
_GIB = 2**30
# By what part of the time each stage must end: the correctness checks, and the two benchmarks.
# A stage that ends early leaves its time to the next.
_ENDS = (0.5, 0.8, 1.0)
# Seconds kept back for Python's start, for stopping the last check, and for deleting its weights.
_MARGIN = 10 + GRACE


def gpu_check(out: Path, minutes: float, rehearse: bool) -> bool:
    """Run every check, rewriting the report at `out` after each. A rehearsal runs them on the CPU."""
    started = time.monotonic()
    _require_a_card_and_a_clone(rehearse)
    device = "cpu" if rehearse else "cuda"
    workers = 2 if rehearse else _count_workers()
    shapes, notes = (["tiny"], [_REHEARSAL]) if rehearse else _choose_shapes()
    stages = [_correctness(device, workers), *([_benchmark(shape, device)] for shape in shapes)]
    report = Report(describe(), [check for stage in stages for check in stage], notes)
    out.write_text(str(report), encoding="utf-8")
    print(report.environment, *notes, f"Running for at most {minutes:g} minutes.", sep="\n\n", flush=True)

    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        for stage, end in zip(stages, [*_ENDS[: len(stages) - 1], 1.0]):
            deadline = started + end * (60 * minutes - _MARGIN)
            env = _environment(scratch, min(workers, len(stage)))
            with closing(run_checks(stage, workers, deadline, Path(scratch), env)) as outcomes:
                for outcome in outcomes:
                    name = outcome.check.name
                    report.outcomes[name] = outcome
                    out.write_text(str(report), encoding="utf-8")
                    print(
                        f"{name:<32}{outcome.status:<11}{outcome.seconds:4.0f} s  {outcome.note}", flush=True
                    )
    print(f"\n{report.verdict()}\nThe report, to paste into a bug report: {out}")
    return report.ok


_REHEARSAL = "This is a rehearsal on the CPU. It shows that the checks run, and nothing about a card."


def _require_a_card_and_a_clone(rehearse: bool) -> None:
    if os.name != "posix":
        raise InputError("The GPU check needs Linux, as Triton does: on Windows, run it in WSL.")
    if not (_CLONE / "tests" / "gpu").is_dir():
        raise InputError("The GPU tests are not installed with the package: run `make gpu-check` in a clone.")
    if not rehearse and not torch.cuda.is_available():
        cause = (
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES; on Colab, choose a GPU runtime"
            if torch.version.cuda
            else "This torch was built without CUDA, so install a CUDA build"
        )
        raise EngineError(
            f"Nothing was checked: torch {torch.__version__} in {sys.executable} sees no CUDA card. {cause}. "
            "`make gpu-check ARGS=--rehearse` runs the same steps on the CPU."
        )


def _count_workers() -> int:
    """Most of the time goes into compiling kernels, on one core for each process."""
    card, _ = free_memory(torch.device("cuda", 0))
    memory = psutil.virtual_memory().available
    return max(1, min(8, len(os.sched_getaffinity(0)), memory // (3 * _GIB), card // (6 * _GIB)))


def _choose_shapes() -> tuple[list[str], list[str]]:
    """Each size in 16 bits if that fits, or else in 4, with a note on whatever was replaced or left out."""
    fit = which_models_fit()
    estimates = {estimate.shape: estimate for estimate in fit.estimates}
    shapes, notes = [], []
    for size in "qwen2-vl-2b", "qwen2-vl-7b":
        chosen = next((shape for shape in (size, f"{size}-awq") if estimates[shape].fits), None)
        shapes += [chosen] if chosen else []
        if chosen != size:
            instead = "its 4-bit shape is benchmarked instead" if chosen else "it is not benchmarked"
            notes.append(
                f"{size} needs {estimates[size].need / _GIB:.1f} GiB in 16 bits and the card has "
                f"{fit.room / _GIB:.1f} GiB to give, so {instead}."
            )
    return shapes, notes


def _correctness(device: str, workers: int) -> list[Check]:
    step = [sys.executable, "-m", "workbench.doctor.steps"]
    checks = [Check(name, [*step, name, device], required=True) for name in ("answer", "verify", "kernels")]
    pytest = [sys.executable, "-m", "pytest", str(_CLONE / "tests" / "gpu"), "-v", "-rsfE", "--tb=short"]
    pytest += ["--no-header", "--color=no", "--disable-warnings", "-p", "no:cacheprovider"]
    pytest += ["--rehearse"] if device == "cpu" else []
    for part in range(1, workers + 1):
        command = [*pytest, f"--shard={part}/{workers}"]
        checks.append(Check(f"tests/gpu, part {part} of {workers}", command, is_pytest=True))
    return checks


def _benchmark(shape: str, device: str) -> Check:
    command = [sys.executable, "-m", "workbench", "bench", "--shape", shape, "--quick", "--device", device]
    command += ["--batches", "1", "8", "--steps", "2"] if device == "cpu" else []
    # It is silent while it writes and loads the weights.
    return Check(f"bench {shape}", command, patience=180)


def _environment(scratch: str, processes: int) -> dict[str, str]:
    paths = [str(_CLONE), str(_CLONE / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTEST_ADDOPTS": "",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TMPDIR": scratch,  # a benchmark that is killed cannot delete its weights
    }
    if processes > 1:
        env["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // processes))
    return env
