"""Record the kernels that a function launches, and run them again with no Python between them."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from workbench_kernels.cpu.launch import Launches

_ALLOCATIONS = (torch.ops.aten.new_empty.default, torch.ops.aten.empty_like.default)
# A dispatch mode saves and restores flags of the whole process, so two must not overlap.
_RECORDING = threading.Lock()


class _Watch(TorchDispatchMode):
    """Keeps what is allocated, and notes any op that torch computes, since a replay would leave it out."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[Tensor] = []
        self.foreign: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it takes a second or two, to import it

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function in _ALLOCATIONS:
            self.kept.append(result)
        elif not function.is_view:
            self.foreign = self.foreign or str(function)
        return result


class Tape:
    """One call of `function`. A replay reads the same tensors, which must be held, and fills `output`."""

    def __init__(self, function: Callable[[], Tensor]) -> None:
        self._launches, watch = Launches(), _Watch()
        with _RECORDING, self._launches.recording(), watch:
            self.output = function()
        self._kept = watch.kept
        self.obstacle = watch.foreign and f"torch computes {watch.foreign} between the kernels"

    def replay(self) -> Tensor:
        if self.obstacle:
            raise RuntimeError(f"This tape cannot be replayed: {self.obstacle}.")
        self._launches()
        return self.output
