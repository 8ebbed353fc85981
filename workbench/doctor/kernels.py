"""Compare the kernels that this machine would use with the reference."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from workbench_kernels import select_ops
from workbench_kernels.selfcheck import check_ops


def check_kernels(device: torch.device) -> Iterator[tuple[str, bool]]:
    """Lines of a report, each with whether all is well."""
    dtypes = [torch.float32]
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
        dtypes = [*[torch.bfloat16] * has_bfloat16, torch.float16, torch.float32]
    for dtype in dtypes:
        yield f"Kernels on {device} in {str(dtype).removeprefix('torch.')}", True
        # With its own check on, selection would swap a wrong kernel for the reference and so hide it.
        ops = select_ops(device, dtype, self_check=False)
        for name, check in check_ops(ops, device, dtype).items():
            choice, verdict = ops.choices[name], "ok" if check.ok else "FAILED"
            detail = choice.reason if choice.backend == "reference" and check.ok else check
            yield f"  {name:<18}{choice.backend:<11}{verdict:<8}{detail}", check.ok
