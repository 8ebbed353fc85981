"""Start the panel, show it in a notebook, and stop it."""

from __future__ import annotations

import socket
import tempfile
from importlib import import_module
from pathlib import Path

from markupsafe import Markup

from workbench import hosting
from workbench.checks import check_int
from workbench.errors import InputError
from workbench.llm import LLM
from workbench.progress import in_notebook
from workbench.webui.address import Address

# The frame stays in its template until frame.js has found the panel running. A saved notebook shows the note.
_FRAME = Markup(
    '<div class="wb-panel-place" data-check="{check}" data-on-hub="{on_hub}">'
    "<p>The panel appears here while it is running. Run the cell to start it.</p>"
    '<template><iframe class="wb-panel" src="{url}" title="vlm-workbench" width="100%" height="{height}" '
    'allow="clipboard-write" style="border:0"></iframe></template></div><script>{script}</script>'
)


def panel(llm: LLM, *, port: int = 0, height: int = 860) -> Panel:
    """Start the panel on 127.0.0.1. In a notebook it appears under the cell, `height` pixels tall.

    Port 0 takes a free one. On Colab and JupyterHub, the notebook's own port forwarding carries it.
    """
    require_extra()
    if not isinstance(llm, LLM):
        raise InputError(f"panel() takes an LLM, not a {type(llm).__name__}: load one with wb.LLM(model).")
    height = check_int("height", height, 100)
    started = Panel(llm, bind(port))
    if in_notebook():
        _show(started._address, height)
    return started


def _show(address: Address, height: int) -> None:
    from IPython.display import HTML, display

    if address.on_colab:
        colab = import_module("google.colab.output")
        colab.serve_kernel_port_as_iframe(address.port, path=address.path, height=height)
        return
    root = address.hub_proxy or address.loopback
    frame = _FRAME.format(
        url=root + address.path,
        check=f"{root}/{address.key}/running",
        on_hub="yes" * bool(address.hub_proxy),
        height=height,
        script=Markup(Path(__file__).with_name("frame.js").read_text(encoding="utf-8")),
    )
    display(HTML(str(frame)))


def require_extra() -> None:
    hosting.require_packages("The panel", "lab", "gradio")


def bind(port: int) -> socket.socket:
    return hosting.bind("127.0.0.1", port, listen=True)


class Panel(hosting.HttpHost):
    """A running panel, at `url`. It runs until `close()`, or the end of a `with` block."""

    def __init__(self, llm: LLM, bound: socket.socket) -> None:
        from workbench.webui.access import guarded
        from workbench.webui.app import App

        self._address = Address(bound.getsockname()[1])
        self.url = self._address.loopback + self._address.path
        with hosting.starting(llm._runtime, bound):
            # The folder outlives the panel, because copied Python names the files in it.
            self._app = App(llm, Path(tempfile.mkdtemp(prefix="workbench-panel-")).resolve())
            asgi = guarded(self._app.asgi, self._address)
            # Gradio's own launch() obeys environment variables that share or block, and gives up after 5 s.
            super().__init__(asgi, bound, access_log=False, timeout_graceful_shutdown=5)

    def close(self) -> None:
        """Stop the answers that are streaming, and free the port. The model stays loaded."""
        self._app.stop_answers()
        super().close()

    def __repr__(self) -> str:
        return f"Panel({self.url!r}{', closed' * self._stopped.is_set()})"

    def _abort_requests(self) -> None:
        self._app.end_event_streams()
