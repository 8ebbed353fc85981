"""Move host arrays to the device without making the host wait for it."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    """On a CPU the result may share memory with `values`."""
    array = np.ascontiguousarray(values, dtype=dtype)
    return to_device(torch.from_numpy(array if array.flags.writeable else array.copy()), device)


def to_device(host: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda" and torch.cuda.is_initialized():
        # torch's pinned allocator keeps the buffer until the copy has run.
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)
