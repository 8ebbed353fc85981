"""The collectives of one engine's ranks.

The group is an object of its own, not torch.distributed's default, so a process can hold several engines and
the user's own group beside them.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from workbench.errors import InputError
from workbench.layers.weights.shard_range import ShardRange

_CONNECT_TIMEOUT = timedelta(seconds=60)
# Rank 0 waits only for arithmetic. A worker may be waiting for a user's hook that has stopped in a debugger.
_LEAD_TIMEOUT, _WORKER_TIMEOUT = timedelta(minutes=10), timedelta(days=7)
_NCCL_DEFAULTS = {
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",  # on a fault, abort the group and spare the process
}
# torch has no public way to give a group of one's own a timeout, or to keep gloo on the loopback address.
_PRIVATE_NAMES = {
    "gloo": ("ProcessGroupGloo._Options._devices", "ProcessGroupGloo._Options._timeout"),
    "nccl": ("ProcessGroupNCCL.Options._timeout",),
}


class LostContactError(RuntimeError):
    """Another rank has gone, or has not answered in time."""


def check_backend(device: torch.device) -> None:
    name = "nccl" if device.type == "cuda" else "gloo"
    if os.name != "posix" or not dist.is_available() or not getattr(dist, f"is_{name}_available")():
        raise InputError(f"Several ranks need Linux or macOS, and a torch built with {name}: use one rank.")
    for private in _PRIVATE_NAMES[name]:
        try:
            attrgetter(private)(dist)
        except AttributeError as error:
            raise InputError(
                f"Several ranks need torch.distributed.{private}, which torch {torch.__version__} lacks. "
                "Run pip install . in the clone for a version that has it, or use one rank."
            ) from error


class Group:
    """Every rank makes the same calls in the same order. Making a group waits for all of them."""

    def __init__(self, store_path: str, rank: int, size: int, device: torch.device) -> None:
        store = dist.FileStore(store_path)
        store.set_timeout(_CONNECT_TIMEOUT)
        self._timeout = _WORKER_TIMEOUT if rank else _LEAD_TIMEOUT
        self._on_cards = device.type == "cuda"
        self._backend: Any
        if self._on_cards:
            # NCCL reads its settings, and connects, at the first collective.
            with _environment_defaults(_NCCL_DEFAULTS), torch.cuda.device(device):
                nccl = dist.ProcessGroupNCCL.Options()
                nccl._timeout = self._timeout
                self._backend = dist.ProcessGroupNCCL(store, rank, size, nccl)
                self.sum(torch.zeros(1, device=device)).item()
        else:
            gloo: Any = dist.ProcessGroupGloo
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname="127.0.0.1")]
            options._timeout = _CONNECT_TIMEOUT
            self._backend = gloo(store, rank, size, options)

    def sum(self, x: Tensor) -> Tensor:
        """In place. x is contiguous."""
        return self._run(self._backend.allreduce, x, dist.AllreduceOptions())

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite x, which is contiguous, with rank 0's."""
        options = dist.BroadcastOptions()
        options.rootRank = options.rootTensor = 0
        return self._run(self._backend.broadcast, x, options)

    def gather(self, x: Tensor, part: ShardRange, contributes: bool = True) -> Tensor:
        """The whole of axis 1, of which x is this rank's `part`. Only one copy of a part may contribute.

        A sum over zeros is exact, and unlike all-gather it takes shares of any size.
        """
        whole = x.new_zeros(len(x), part.total, *x.shape[2:])
        if contributes:
            whole[:, part.held] = x
        return self.sum(whole)

    def fault(self) -> str | None:
        """NCCL gives up on a collective in the background, and leaves wrong values. gloo raises at once."""
        state = self._backend.get_error().name if self._on_cards else "SUCCESS"
        return None if state == "SUCCESS" else f"NCCL gave up on a collective ({state})"

    def abort(self) -> None:
        """From any thread, release a card that waits for a dead rank. gloo notices closed sockets itself."""
        if self._on_cards:
            self._backend.abort()

    def _run(self, collective: Any, x: Tensor, options: Any) -> Tensor:
        options.timeout = self._timeout
        try:
            collective([x], options).wait()
        except RuntimeError as error:
            raise LostContactError(str(error)) from error
        return x


@contextmanager
def _environment_defaults(defaults: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
