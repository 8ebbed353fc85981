"""What the server's tests share. Every address here is one that a test opened on loopback."""

import base64
import contextlib
import http.client
import io
import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 240
CHAT = "/v1/chat/completions"
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]
HTTP = httpx.Client(trust_env=False, timeout=PATIENCE, limits=httpx.Limits(max_connections=None))


def client_of(url, key="none"):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=PATIENCE, http_client=HTTP)


def encoded(picture, kind="PNG"):
    file = io.BytesIO()
    picture.save(file, kind, compress_level=1)
    return file.getvalue()


def data_url(content, mime="image/png"):
    content = content if isinstance(content, bytes) else encoded(content)
    return f"data:{mime};base64,{base64.b64encode(content).decode()}"


def image_part(source, **extra):
    url = source if isinstance(source, str) else data_url(source)
    return {"type": "image_url", "image_url": {"url": url, **extra}}


def ask(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def post(url, path=CHAT, headers=None, **body):
    body = {"messages": HELLO, "max_tokens": 2, **body} if path == CHAT else body
    return HTTP.post(url + path, json=body, headers=headers)


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def events_of(response):
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def send_only(url, **body):
    """Send a chat request, and return the connection without reading from it."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
    connection.request(
        "POST", CHAT, json.dumps({"messages": HELLO, **body}), {"Content-Type": "application/json"}
    )
    return connection


def metric(url, name, **labels):
    families = text_string_to_metric_families(HTTP.get(f"{url}/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return sum(
        s.value for s in samples if s.name == f"workbench_{name}" and labels.items() <= s.labels.items()
    )


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def server_process(log, *arguments):
    command = [sys.executable, "-m", "workbench", "serve", *map(str, arguments), "--port=0", "--device=cpu"]
    environment = {name: value for name, value in os.environ.items() if name != "WORKBENCH_API_KEY"}
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment
        ) as process,
    ):
        try:
            line = process.stdout.readline()
            assert line.startswith("Serving"), log.read_text()
            yield process, line.split()[-1].removesuffix("/v1")
        finally:
            process.kill()


@contextlib.contextmanager
def media_host(routes):
    """Serves bytes, and redirects to a string. Yields its port and the paths that were asked for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            answer = routes[self.path]
            self.send_response(302 if isinstance(answer, str) else 200)
            if isinstance(answer, str):
                self.send_header("Location", answer)
            self.end_headers()
            self.wfile.write(b"" if isinstance(answer, str) else answer)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=[0.01]).start()
        try:
            yield host.server_port, asked
        finally:
            host.shutdown()
