"""Parameters start on the meta device, so that building a model of any size costs nothing."""

import torch
from torch import nn


def unloaded(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


def allocate(model: nn.Module, device: torch.device, matrices: torch.dtype, vectors: torch.dtype) -> None:
    """Give every parameter uninitialised memory. Matrices may be narrower than the compute dtype."""
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            dtype = (matrices if old.ndim > 1 else vectors) if old.is_floating_point() else old.dtype
            new = torch.empty(old.shape, dtype=dtype, device=device)
            setattr(module, name, nn.Parameter(new, requires_grad=False))
