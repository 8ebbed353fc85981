"""Start the panel, show it in a notebook, and stop it."""

from __future__ import annotations

import socket
import sys
import tempfile
from pathlib import Path

from workbench import hosting
from workbench.checks import check_int
from workbench.errors import InputError
from workbench.llm import LLM

_FRAME = (
    '<iframe class="wb-panel" src="{url}" title="vlm-workbench" width="100%" height="{height}" '
    'allow="clipboard-write" style="border:0"></iframe>'
    '<a href="{url}" target="_blank">Open the panel in a tab</a>'
)


def panel(llm: LLM, *, port: int = 0, height: int = 860) -> Panel:
    """Start the panel on 127.0.0.1. In a notebook it appears under the cell, `height` pixels tall.

    Port 0 takes a free one.
    """
    require_extra()
    if not isinstance(llm, LLM):
        raise InputError(f"panel() takes an LLM, not a {type(llm).__name__}: load one with wb.LLM(model).")
    height = check_int("height", height, 100)
    started = Panel(llm, bind(port))
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if hasattr(shell, "kernel"):
        from IPython.display import HTML, display

        display(HTML(_FRAME.format(url=started.url, height=height)))
    return started


def require_extra() -> None:
    hosting.require_packages("The panel", "lab", "gradio")


def bind(port: int) -> socket.socket:
    return hosting.bind("127.0.0.1", port, listen=True)


class Panel(hosting.HttpHost):
    """A running panel, at `url`. It runs until `close()`, or the end of a `with` block."""

    def __init__(self, llm: LLM, bound: socket.socket) -> None:
        from workbench.webui.app import App

        self.url = f"http://127.0.0.1:{bound.getsockname()[1]}/"
        with hosting.starting(llm._runtime, bound):
            # The folder outlives the panel, because copied Python names the files in it.
            self._app = App(llm, Path(tempfile.mkdtemp(prefix="workbench-panel-")).resolve())
            # Gradio's own launch() obeys environment variables that share or block, and gives up after 5 s.
            super().__init__(self._app.asgi, bound, access_log=False, timeout_graceful_shutdown=5)

    def close(self) -> None:
        """Stop the answers that are streaming, and free the port. The model stays loaded."""
        self._app.stop_answers()
        super().close()

    def __repr__(self) -> str:
        return f"Panel({self.url!r}{', closed' * self._stopped.is_set()})"

    def _abort_requests(self) -> None:
        self._app.end_event_streams()
