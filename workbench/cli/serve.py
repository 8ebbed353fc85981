"""Serve a model over the OpenAI API.

SIGTERM or Ctrl-C lets running requests finish, and a second one aborts them.
"""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
import time

from workbench.cli import flags
from workbench.server.settings import Settings

SERVER_FLAGS: flags.Flags = {
    "api_key": (str, "the key that clients must send (default: $WORKBENCH_API_KEY, or none)"),
    "allowed_local_media_path": (str, "the one folder that requests may read files from"),
    "max_body_bytes": (int, f"the largest request body (default: {Settings.max_body_bytes >> 20} MiB)"),
    "max_download_bytes": (
        int,
        f"what one request's URLs may add up to (default: {Settings.max_download_bytes >> 20} MiB)",
    ),
    "max_concurrent_requests": (
        int,
        f"running and queued; more get a 429 (default: {Settings.max_concurrent_requests})",
    ),
}
_ENGINE_FLAGS: flags.Flags = {
    "seed": (int, "seeds the requests that bring none"),
    "trust_remote_code": (bool, "accepted as in vLLM; no model here needs remote code, and none is run"),
}
_LIST_FLAGS = {
    "served_model_name": "the names that requests may give as model (default: MODEL)",
    "allowed_private_media_hosts": "private hosts or networks that media may come from, as in 10.0.0.0/8",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub name, a folder, or shapes")
    parser.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    for name, text in _LIST_FLAGS.items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="X", help=text)
    flags.add_flags(parser, "server", SERVER_FLAGS)
    flags.add_flags(parser, "engine", {**flags.MODEL_FLAGS, **_ENGINE_FLAGS})


def run(args: argparse.Namespace) -> None:
    from workbench.server.background import Server, bind, require_extra

    # A missing package, a bad setting or a busy port should not wait for the model to load.
    require_extra()
    given = {"api_key": os.environ.get("WORKBENCH_API_KEY"), **flags.given(args, SERVER_FLAGS)}
    given["served_model_name"] = args.served_model_name or args.model
    settings = Settings(**given, allowed_private_media_hosts=args.allowed_private_media_hosts, keep_results=0)
    with bind(args.host, args.port) as bound, flags.load_llm(args, _ENGINE_FLAGS) as llm:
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
