"""Compare the kernels that this machine would use with the reference."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from workbench_kernels import select_ops
from workbench_kernels.selfcheck import check_ops


def check_kernels() -> Iterator[tuple[str, bool]]:
    """Lines of a report, each with whether all is well."""
    targets = [(torch.device("cpu"), torch.float32)]
    if torch.cuda.is_available():
        targets += [
            (torch.device("cuda", 0), dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)
        ]
    for device, dtype in targets:
        yield f"Kernels on {device} in {str(dtype).removeprefix('torch.')}", True
        # With its own check on, selection would swap a wrong kernel for the reference and so hide it.
        ops = select_ops(device, dtype, self_check=False)
        for name, check in check_ops(ops, device, dtype).items():
            choice, verdict = ops.choices[name], "ok" if check.ok else "FAILED"
            detail = choice.reason if choice.backend == "reference" and check.ok else check
            yield f"  {name:<18}{choice.backend:<11}{verdict:<8}{detail}", check.ok
