"""Join a Ray cluster, or start one that talks to nothing but this machine."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from unittest.mock import patch
from urllib.parse import urlsplit

import ray

from workbench.errors import InputError

_OBJECT_STORE_BYTES = 256 * 2**20  # what does not fit spills to disk
_CONNECT_SECONDS = 10
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name this holds on Linux too. Without it, Ray takes the address that routes to 8.8.8.8.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def cluster_is_given() -> bool:
    return ray.is_initialized() or os.environ.get("RAY_ADDRESS", "") not in ("local", "")


@contextmanager
def connected(cpus: int, cards: Sequence[str] = ()) -> Iterator[None]:
    """Use the caller's connection, else RAY_ADDRESS, else a local cluster. Undo what we did.

    The local cluster gets only these `cards`, which are named as in CUDA_VISIBLE_DEVICES.
    """
    if ray.is_initialized():
        yield
        return
    with ExitStack() as stack:
        handler = signal.getsignal(signal.SIGTERM)
        if handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, handler)  # Ray replaces it
        stack.callback(ray.shutdown)
        if cluster_is_given():
            _join(os.environ["RAY_ADDRESS"])
        else:
            start_local(cpus, cards)
        yield


def _join(address: str) -> None:
    try:
        # Where nothing listens, Ray would go on trying for minutes. It rewrites `auto` and `localhost` first.
        if "://" not in address:
            from ray._private.services import canonicalize_bootstrap_address

            head = urlsplit(f"//{canonicalize_bootstrap_address(address)}")
            socket.create_connection((head.hostname, head.port or 0), _CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.WARNING)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        cause = f"{error} ({error.__cause__})" if error.__cause__ else error
        raise InputError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={address!r}. Name a running cluster that has a node "
            f"on this machine, or unset it to start one here. The cause: {cause}"
        ) from error


def start_local(cpus: int, cards: Sequence[str]) -> None:
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(cards)} if cards else {}
    with patch.dict(os.environ, _PRIVATE | visible), ExitStack() as stack:
        try:
            # Ray read this one from the environment when it was imported.
            stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
            # With the dashboard and usage statistics both off, this process still asks three clouds' metadata
            # services where it is running. Ray has no switch for that, and actors do not need the process.
            stack.enter_context(patch("ray._private.node.Node.start_api_server"))
        except (AttributeError, ImportError) as error:
            raise InputError(
                f"Ray {ray.__version__} lacks a name that keeps a local cluster off the network ({error}), "
                "so none was started. Run pip install '.[ray]' in the clone for a version that has it, or "
                "start a cluster yourself and set RAY_ADDRESS."
            ) from error
        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=len(cards),
            resources={"TPU": 0},  # a TPU that Ray detects is looked up in Google's metadata service
            object_store_memory=_OBJECT_STORE_BYTES,
            include_dashboard=False,
            log_to_driver=False,  # workers send their warnings and errors with their answers
            logging_level=logging.WARNING,
        )
