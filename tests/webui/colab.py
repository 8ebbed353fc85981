"""A stand-in for Colab, on loopback. It follows colabtools' source and its users' reports, not Colab itself.

Colab's proxy has a host name of its own for each port, and passes an internal one on as the Host header.
"""

import http.client
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

INTERNAL_HOST = "runtime.c.codatalab-user-runtimes.internal"


class Forwarder(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        panel = http.client.HTTPConnection("127.0.0.1", self.server.kernel_port)
        panel.request(self.command, self.path, body, dict(self.headers) | {"Host": f"{INTERNAL_HOST}:8007"})
        with panel.getresponse() as reply:
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            while piece := reply.read1():
                self.wfile.write(piece)
        panel.close()

    do_POST = do_GET


@contextmanager
def proxy_port(port):
    """The URL that `google.colab.kernel.proxyPort` would give."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Forwarder, bind_and_activate=False) as server:
        server.kernel_port, server.request_queue_size = port, 64
        server.server_bind()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://colab.localhost:{server.server_port}/"
        finally:
            server.shutdown()
