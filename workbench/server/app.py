"""The routes, and who may use them."""

import hmac
import time
from functools import partial

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from workbench.hosting import is_loopback_host
from workbench.server.completion import CompletionRequest
from workbench.server.refusals import Refusal
from workbench.server.replies import Json
from workbench.server.service import Service

_NEED_NO_KEY = ("/health", "/metrics")


def build_app(service: Service, loopback: bool) -> ASGIApp:
    completions = {"/v1/chat/completions": True, "/v1/completions": False}
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for path, chat in completions.items():
        app.routes.append(Route(path, partial(CompletionRequest, service, chat), methods=["POST"]))
    model_info = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "workbench",
        "max_model_len": service.runtime.capacity.context,
    }

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [{"id": name, **model_info} for name in service.names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return {"id": service.model_name(name), **model_info}

    @app.get("/health")
    async def health() -> Json:
        service.check_open()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(Refusal)
    async def refused(_: Request, refusal: Refusal) -> Response:
        return refusal.response()

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        message = (
            f"{request.method} {request.scope['path']}: {error.detail}. "
            f"This server has POST {' and '.join(completions)}, and GET /v1/models, /health and /metrics."
        )
        response = Refusal(error.status_code, message).response()
        response.headers.update(error.headers or {})
        return response

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        refusal = _refuse_access(scope["path"], Headers(scope=scope), service.settings.api_key, loopback)
        await (app if refusal is None else refusal.response())(scope, receive, send)

    return guarded


def _refuse_access(path: str, headers: Headers, api_key: str | None, loopback: bool) -> Refusal | None:
    """Ask for the key if there is one, and otherwise keep web pages out."""
    if api_key is not None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        right = scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode(), api_key.encode())
        if right or path in _NEED_NO_KEY:
            return None
        message = "The API key is missing or wrong: send the header Authorization: Bearer KEY."
        return Refusal(401, message, code="invalid_api_key")
    if "origin" in headers:
        return Refusal(403, "A server without --api-key takes no requests from web pages.")
    if loopback and not is_loopback_host(headers.get("host", "")):
        return Refusal(403, "A server without --api-key answers only as localhost: use that, or set a key.")
    return None
