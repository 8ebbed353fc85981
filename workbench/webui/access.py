"""Which requests reach Gradio."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from workbench.hosting import is_loopback_host

# Pictures travel inside the HTML, so the routes with which Gradio serves files or fetches URLs stay shut.
_ROUTES = re.compile(
    r"/(|config|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.+"
    r"|gradio_api/(info|app_id|upload|upload_progress|queue/join|queue/data|heartbeat/\w+|cancel|reset))"
)
# Whatever a later Gradio asks for, the browser goes to no other host.
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"


def guarded(app: ASGIApp) -> ASGIApp:
    async def guarded_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["content-security-policy"] = _POLICY
            await send(message)

        refusal = _refusal(scope["path"], Headers(scope=scope)) if scope["type"] == "http" else None
        await (app if refusal is None else PlainTextResponse(refusal, 403))(scope, receive, send_with_policy)

    return guarded_app


def _refusal(path: str, headers: Headers) -> str | None:
    host = headers.get("host", "")
    if not is_loopback_host(host):
        return "The panel answers only as localhost. From another machine, forward its port with ssh -L."
    if headers.get("origin", f"http://{host}") != f"http://{host}":
        return "The panel takes requests only from its own page."
    return None if _ROUTES.fullmatch(path) else "The panel does not serve this."
