"""The running server, as its owner sees it: its address, its recent results and how to stop it."""

from __future__ import annotations

import socket
import warnings
from ipaddress import ip_address
from typing import TYPE_CHECKING

from workbench.checks import check_int, check_number
from workbench.errors import InputError
from workbench.hosting import HttpHost, require_packages, starting
from workbench.hosting import bind as bind
from workbench.server.settings import Settings

if TYPE_CHECKING:
    from workbench.result import Result
    from workbench.runtime.core import Runtime

# Longer than clients keep an idle connection, so that they never send into one that is closing.
_KEEP_ALIVE_SECONDS = 75


def require_extra() -> None:
    require_packages("The server", "server", "fastapi", "uvicorn", "prometheus_client")


class Server(HttpHost):
    """A running server, as `wb.serve` returns it. It runs until `close()`, or the end of a `with` block.

    Attributes:
        url: As in "http://127.0.0.1:8000".
        base_url: The same with "/v1", for an OpenAI client.
        model: The name that requests give as `model`.
    """

    def __init__(self, runtime: Runtime, bound: socket.socket, settings: Settings) -> None:
        from workbench.server.app import build_app
        from workbench.server.service import Service

        host, port = bound.getsockname()[:2]
        address = ip_address(host)
        with starting(runtime, bound):
            if not address.is_loopback and settings.api_key is None:
                warnings.warn(
                    f"Anyone who can reach port {port} can use the model: set an API key.", stacklevel=3
                )
            self._service = Service(runtime, settings)
            app = build_app(self._service, address.is_loopback)
            super().__init__(app, bound, lifespan="off", timeout_keep_alive=_KEEP_ALIVE_SECONDS)

        if address.is_unspecified:
            host = "127.0.0.1" if address.version == 4 else "::1"
        self.url = f"http://{host}:{port}" if address.version == 4 else f"http://[{host}]:{port}"
        self.base_url = f"{self.url}/v1"
        self.model = self._service.names[0]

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
        self._stop(None if timeout is None else check_number("timeout", timeout, 0))

    def __repr__(self) -> str:
        return f"Server({self.base_url!r}, model={self.model!r}{', closed' * self._stopped.is_set()})"

    def _clean_up(self) -> None:
        self._service.close()
