"""Run the panel on a thread of its own, show it in a notebook, and stop it."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
import tempfile
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Self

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
    if not find_spec("gradio"):
        raise InputError("The panel needs gradio: run pip install '.[lab]' in the vlm-workbench folder.")


def bind(port: int) -> socket.socket:
    """Claim a port on loopback. A browser that comes early waits until a Panel takes the socket."""
    port = check_int("port", port, 0, 65535)
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(
            f"Cannot listen on port {port}: {cause}. Choose another; 0 takes a free one."
        ) from None


class Panel:
    """A running panel, at `url`. It runs until `close()`, or the end of a `with` block."""

    def __init__(self, llm: LLM, bound: socket.socket) -> None:
        import uvicorn

        from workbench.webui.app import App

        try:
            if llm._runtime.engine.closed:
                raise InputError("This model has been closed: load it again.")
            # The folder outlives the panel, because copied Python names the files in it.
            self._app = App(llm, Path(tempfile.mkdtemp(prefix="workbench-panel-")).resolve())
        except BaseException:
            bound.close()
            raise
        self.url = f"http://127.0.0.1:{bound.getsockname()[1]}/"
        # Gradio's own launch() obeys environment variables that share or block, and gives up after 5 s.
        self._server = uvicorn.Server(
            uvicorn.Config(
                self._app.asgi,
                log_config=None,
                access_log=False,
                ws="none",
                proxy_headers=False,
                timeout_graceful_shutdown=5,
            )
        )
        self._thread = threading.Thread(target=self._run, args=[bound], name="workbench-panel", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the answers that are streaming, and free the port. The model stays loaded."""
        self._app.stop_answers()
        self._server.should_exit = True
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Panel({self.url!r}{'' if self._thread.is_alive() else ', closed'})"

    def _run(self, bound: socket.socket) -> None:
        async def serve() -> None:
            serving = asyncio.create_task(self._server.serve([bound]))
            while not (self._server.should_exit or serving.done()):
                await asyncio.sleep(0.1)
            self._app.hang_up()
            await serving

        with bound:
            asyncio.run(serve())
