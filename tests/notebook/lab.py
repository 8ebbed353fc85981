"""A JupyterLab of the test's own, on loopback, with its news, update checks and extension search off.

It serves under a user's prefix, as on a JupyterHub, and has jupyter-server-proxy.
"""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat

# Chromium takes any such name for loopback, but to the panel it is a stranger's.
HUB = "hub.localhost"
PREFIX = "/user/a@b/"
SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # Otherwise cells outside the window are not drawn.
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}


@contextmanager
def running_lab(folder):
    home, token = folder / ".jupyter", secrets.token_hex(16)
    for plugin, values in SETTINGS.items():
        path = home / "lab" / "user-settings" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    config = {
        "ServerApp": {
            "ip": "127.0.0.1",
            "port": 0,
            "base_url": PREFIX,
            "local_hostnames": ["localhost", HUB],
            "open_browser": False,
            "allow_root": True,
            "root_dir": str(folder),
            "jpserver_extensions": {"jupyter_lsp": False},
        },
        "IdentityProvider": {"token": token},
        "LabApp": {
            "news_url": None,
            "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
            "extension_manager": "readonly",
            "expose_app_in_browser": True,
        },
    }
    (home / "config.json").write_text(json.dumps(config))
    names = "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR", "TMPDIR"
    with (home / "log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", f"--config={home / 'config.json'}"],
            env=os.environ | dict.fromkeys(names, str(home)),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        deadline = time.monotonic() + 180
        # The page is written after the file that names the port.
        while not (home / f"jpserver-{server.pid}-open.html").exists():
            assert server.poll() is None and time.monotonic() < deadline, (home / "log").read_text()
            time.sleep(0.1)
        port = json.loads((home / f"jpserver-{server.pid}.json").read_text())["port"]
        yield Lab(folder, f"http://{HUB}:{port}{PREFIX}", token)
    finally:
        server.terminate()  # which also ends its kernels
        server.wait(120)


class Lab:
    def __init__(self, folder, url, token):
        self.folder, self.url, self._token = folder, url, token

    def write(self, name, sources):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(text) for text in sources])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(notebook, self.folder / name)

    def open(self, browser, name):
        page = browser.open(f"{self.url}doc/tree/{name}?reset&token={self._token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )
        return page


def command(page, name, **arguments):
    """Run one of JupyterLab's commands to its end."""
    page.evaluate(
        "async ([name, args]) => { await jupyterapp.commands.execute(name, args) }", [name, arguments]
    )


def execute(page, code):
    """Run code in the notebook's kernel, in no cell."""
    reply = page.evaluate(
        "async code => (await jupyterapp.shell.currentWidget.sessionContext.session.kernel"
        ".requestExecute({ code }).done).content",
        code,
    )
    assert reply["status"] == "ok", reply
