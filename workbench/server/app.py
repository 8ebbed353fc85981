"""The routes."""

from __future__ import annotations

import time

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp

from workbench.server.exchange import Endpoint
from workbench.server.gate import Gate
from workbench.server.refusals import Refusal
from workbench.server.replies import Json
from workbench.server.service import Service


def build_app(service: Service, loopback: bool) -> ASGIApp:
    completions = {"/v1/chat/completions": True, "/v1/completions": False}
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.routes.extend(
        Route(path, Endpoint(service, chat), methods=["POST"]) for path, chat in completions.items()
    )
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "workbench",
        "max_model_len": service.runtime.capacity.context,
    }

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [{"id": name, **card} for name in service.names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Json:
        return {"id": service.model_name(name), **card}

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

    return Gate(app, service.settings.api_key, loopback)
