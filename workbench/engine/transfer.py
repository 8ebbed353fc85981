"""Move host arrays to the device without making it wait."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    host = torch.from_numpy(np.ascontiguousarray(values, dtype=dtype))
    if device.type == "cuda" and torch.cuda.is_initialized():
        # torch's pinned allocator keeps the buffer until the copy has run.
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)
