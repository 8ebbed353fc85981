"""Starting and stopping, and what the server lets through."""

import os
import re
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urljoin, urlsplit

import psutil
import pytest

import workbench as wb
from tests.support.scenes import find_task
from tests.webui import colab
from workbench.cli import main
from workbench.hosting import is_loopback_host

httpx = pytest.importorskip("httpx")

# Any attempt of the process to reach or look up another host is printed and refused.
WATCHED_COMMAND = """
import sys
from workbench.cli import main

def watch(event, args):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.connect"):
        address = args[1] if event == "socket.connect" else args
        if isinstance(address, tuple) and address[0] != "127.0.0.1":
            print("OUTSIDE", address, file=sys.stderr)
            raise OSError("refused by the test")

sys.addaudithook(watch)
sys.exit(main(["panel", "--model", "shapes", "--device", "cpu", "--port", "0"]))
"""


def get(url, **headers):
    return httpx.get(url, headers=headers, trust_env=False, timeout=60)


def test_the_command_stays_on_loopback_whatever_gradio_is_told(tmp_path):
    told = {"GRADIO_SHARE": "True", "GRADIO_SERVER_NAME": "0.0.0.0", "GRADIO_ANALYTICS_ENABLED": "True"}
    told["JUPYTERHUB_SERVICE_PREFIX"] = "/user/a/"
    environment = os.environ | told | {"TMPDIR": str(tmp_path)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WATCHED_COMMAND], env=environment, **pipes) as process:
        try:
            [url] = re.findall(r"http://\S+", process.stdout.readline())
            assert f"/user/a/proxy/{urlsplit(url).port}{urlsplit(url).path} " in process.stdout.readline()
            assert get(url + "config").json()["analytics_enabled"] is False
            listening = [
                c.laddr for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN"
            ]
            assert listening == [("127.0.0.1", urlsplit(url).port)]
            process.send_signal(signal.SIGTERM)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, errors) == (0, "")


def test_no_file_is_served_and_close_frees_the_port(shapes, tmp_path, monkeypatch):
    (secret := tmp_path / "secret.txt").write_text("secret")
    monkeypatch.setenv("GRADIO_ALLOWED_PATHS", str(tmp_path))
    with wb.panel(shapes) as panel:
        port = urlsplit(panel.url).port
        assert "default-src 'self'" in get(panel.url).headers["content-security-policy"]
        assert get(f"{panel.url}gradio_api/file={secret}").status_code == 403
        assert get(panel.url, host="elsewhere.invalid").status_code == 403
        assert get(panel.url + "config", origin="http://localhost:1").status_code == 403
        with pytest.raises(wb.InputError, match=f"Cannot listen on port {port}"):
            wb.panel(shapes, port=port)

        # The page names an upload by its place in the folder, which must not open up other paths.
        files = [{"stored": str(wb.samples.photo("ocr")), "name": "a"}]
        message = {"visit": "a", "action": {"id": "1", "name": "files.add", "fields": {}, "files": files}}
        parts = httpx.post(panel.url + "sync", json=message, trust_env=False, timeout=60).json()["parts"]
        assert "only files that were uploaded" in parts["notice"][1] and not parts["tray"][1]
    panel.close()
    socket.create_server(("127.0.0.1", port)).close()
    assert shapes.ask(None, "Hello", max_tokens=1).tokens


def test_it_embeds_in_a_notebook(shapes, monkeypatch):
    shown = []
    monkeypatch.setattr("IPython.get_ipython", lambda: SimpleNamespace(kernel=None))
    monkeypatch.setattr("IPython.display.display", shown.append)
    with wb.panel(shapes, height=500) as panel:
        [frame] = shown
        assert re.search(f'<iframe[^>]* src="{panel.url}"[^>]* height="500"', frame._repr_html_())


def test_a_forwarded_panel_needs_its_key_and_its_own_page(shapes, monkeypatch):
    monkeypatch.setenv("JUPYTERHUB_SERVICE_PREFIX", "/user/a/")
    with wb.panel(shapes) as panel:
        parts, hub = urlsplit(panel.url), {"host": "hub.invalid", "origin": "https://hub.invalid"}
        assert parts.hostname == "127.0.0.1" and get(panel.url).status_code == 200
        assert get(panel.url + "config", **hub).status_code == 200
        # Another user of the machine, or a page that has pointed its own name at it, lacks the key.
        for path in (
            "/",
            "/config",
            f"/{'0' * 32}/config",
            f"/{'0' * 32}/running",
            "/é/",
            parts.path[:-2] + "/",
        ):
            for headers in {}, hub:
                assert get(f"http://{parts.netloc}{path}", **headers).status_code == 403, path
        for origin in "https://other.invalid", "null", "https://1-a.prod.colab.dev":
            foreign = hub | {"origin": origin, "sec-fetch-site": "cross-site"}
            assert get(panel.url + "config", **foreign).status_code == 403, origin
        assert get(f"{panel.url}gradio_api/file={__file__}", **hub).status_code == 403


def test_upload_and_ask_through_a_stand_in_for_colab(shapes, browser, monkeypatch, tmp_path):
    from tests.webui.screen import Screen

    framed = []
    output = SimpleNamespace(serve_kernel_port_as_iframe=lambda port, **more: framed.append((port, more)))
    monkeypatch.setitem(sys.modules, "google.colab", SimpleNamespace(output=output))
    monkeypatch.setitem(sys.modules, "google.colab.output", output)
    monkeypatch.setattr("IPython.get_ipython", lambda: SimpleNamespace(kernel=None))
    picture, prompt, _ = find_task(3)
    picture.save(tmp_path / "scene.png")
    with wb.panel(shapes, height=500) as panel, colab.proxy_port(urlsplit(panel.url).port) as proxy:
        parts = urlsplit(panel.url)
        assert framed == [(parts.port, {"path": parts.path, "height": 500})]
        screen = Screen(browser.open(urljoin(proxy, parts.path)))
        screen.attach(tmp_path / "scene.png")
        assert screen.ask(prompt) == shapes.ask(picture, prompt).text
        screen.page.close()
        for origin, status in ("https://1-a.b.prod.colab.dev", 200), ("https://prod.colab.dev.invalid", 403):
            assert get(panel.url + "config", host=colab.INTERNAL_HOST, origin=origin).status_code == status
    assert (browser.outside, browser.errors) == ([], [])


def test_refusals(monkeypatch, capsys):
    with pytest.raises(wb.InputError, match="takes an LLM, not a str"):
        wb.panel("shapes")
    with wb.LLM("shapes", device="cpu") as closed:
        pass
    with pytest.raises(wb.InputError, match="has been closed"):
        wb.panel(closed)
    monkeypatch.setitem(sys.modules, "gradio", None)
    assert main(["panel"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "needs gradio" in line and "[lab]" in line


def test_which_host_headers_name_this_machine():
    """Only the rule is called: nothing is connected to."""
    for header in "localhost", "LocalHost:80", "127.0.0.1:1", "127.0.0.2", "[::1]", "[::1]:1":
        assert is_loopback_host(header), header
    look_alike = ["localhost.a.test", "127.0.0.1.a.test", "a.test@localhost", "localhost/a", "localhost:a"]
    for header in *look_alike, "", "[", "127.0.0", "0.0.0.0", "10.0.0.1", "[::]", "::1", "localhost\n":
        assert not is_loopback_host(header), header
