"""Record the launches that the Triton wrappers make, and compile them for a card that is not there."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from workbench_kernels.triton import launch


@dataclass
class Launch:
    kernel: triton.JITFunction
    grid: tuple
    args: tuple
    options: dict

    def specialise(self, capability):
        """The source and options that Triton's own binder derives from these arguments."""
        backend = make_backend(GPUTarget("cuda", capability, 32))
        bind = create_function_from_signature(self.kernel.signature, self.kernel.params, backend)
        bound = bind(*self.args, **self.options)
        options, signature, constants, attributes = self.kernel._pack_args(
            backend, dict(self.options), *bound
        )
        return ASTSource(self.kernel, signature, constants, attributes), options

    def signature(self):
        """Equal for launches that share a binary."""
        source, options = self.specialise(80)
        return source.hash(), options.num_warps, options.num_stages, options.maxnreg

    def compile(self, capability):
        source, options = self.specialise(capability)
        return triton.compile(source, GPUTarget("cuda", capability, 32), options.__dict__)


@contextmanager
def recorded_launches():
    """Collect launches in place of running them, so that the ops accept meta and fake tensors."""
    launches = []

    def record(kernel, grid, *args, **options):
        devices = {arg.device for arg in args if isinstance(arg, torch.Tensor)}
        assert len(devices) == 1, f"{kernel.__name__} was given tensors on {devices}"
        launches.append(Launch(kernel, grid, args, options))

    with mock.patch.object(launch, "run", record):
        yield launches


@contextmanager
def card(capability):
    """Make `select_ops` choose the Triton kernels for a card of this compute capability, such as 75."""
    with mock.patch("workbench_kernels.triton.card_capability", return_value=divmod(capability, 10)):
        yield


def cuobjdump(compiled, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def resources(compiled):
    """cuobjdump's counts per thread. Spilled registers show as STACK or LOCAL bytes."""
    report = cuobjdump(compiled, "-res-usage")
    return {name: int(count) for name, count in re.findall(r"\b(REG|STACK|LOCAL|SHARED):(\d+)", report)}


def loop_instructions(compiled):
    """The machine instructions of a kernel's one loop, which ends in its one backward branch."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", cuobjdump(compiled, "-sass"))
    code = {int(address, 16): text for address, text in lines}
    jumps = {at: re.search(r"\bBRA\b.*0x([0-9a-f]+)", text) for at, text in code.items()}
    [(start, stop)] = [(int(jump[1], 16), at) for at, jump in jumps.items() if jump and int(jump[1], 16) < at]
    return [text for at, text in code.items() if start <= at <= stop]
