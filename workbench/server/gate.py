"""Who may talk to the server."""

from __future__ import annotations

import hmac

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from workbench.hosting import is_loopback_host
from workbench.server.refusals import Refusal

_NEED_NO_KEY = ("/health", "/metrics")


class Gate:
    """Asks for the key if there is one, and otherwise keeps web pages out."""

    def __init__(self, app: ASGIApp, api_key: str | None, loopback: bool) -> None:
        self._app, self._key, self._loopback = app, api_key, loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (self._app if refusal is None else refusal.response())(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> Refusal | None:
        if self._key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            right = scheme.lower() == "bearer" and hmac.compare_digest(
                key.strip().encode(), self._key.encode()
            )
            if right or path in _NEED_NO_KEY:
                return None
            message = "The API key is missing or wrong: send the header Authorization: Bearer KEY."
            return Refusal(401, message, code="invalid_api_key")
        if "origin" in headers:
            return Refusal(403, "A server without --api-key takes no requests from web pages.")
        if self._loopback and not is_loopback_host(headers.get("host", "")):
            return Refusal(
                403, "A server without --api-key answers only as localhost: use that, or set a key."
            )
        return None
