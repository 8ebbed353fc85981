"""How a module tells the loader which checkpoint tensors it wants, and where each one goes."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class WeightLoader:
    shape: tuple[int, ...]  # as stored
    fill: Callable[[Tensor], object]  # gets the stored tensor, memory-mapped where the format allows


class Loadable(nn.Module):
    """A module whose parameters are not stored one to one under its own name."""

    def weight_loaders(self, path: str) -> dict[str, WeightLoader]:
        """The loaders for this module's own parameters, given its dotted path in the model."""
        raise NotImplementedError


def weight_loaders_of(model: nn.Module) -> dict[str, WeightLoader]:
    found: dict[str, WeightLoader] = {}
    for path, module in model.named_modules():
        if isinstance(module, Loadable):
            found |= module.weight_loaders(path)
            continue
        for name, parameter in module.named_parameters(path, recurse=False):
            found[name] = WeightLoader(tuple(parameter.shape), parameter.copy_)
    return found
