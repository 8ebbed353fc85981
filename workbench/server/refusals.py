"""Errors in OpenAI's shape."""

from __future__ import annotations

import json
import logging
from typing import Any

from starlette.responses import Response

from workbench.errors import ContextLengthError, EngineError, InputError

log = logging.getLogger("workbench.server")

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
# Messages quote what was sent, and that can be megabytes.
_LONGEST_MESSAGE = 2000


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        if len(message) > _LONGEST_MESSAGE:
            message = f"{message[: _LONGEST_MESSAGE // 2]} ... {message[-_LONGEST_MESSAGE // 2 :]}"
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception, prompt_field: str | None = None) -> Refusal:
        """What the client is told. The details of an unforeseen error go to the log only."""
        if isinstance(error, Refusal):
            return error
        if isinstance(error, ContextLengthError):
            return cls(400, str(error), prompt_field, "context_length_exceeded")
        if isinstance(error, InputError):
            return cls(400, str(error))
        log.error("A request failed.", exc_info=error)
        return cls(500, str(error) if isinstance(error, EngineError) else "The server failed: see its log.")

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return Response(json.dumps(self.body), self.status, _HEADERS.get(self.status), "application/json")
