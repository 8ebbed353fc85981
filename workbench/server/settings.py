"""What a server allows, and how much it holds."""

# ruff: noqa: RUF009  # setting() returns a dataclass field
import os
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.checks import Kind, check_settings, setting, whole
from workbench.errors import InputError


def _check_key(name: str, key: object) -> str:
    if not (isinstance(key, str) and key and all("!" <= char <= "~" for char in key)):
        raise InputError(f"{name} must be one or more ASCII characters, with no spaces.")
    return key


def _check_folder(name: str, folder: object) -> str:
    if not (isinstance(folder, str | os.PathLike) and os.path.isdir(os.path.expanduser(folder))):
        raise InputError(f"{name}={folder!r} is not a folder: give one that exists.")
    return os.path.abspath(os.path.expanduser(folder))


def _check_names(name: str, given: object) -> tuple[str, ...]:
    listed = [given] if isinstance(given, str) else given
    if not isinstance(listed, list | tuple) or not all(isinstance(text, str) and text for text in listed):
        raise InputError(f"{name}={given!r}: give a name, or a list of names.")
    return tuple(listed)


_KEY, _FOLDER, _NAMES = Kind(str, _check_key), Kind(str, _check_folder), Kind(str, _check_names, is_list=True)


@dataclass(kw_only=True)
class Settings:
    api_key: str | None = setting(
        None, _KEY, "the key that clients must send (default: $WORKBENCH_API_KEY, or none)", secret=True
    )
    served_model_name: str | Sequence[str] = setting(
        (), _NAMES, "the names that requests may give as model (default: MODEL)"
    )
    allowed_local_media_path: str | os.PathLike[str] | None = setting(
        None, _FOLDER, "the one folder that requests may read files from"
    )
    allowed_private_media_hosts: str | Sequence[str] = setting(
        (), _NAMES, "private hosts or networks that media may come from, as in 10.0.0.0/8"
    )
    max_body_bytes: int = setting(64 << 20, whole(1), "the largest request body")
    max_download_bytes: int = setting(256 << 20, whole(0), "what one request's URLs may add up to")
    # A request counts from the first byte of its body to the last of its answer.
    max_concurrent_requests: int = setting(256, whole(1), "running and queued; more get a 429")
    keep_results: int = setting(64, whole(0), "how many results to keep for inspection", flag=False)
    keep_result_bytes: int = setting(1 << 30, whole(0), "the memory that they may hold", flag=False)

    def __post_init__(self) -> None:
        check_settings(self)
