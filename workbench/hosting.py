"""Run an ASGI application with uvicorn on a background thread. The server and the panel both do."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import re
import socket
import threading
from collections.abc import Iterator
from importlib.util import find_spec
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any, Self

from workbench.checks import check_int
from workbench.errors import InputError

if TYPE_CHECKING:
    from workbench.runtime.core import Runtime

_HOST_HEADER = re.compile(r"(localhost|[\d.]+|\[[\da-f:.]+\])(:\d+)?")


def require_packages(user: str, extra: str, *packages: str) -> None:
    if missing := ", ".join(name for name in packages if not find_spec(name)):
        raise InputError(f"{user} needs {missing}: run pip install '.[{extra}]' in the vlm-workbench folder.")


def bind(host: str, port: int, *, listen: bool = False) -> socket.socket:
    """Claim the address. Until an HttpHost takes it, a client is refused, or with `listen` it waits."""
    port = check_int("port", port, 0, 65535)
    if not isinstance(host, str) or not host:
        raise InputError(f"host={host!r}: give an address of this machine, such as '127.0.0.1'.")
    with contextlib.ExitStack() as on_failure, _explaining_failure(host, port):
        # IPv4 first, for names that have both.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        bound = on_failure.enter_context(socket.socket(family, kind, protocol))
        if os.name == "posix":  # on Windows, this would let two servers share the port
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
        if listen:
            bound.listen()
        on_failure.pop_all()
    return bound


@contextlib.contextmanager
def _explaining_failure(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        remedy = (
            "Give another port, or take a free one: port=0 in Python, --port 0 in a magic or a command."
            if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES)
            else "Give an address of this machine as the host, such as 127.0.0.1."
        )
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot listen on port {port} of {host}: {cause}. {remedy}") from None


def is_loopback_host(header: str) -> bool:
    """Whether a Host header is "localhost" or a loopback address, with or without a port.

    A web page can point its own name at 127.0.0.1 (DNS rebinding), but the browser still sends that name.
    """
    match = _HOST_HEADER.fullmatch(header.lower())
    try:
        return match is not None and (match[1] == "localhost" or ip_address(match[1].strip("[]")).is_loopback)
    except ValueError:
        return False


@contextlib.contextmanager
def starting(runtime: Runtime, bound: socket.socket) -> Iterator[None]:
    """Wraps the start of an HttpHost: refuses a closed model, and frees the port after any failure."""
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(bound)
        if runtime.engine.closed:
            raise InputError("This model has been closed: load it again.")
        yield
        on_failure.pop_all()


class HttpHost:
    """Serves `app` on a socket from `bind` until it is closed. `options` go to `uvicorn.Config`."""

    def __init__(self, app: Any, bound: socket.socket, **options: Any) -> None:
        import uvicorn

        config = uvicorn.Config(app, log_config=None, ws="none", proxy_headers=False, **options)
        config.load()
        # Two servers that start together can both bind one port, and the slower finds out here.
        with _explaining_failure(*bound.getsockname()[:2]):
            bound.listen(config.backlog)  # from here on, a client waits rather than being refused
        self._uvicorn = uvicorn.Server(config)
        self._aborting, self._stopped = threading.Event(), threading.Event()
        name = f"workbench-{type(self).__name__.lower()}"
        self._thread = threading.Thread(target=self._run, args=[bound], name=name, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stop(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stop(self, timeout: float | None) -> None:
        """Take no more requests. After `timeout` seconds, or an interrupt, abort those still running."""
        self._uvicorn.should_exit = True
        try:
            self._stopped.wait(timeout)
        finally:
            self._aborting.set()
            self._stopped.wait()

    def _abort_requests(self) -> None:
        """Called on the event loop until it ends. To a request, this looks like a client that hangs up."""
        for connection in list(self._uvicorn.server_state.connections):
            connection.transport.abort()

    def _clean_up(self) -> None:
        """Called once, after the last request has ended."""

    def _run(self, bound: socket.socket) -> None:
        try:
            asyncio.run(self._serve(bound))
        finally:
            bound.close()
            self._clean_up()
            self._stopped.set()

    async def _serve(self, bound: socket.socket) -> None:
        serving = asyncio.create_task(self._uvicorn.serve([bound]))
        while not serving.done():
            await asyncio.wait([serving], timeout=0.1)
            if self._aborting.is_set():
                self._abort_requests()
        serving.result()
