"""Open the panel: chat, attention maps and comparisons in a browser. It listens on 127.0.0.1 only."""

import argparse
import signal
import time

from workbench.cli import flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--port", type=int, default=7860, help="0 takes a free one (default: 7860)")
    flags.add_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    from workbench.webui.hosting import Panel, bind, require_extra

    # A missing package or a busy port should not wait for the model to load.
    require_extra()
    with bind(args.port) as bound, flags.load_llm(args) as llm, Panel(llm, bound) as panel:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            print(f"The panel is at {panel.url} (Ctrl+C stops it)", flush=True)
            if proxy := panel._address.hub_proxy:
                print(
                    f"On this JupyterHub, add {proxy}{panel._address.path} to the hub's host name. "
                    "That needs jupyter-server-proxy in the environment of your Jupyter server.",
                    flush=True,
                )
            while panel._thread.is_alive():
                time.sleep(0.2)
        except KeyboardInterrupt:
            return
        raise OSError("The panel stopped by itself.")
