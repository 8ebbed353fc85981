"""Windows and Apple's GPUs, as far as they can be pretended on another system."""

import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import workbench as wb
from tests.support.cases import texture
from tests.support.families import BUILDERS
from workbench.layers.weights.parameter import allocate
from workbench.media import MediaOptions
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.loading.loader import build_model, expected_precision, load_ops
from workbench.models.registry import family_of
from workbench.runtime import core

MPS = torch.device("mps")

# Only our own code is denied these. Other packages have already chosen their Unix code, and need them.
_AS_ON_WINDOWS = """
import builtins, importlib, os, pkgutil, signal, socket, sys, types

MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "readline", "resource", "termios", "tty", "uvloop"}
NAMES = {
    os: "fork getegid geteuid getgid getloadavg getpgid getuid killpg mkfifo nice pread register_at_fork "
    "sched_getaffinity sched_setaffinity sched_yield setsid statvfs sysconf uname O_NOFOLLOW O_NONBLOCK",
    signal: "alarm pthread_sigmask setitimer SIGALRM SIGCHLD SIGHUP SIGKILL SIGPIPE SIGQUIT SIGUSR1",
    socket: "AF_UNIX SO_REUSEPORT",
}
trimmed = {
    module.__name__: types.SimpleNamespace(**{k: v for k, v in vars(module).items() if k not in gone.split()})
    for module, gone in NAMES.items()
}
usual = builtins.__import__

def importing(name, globals=None, *args, **options):
    if (globals or {}).get("__name__", "").startswith("workbench"):
        if name in MODULES:
            raise ModuleNotFoundError(f"Windows has no module named {name!r}", name=name)
        if name in trimmed:
            return trimmed[name]
    return usual(name, globals, *args, **options)

builtins.__import__ = importing
import workbench as wb, workbench_kernels
for package in wb, workbench_kernels:
    for found in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        try:
            found.name == "workbench.__main__" or importlib.import_module(found.name)
        except ModuleNotFoundError as error:  # an extra may be absent
            if error.name in MODULES:
                raise
assert not hasattr(sys.modules["workbench.media.resize"].os, "sched_getaffinity")

from tests.support.scenes import find_task
picture, prompt, _ = find_task(3)
with wb.LLM("shapes", device="cpu") as llm:
    result = llm.ask(picture, prompt)
    result.attention()
    llm.sweep(picture, prompt, out=sys.argv[1])
assert result.boxes and wb.load_run(sys.argv[1])[0].text == result.text
"""


def test_every_module_imports_and_a_model_answers_without_what_windows_lacks(tmp_path, pytestconfig):
    command = [sys.executable, "-c", _AS_ON_WINDOWS, tmp_path / "run"]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True, timeout=900)


class Float64Ops(TorchDispatchMode):
    """Collects the ops that give float64, which mps lacks."""

    def __init__(self):
        super().__init__()
        self.found, self.count = set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        made = op(*args, **kwargs or {})
        self.count += 1
        if any(getattr(leaf, "dtype", None) == torch.float64 for leaf in tree_leaves(made)):
            self.found.add(str(op))
        return made


def test_mps_is_used_only_when_asked_for(qwen_folder, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(wb.InputError, match="device='mps', but torch sees no such Apple GPU"):
        wb.LLM(qwen_folder, device="mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert core._choose_device("auto") != MPS == core._choose_device("mps:0")
    with pytest.raises(wb.InputError, match="tensor_parallel_size=2, but device='mps' is one GPU"):
        wb.LLM(qwen_folder, device="mps", tensor_parallel_size=2)


@pytest.mark.parametrize("name", BUILDERS)
def test_the_tower_and_head_run_on_mps_ops_without_float64(name, tmp_path):
    """This torch cannot fake an mps tensor. The meta device, too, is neither a CPU nor a card."""
    family = family_of(Checkpoint.find(BUILDERS[name](tmp_path)))
    model, visual = build_model(family, (), None), family.fit_image(texture(150, 100), MediaOptions())
    dtype = expected_precision(family.checkpoint, None, MPS).compute
    ops = load_ops(model, dtype, MPS, "auto")
    assert {choice.backend for choice in ops.choices.values()} == {"reference"}
    with Float64Ops() as watch, torch.no_grad():
        allocate(model, torch.device("meta"), dtype, dtype)
        [features] = model.visual.encode_many([visual], ops, dtype)
        logits = model.logits(features[:, : family.spec.width], ops)
    assert (logits.device.type, logits.dtype, watch.found) == ("meta", torch.float32, set())


def test_the_engine_makes_no_float64_on_the_reference_ops(qwen_folder):
    with wb.LLM(qwen_folder, device="cpu", dtype="bfloat16", kernels="reference") as llm:
        watch, stack = Float64Ops(), ExitStack()
        # A dispatch mode holds in one thread, and only the engine's touches the device.
        llm._runtime.engine.call(lambda _: stack.enter_context(watch))
        sampling = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 2}
        result = llm.ask(texture(112, 112), "What is this?", max_tokens=3, ignore_eos=True, **sampling)
        result.attention(), result.lens(), result.patch_attention((10, 10)), result.score("red")
        result.but(wb.knockout("picture"), wb.steer("resid_post", torch.ones(128, dtype=torch.float64), 0))
        llm._runtime.engine.call(lambda _: stack.close())
    assert watch.count > 1000 and watch.found == set()
