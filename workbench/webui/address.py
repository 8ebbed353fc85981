"""Where a browser finds the panel: on this machine, or through a hosted notebook's own port forwarding."""

import os
import secrets
import sys


class Address:
    def __init__(self, port: int) -> None:
        self.port = port
        self.key = secrets.token_hex(16)
        self.on_colab = "google.colab" in sys.modules  # its kernel imports this when it starts
        self._hub_prefix = os.environ.get("JUPYTERHUB_SERVICE_PREFIX")  # such as /user/NAME/

    @property
    def is_forwarded(self) -> bool:
        return self.on_colab or bool(self._hub_prefix)

    @property
    def path(self) -> str:
        """The page's path at the port."""
        return f"/{self.key}/" if self.is_forwarded else "/"

    @property
    def loopback(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def hub_proxy(self) -> str | None:
        """The path at which jupyter-server-proxy serves the port, if this is a JupyterHub."""
        return f"{self._hub_prefix.rstrip('/')}/proxy/{self.port}" if self._hub_prefix else None
