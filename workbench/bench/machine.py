"""What the machine can do at best: its read bandwidth and its matmul rate."""

from collections.abc import Callable
from time import perf_counter

import torch

from workbench_kernels import Ops


def read_bandwidth(ops: Ops, device: torch.device, dtype: torch.dtype) -> float:
    """Bytes a second over 1 GiB, by the faster of torch's sum and our one-row kernel."""
    block = torch.ones(2**30 // dtype.itemsize // 4096, 4096, dtype=dtype, device=device)
    row = block[:1].clone()
    return block.nbytes / min(_best(block.sum, device), _best(lambda: ops.linear(row, block, None), device))


def matmul_rate(ops: Ops, device: torch.device, dtype: torch.dtype) -> float:
    """Operations a second on square matrices, by the faster of torch's matmul and our kernel."""
    side = 8192 if device.type == "cuda" else 1536
    x, weight = torch.randn(2, side, side, device=device).to(dtype)
    seconds = min(_best(lambda: x @ weight.T, device), _best(lambda: ops.linear(x, weight, None), device))
    return 2 * side**3 / seconds


def _best(work: Callable[[], object], device: torch.device, repeats: int = 6) -> float:
    times = []
    for _ in range(repeats):
        began = perf_counter()
        work()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(perf_counter() - began)
    return min(times)
