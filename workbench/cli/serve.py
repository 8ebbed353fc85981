"""Serve a model over the OpenAI API.

SIGTERM or Ctrl-C lets running requests finish, and a second one aborts them.
"""

import argparse
import logging
import os
import signal
import sys
import time

from workbench.cli import flags
from workbench.server.settings import Settings

SERVER_FLAGS = flags.flags_of(Settings())


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder, or shapes")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    flags.add_flags(parser, "server", SERVER_FLAGS)
    flags.add_flags(parser, "engine", flags.ENGINE_FLAGS)


def run(args: argparse.Namespace) -> None:
    from workbench.server.background import Server, bind, require_extra

    # A missing package, a bad setting or a busy port should not wait for the model to load.
    require_extra()
    defaults = {"api_key": os.environ.get("WORKBENCH_API_KEY"), "served_model_name": args.model}
    settings = Settings(**defaults | flags.given(args, SERVER_FLAGS), keep_results=0)
    with bind(args.host, args.port) as bound, flags.load_llm(args, flags.ENGINE_FLAGS) as llm:
        _log_requests()
        server = Server(llm._runtime, bound, settings)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            print(f"Serving {server.model} at {server.base_url}", flush=True)
            while not server._stopped.is_set():
                time.sleep(0.2)
            raise OSError("The server stopped by itself.")
        except KeyboardInterrupt:
            print("Finishing the running requests. Interrupt again to abort them.", file=sys.stderr)
            server.close()


def _log_requests() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("workbench.server")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
