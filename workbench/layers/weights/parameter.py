"""Parameters start on the meta device, so that building a model of any size costs nothing."""

import torch
from torch import nn


class _Typed(nn.Parameter):
    """Its dtype belongs to a format, and does not follow the model's."""


def unloaded(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)


def unloaded_as(dtype: torch.dtype, *shape: int) -> nn.Parameter:
    return _Typed(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False)


def allocate(model: nn.Module, device: torch.device, matrices: torch.dtype, vectors: torch.dtype) -> None:
    """Give every parameter uninitialised memory. Matrices may be narrower than the compute dtype."""
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            fixed = isinstance(old, _Typed) or not old.is_floating_point()
            dtype = old.dtype if fixed else matrices if old.ndim > 1 else vectors
            new = torch.empty(old.shape, dtype=dtype, device=device)
            setattr(module, name, nn.Parameter(new, requires_grad=False))
