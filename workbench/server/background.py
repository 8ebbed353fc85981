"""Run the server on a thread of its own, and stop it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import threading
import warnings
from importlib.util import find_spec
from ipaddress import ip_address
from typing import TYPE_CHECKING, Self

from workbench.checks import check_int, check_number
from workbench.errors import InputError
from workbench.server.settings import Settings

if TYPE_CHECKING:
    from workbench.result import Result
    from workbench.runtime.core import Runtime

# Longer than clients keep an idle connection, so that they never send into one that is closing.
_KEEP_ALIVE_SECONDS = 75


def require_extra() -> None:
    if missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if not find_spec(name)]:
        raise InputError(
            f"The server needs {', '.join(missing)}: run pip install '.[server]' in the vlm-workbench folder."
        )


def bind(host: str, port: int) -> socket.socket:
    """Claim the address. Connections are refused until a Server takes the socket."""
    port = check_int("port", port, 0, 65535)
    if not isinstance(host, str) or not host:
        raise InputError(f"host={host!r}: give an address of this machine, such as '127.0.0.1'.")
    with contextlib.ExitStack() as on_failure:
        try:
            # IPv4 first, for names that have both.
            family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
            bound = on_failure.enter_context(socket.socket(family, kind, protocol))
            if os.name == "posix":  # on Windows, this would let two servers share the port
                bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot listen on {host}:{port}: {error}. Choose another; port 0 takes a free one."
            ) from None
        on_failure.pop_all()
    return bound


class Server:
    """A running server, as `wb.serve` returns it. It runs until `close()`, or the end of a `with` block.

    Attributes:
        url: As in "http://127.0.0.1:8000".
        base_url: The same with "/v1", for an OpenAI client.
        model: The name that requests give as `model`.
    """

    def __init__(self, runtime: Runtime, bound: socket.socket, settings: Settings) -> None:
        import uvicorn

        from workbench.server.app import build_app
        from workbench.server.service import Service

        host, port = bound.getsockname()[:2]
        address = ip_address(host)
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(bound)
            if runtime.engine.closed:
                raise InputError("This model has been closed: load it again.")
            if not address.is_loopback and settings.api_key is None:
                warnings.warn(
                    f"Anyone who can reach port {port} can use the model: set an API key.", stacklevel=3
                )
            self._service = Service(runtime, settings)
            config = uvicorn.Config(
                build_app(self._service, address.is_loopback),
                log_config=None,
                lifespan="off",
                ws="none",
                proxy_headers=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
            config.load()
            bound.listen(config.backlog)  # from here on, a client waits rather than being refused
            on_failure.pop_all()

        if address.is_unspecified:
            host = "127.0.0.1" if address.version == 4 else "::1"
        self.url = f"http://{host}:{port}" if address.version == 4 else f"http://[{host}]:{port}"
        self.base_url = f"{self.url}/v1"
        self.model = self._service.names[0]
        self._uvicorn = uvicorn.Server(config)
        self._hurry, self._stopped = threading.Event(), threading.Event()
        threading.Thread(target=self._run, args=[bound], name="workbench-server", daemon=True).start()

    @property
    def request_ids(self) -> list[str]:
        """Of the requests that `result` still has, oldest first."""
        return list(self._service.recent.snapshot())

    def result(self, request_id: str | None = None, prompt: int = 0) -> Result:
        """A request that has ended, by the `id` in its reply; without one, the latest.

        `prompt` picks one of the prompts of a /v1/completions request.
        """
        from workbench.result import Result

        kept, settings = self._service.recent.snapshot(), self._service.settings
        wanted = next(reversed(kept), None) if request_id is None else request_id
        if not isinstance(wanted, str) or wanted not in kept:
            raise InputError(
                f"No result is kept{'' if wanted is None else f' for {wanted!r}'}. Give one of request_ids: "
                f"the latest requests that were answered, within keep_results={settings.keep_results} "
                f"and keep_result_bytes={settings.keep_result_bytes}."
            )
        return Result(kept[wanted][check_int("prompt", prompt, 0, len(kept[wanted]) - 1)])

    def close(self, timeout: float | None = None) -> None:
        """Take no more requests, and let the running ones finish. The model stays loaded.

        After `timeout` seconds, or an interrupt, those still running are aborted.
        """
        timeout = None if timeout is None else check_number("timeout", timeout, 0)
        self._uvicorn.should_exit = True
        try:
            self._stopped.wait(timeout)
        finally:
            self._hurry.set()
            self._stopped.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Server({self.base_url!r}, model={self.model!r}{', closed' * self._stopped.is_set()})"

    def _run(self, bound: socket.socket) -> None:
        try:
            asyncio.run(self._serve(bound))
        finally:
            bound.close()
            self._service.close()
            self._stopped.set()

    async def _serve(self, bound: socket.socket) -> None:
        serving = asyncio.create_task(self._uvicorn.serve([bound]))
        while not serving.done():
            await asyncio.wait([serving], timeout=0.1)
            if self._hurry.is_set():
                # To a request, this is a client that hangs up.
                for connection in list(self._uvicorn.server_state.connections):
                    connection.transport.abort()
        serving.result()
