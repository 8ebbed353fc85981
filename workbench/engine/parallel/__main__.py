"""A worker process. `Workers` starts it with a pipe, the parent's id and a scratch folder."""

import os
import shutil
import sys
import threading
import time
import warnings
from multiprocessing.connection import Connection
from typing import NoReturn

_WATCH_SECONDS = 0.25


def _clean_up_and_exit(folder: str) -> NoReturn:
    """The ranks end together, so any may clear up. An orderly exit could wait for ever on a collective."""
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _watch_parent(parent: int, folder: str) -> None:
    # The pipe alone would not tell: this process may be busy, or a fork of the parent may hold the other end.
    while os.getppid() == parent:
        time.sleep(_WATCH_SECONDS)
    _clean_up_and_exit(folder)


def _serve(pipe: Connection) -> None:
    # Imported only now, so that the watch runs during the seconds that this takes.
    import torch

    from workbench.engine.memory.capacity import room_beside
    from workbench.engine.parallel.group import Group
    from workbench.engine.parallel.runner import WorkerRunner
    from workbench.engine.parallel.workers import WorkerMemory, WorkerSetup
    from workbench.models.loading.loader import load_model, load_ops
    from workbench.models.registry import family_of

    setup: WorkerSetup = pipe.recv()
    device = setup.device
    torch.set_num_threads(setup.threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with warnings.catch_warnings(record=True) as caught:
        family = family_of(setup.checkpoint)
        model, precision = load_model(family, setup.dtype, device, setup.shard, setup.rounding)
        ops = load_ops(model, precision.compute, device, setup.kernels, setup.batch_invariant)
    room = room_beside(model.nbytes, device, setup.memory_share)
    pipe.send(WorkerMemory(model.nbytes, room, [str(warning.message) for warning in caught]))

    store_path, ranks = pipe.recv()
    group = Group(store_path, setup.shard.rank, ranks, device)
    runner = WorkerRunner(model, ops, precision.compute, device, encoder_cache_bytes=0)
    with torch.no_grad():
        while True:
            runner.follow(pipe.recv(), group)


def _main(descriptor: str, parent: str, folder: str) -> None:
    threading.Thread(target=_watch_parent, args=(int(parent), folder), daemon=True).start()
    pipe = Connection(int(descriptor))
    try:
        _serve(pipe)
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}")
    finally:
        _clean_up_and_exit(folder)


if __name__ == "__main__":
    _main(*sys.argv[1:])
