"""Fetch an http(s) URL within the limits on time and size."""

import contextlib
import http.client
import io
import socket
import ssl
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from urllib.parse import quote, urljoin, urlsplit, urlunsplit

from workbench.errors import InputError
from workbench.media.sources import limits

AddressCheck = Callable[[str, str], None]
"""Called with a host name and an IP address of it before each connection; raises InputError to refuse."""

_MAX_REDIRECTS = 10
_CHUNK_BYTES = 1 << 20
# Some hosts, Wikimedia among them, refuse Python's default agent.
_HEADERS = {"User-Agent": "vlm-workbench", "Accept": "*/*"}


def url_name(url: str) -> str:
    """The URL without its password and query, which may be secrets."""
    scheme, _, rest = url.partition("?")[0].partition("://")
    host, slash, path = rest.partition("/")
    return f"{scheme}://{host.rpartition('@')[2]}{slash}{path}"[:200]


def download(url: str, check_address: AddressCheck | None = None, max_bytes: int | None = None) -> bytes:
    """The body at `url`, after redirects. `max_bytes` is a server's limit, on top of the usual ones.

    With `check_address`, every hop connects to the very address that was checked, so a second
    DNS answer cannot differ, and proxies are not used, since they would hide the address.
    """
    name = url_name(url)
    with _Connector(limits.DOWNLOAD_SECONDS.value, check_address) as connector:
        try:
            body = _follow_redirects(url, name, connector, max_bytes)
        except InputError:
            if not connector.expired:
                raise
        except (OSError, http.client.HTTPException, ValueError) as error:
            if not connector.expired:
                reason = error.reason if isinstance(error, urllib.error.URLError) else error
                raise InputError(
                    f"Cannot download {name}: {reason}. Check the address, or pass a local file."
                ) from error
        if connector.expired:
            raise limits.DOWNLOAD_SECONDS.refusal(f"{name} took too long to download", "Pass a local file")
    return body


def _follow_redirects(url: str, name: str, connector: "_Connector", max_bytes: int | None) -> bytes:
    # Only these handlers: the default set would also open file: and ftp: URLs.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(connector)
    if connector.check_address is None:
        opener.add_handler(urllib.request.ProxyHandler())
    for _ in range(_MAX_REDIRECTS + 1):
        with opener.open(urllib.request.Request(_escaped(url), headers=_HEADERS)) as response:
            location = response.headers.get("Location")
            if response.status in (301, 302, 303, 307, 308) and location:
                url = urljoin(url, location)
            elif response.status == 200:
                return _read_body(response, name, max_bytes)
            else:
                raise ValueError(f"the server answered {response.status} {response.reason}")
    raise ValueError(f"it redirects more than {_MAX_REDIRECTS} times")


def _escaped(url: str) -> str:
    """The URL as a browser would send it: spaces and non-ASCII letters escaped, escapes kept."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https"):
        raise ValueError(f"it redirects to a {parts.scheme}: address")
    if "@" in parts.netloc:
        raise ValueError("a user name or password in the address is not supported")
    keep = "%/:=&?~+!$,;'@()*[]"
    return urlunsplit((parts.scheme, parts.netloc, quote(parts.path, keep), quote(parts.query, keep), ""))


def _read_body(response: http.client.HTTPResponse, name: str, max_bytes: int | None) -> bytes:
    def check(size: int) -> None:
        limits.check_held_bytes(name, size)
        if max_bytes is not None and size > max_bytes:
            raise InputError(
                f"{name} is over the {max_bytes:,} bytes that this request may still download. "
                "Use smaller files, or raise the server's --max-download-bytes."
            )

    stated_size = response.length or 0
    check(stated_size)
    body = io.BytesIO()
    while chunk := response.read1(_CHUNK_BYTES):
        check(body.tell() + len(chunk))
        body.write(chunk)
    if body.tell() < stated_size:
        raise ValueError(f"it stopped after {body.tell():,} of {stated_size:,} bytes")
    return body.getvalue()


class _Connector(urllib.request.AbstractHTTPHandler):
    """Opens one download's sockets, and shuts them at its deadline.

    A socket's own timeout restarts with every byte, so it would never stop a server that trickles.
    """

    http_request = https_request = urllib.request.AbstractHTTPHandler.do_request_

    def __init__(self, seconds: float, check_address: AddressCheck | None) -> None:
        super().__init__()
        self.check_address = check_address
        self._deadline = time.monotonic() + seconds
        self._sockets: list[socket.socket] = []
        self._timer = threading.Timer(seconds, self._shut_sockets)

    def __enter__(self) -> "_Connector":
        self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        self._timer.join()
        for opened in self._sockets:
            opened.close()

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self._deadline

    def connect(self, address: tuple[str, int], *_: object) -> socket.socket:
        host, port = address
        found = [str(entry[4][0]) for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
        if self.check_address:
            for ip in found:
                self.check_address(host, ip)
        failure = OSError(f"{host} has no address")
        for ip in found:
            try:
                opened = socket.create_connection((ip, port), max(self._deadline - time.monotonic(), 1e-3))
            except OSError as error:
                failure = error
            else:
                # TLS takes over the original, so keep a handle of our own.
                self._sockets.append(opened.dup())
                return opened
        raise failure

    def _shut_sockets(self) -> None:
        for opened in self._sockets:
            with contextlib.suppress(OSError):
                opened.shutdown(socket.SHUT_RDWR)

    def http_open(self, request: urllib.request.Request) -> http.client.HTTPResponse:
        def connection(host: str, **_: object) -> http.client.HTTPConnection:
            made = (
                http.client.HTTPSConnection(host, context=ssl.create_default_context())
                if request.type == "https"
                else http.client.HTTPConnection(host)
            )
            made._create_connection = self.connect  # type: ignore[attr-defined]
            return made

        return self.do_open(connection, request)

    https_open = http_open
