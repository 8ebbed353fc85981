"""Which requests reach Gradio."""

import re
from secrets import compare_digest

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from workbench.hosting import is_loopback_host
from workbench.webui.address import Address

# Pictures travel inside the HTML, so the routes with which Gradio serves files or fetches URLs stay shut.
_ROUTES = re.compile(
    r"/(|sync|config|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.+"
    r"|gradio_api/(info|app_id|upload|upload_progress|queue/join|queue/data|heartbeat/\w+|cancel|reset))"
)
# Whatever a later Gradio asks for, the browser goes to no other host.
_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:"
# Colab rewrites the Host header, so there a page's origin cannot be compared with it.
_COLAB_ORIGIN = re.compile(r"https://[\w.-]+[.-](prod\.colab\.dev|colab\.googleusercontent\.com)")


def guarded(app: ASGIApp, address: Address) -> ASGIApp:
    async def guarded_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["content-security-policy"] = _POLICY
            await send(message)

        answer = (
            _own_answer(scope["path"], Headers(scope=scope), address) if scope["type"] == "http" else None
        )
        if answer is None and scope["type"] == "http" and address.is_forwarded:
            # Gradio makes its links from the root path. jupyter-server-proxy names the part that it took off.
            prefix = Headers(scope=scope).get("x-forwarded-prefix", "")
            scope = {**scope, "root_path": f"{prefix}/{address.key}", "path": prefix + scope["path"]}
        await (answer or app)(scope, receive, send_with_policy)

    return guarded_app


def _own_answer(path: str, headers: Headers, address: Address) -> Response | None:
    """None if the request goes on to Gradio."""
    key, slash, rest = path.removeprefix("/").partition("/")
    has_key = compare_digest(key.encode(errors="replace"), address.key.encode())
    if has_key and rest == "running":  # a notebook's page asks this before it shows the panel
        return Response(
            status_code=204, headers={"access-control-allow-origin": "*", "cache-control": "no-store"}
        )
    host, origin = headers.get("host", ""), headers.get("origin")
    if address.is_forwarded:
        # A proxy's host name is unknown here, so the key keeps out a page that points its own name at us.
        if not has_key:
            return _refusal(
                "On a hosted notebook, the panel answers only at its whole address: see panel.url."
            )
        path, is_own = slash + rest, origin is None or _is_own_behind_proxy(origin, headers, address)
    elif is_loopback_host(host):
        is_own = origin in (None, f"http://{host}")
    else:
        return _refusal(
            "The panel answers only as localhost. From another machine, forward its port with ssh -L."
        )
    if not is_own:
        return _refusal("The panel takes requests only from its own page.")
    return None if _ROUTES.fullmatch(path) else _refusal("The panel does not serve this.")


def _is_own_behind_proxy(origin: str, headers: Headers, address: Address) -> bool:
    return (
        headers.get("sec-fetch-site") == "same-origin"  # no page can set this header
        or origin.partition("://")[2] == headers.get("host")
        or (address.on_colab and _COLAB_ORIGIN.fullmatch(origin) is not None)
    )


def _refusal(reason: str) -> Response:
    return PlainTextResponse(reason, 403)
