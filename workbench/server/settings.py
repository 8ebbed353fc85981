"""What a server allows, and how much it holds."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from workbench.checks import check_int
from workbench.errors import InputError


@dataclass(kw_only=True)
class Settings:
    api_key: str | None = field(default=None, repr=False)
    served_model_name: str | Sequence[str] = ()
    allowed_local_media_path: str | os.PathLike[str] | None = None
    allowed_private_media_hosts: str | Sequence[str] = ()
    max_body_bytes: int = 64 << 20
    max_download_bytes: int = 256 << 20  # for all the URLs of one request
    max_concurrent_requests: int = 256  # from the first byte of the body to the last of the answer
    keep_results: int = 64
    keep_result_bytes: int = 1 << 30

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (isinstance(key, str) and key and all("!" <= char <= "~" for char in key)):
            raise InputError("api_key must be one or more ASCII characters, with no spaces.")
        self.served_model_name = _names("served_model_name", self.served_model_name)
        self.allowed_private_media_hosts = _names(
            "allowed_private_media_hosts", self.allowed_private_media_hosts
        )
        if (folder := self.allowed_local_media_path) is not None:
            if not (isinstance(folder, str | os.PathLike) and os.path.isdir(os.path.expanduser(folder))):
                raise InputError(
                    f"allowed_local_media_path={folder!r} is not a folder: give one that exists."
                )
            self.allowed_local_media_path = os.path.abspath(os.path.expanduser(folder))
        for name in "max_body_bytes", "max_concurrent_requests":
            check_int(name, getattr(self, name), 1)
        for name in "max_download_bytes", "keep_results", "keep_result_bytes":
            check_int(name, getattr(self, name), 0)


def _names(setting: str, given: object) -> tuple[str, ...]:
    listed = [given] if isinstance(given, str) else given
    if not isinstance(listed, list | tuple) or not all(isinstance(name, str) and name for name in listed):
        raise InputError(f"{setting}={given!r}: give a name, or a list of names.")
    return tuple(listed)
