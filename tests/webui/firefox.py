"""Headless Firefox, driven over WebDriver BiDi. Playwright can drive only a Firefox of its own."""

import json
import subprocess
import time
from contextlib import closing, contextmanager

import websocket

ENTER = "\ue007"


@contextmanager
def launch(program, profile):
    (profile / "user.js").write_text('user_pref("network.dns.disabled", true);')
    command = [
        program,
        "--headless",
        "--profile",
        profile,
        "--remote-debugging-port",
        "0",
        "--window-size=1360,1200",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(line.split()[-1] for line in process.stderr if "BiDi listening" in line)
            with closing(
                websocket.create_connection(f"{address}/session", 60, suppress_origin=True)
            ) as socket:
                yield Firefox(socket)
        finally:
            process.terminate()


class Firefox:
    def __init__(self, socket):
        self._socket = socket
        self._send("session.new", capabilities={})
        self._tab = self._send("browsingContext.create", type="tab")

    def open(self, url):
        self._send("browsingContext.navigate", url=url, wait="complete", **self._tab)

    def find(self, selector, text=""):
        """The first visible element that holds the text, once there is one. A file input may be hidden."""
        script = f"""[...document.querySelectorAll({json.dumps(selector)})].find((one) =>
            (one.type === "file" || one.checkVisibility({{ visibilityProperty: true }}))
            && (one.textContent + one.value).includes({json.dumps(text)}))"""
        for _ in range(300):
            found = self._send("script.evaluate", expression=script, target=self._tab, awaitPromise=False)
            if "sharedId" in found["result"]:
                return {"sharedId": found["result"]["sharedId"]}
            time.sleep(0.1)
        raise AssertionError(f"No {selector} holds {text!r}")

    def click(self, selector, text=""):
        origin = {"type": "element", "element": self.find(selector, text)}
        presses = [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
        self._act("pointer", [{"type": "pointerMove", "x": 0, "y": 0, "origin": origin}, *presses])

    def type(self, selector, text):
        self.click(selector)
        self._act("key", [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")])

    def upload(self, selector, path):
        self._send("input.setFiles", element=self.find(selector), files=[str(path)], **self._tab)

    def _act(self, kind, actions):
        self._send(
            "input.performActions", actions=[{"type": kind, "id": kind, "actions": actions}], **self._tab
        )

    def _send(self, method, **params):
        self._socket.send(json.dumps({"id": 1, "method": method, "params": params}))
        reply = json.loads(self._socket.recv())
        assert reply["type"] == "success", reply
        return reply["result"]
