"""Turn the ways people name a file into bytes that can be read more than once."""

import base64
import io
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, unquote_to_bytes

from workbench.errors import InputError
from workbench.media.sources import limits
from workbench.media.sources.download import AddressCheck, download, url_name

_HEAD_BYTES = 1024
_CHUNK_BYTES = 1 << 20
# Not urlsplit, which would copy and cache a data URL of many megabytes.
_SCHEME = re.compile(r"\s*(?ai:(https?(?=://)|data|file(?=:/)):)")


@dataclass(frozen=True)
class MediaFile:
    """An encoded picture or video, on disk or in memory, and what errors call it."""

    name: str
    content: Path | bytes = field(repr=False)

    def open(self) -> BinaryIO:
        if isinstance(self.content, bytes):
            return io.BytesIO(self.content)
        try:
            return self.content.open("rb")
        except OSError as error:
            raise InputError(f"Cannot open {self.name}: {error.strerror}. Check the file.") from error

    def head(self) -> bytes:
        with self.open() as stream:
            head = stream.read(_HEAD_BYTES)
        if not head:
            raise InputError(f"{self.name} is empty (0 bytes). Copy or download it again.")
        return head


def resolve(source: Any, *, check_address: AddressCheck | None = None) -> Any:
    """Fetch a URL or read a file object, once. Every media function accepts the result.

    Decoded sources (PIL images, arrays, a Video) come back as they are, and a list item by item.
    """
    if isinstance(source, list | tuple):
        limits.check_nesting("The media", source)
        return [resolve(item, check_address=check_address) for item in source]
    if isinstance(source, str):
        if url_scheme(source) in ("http", "https"):
            return MediaFile(url_name(source.strip()), download(source.strip(), check_address))
        if url_scheme(source) == "data":
            return _from_data_url(source)
        paths = possible_paths(source)
        return _from_path(paths[0] if os.path.exists(os.path.expanduser(paths[0])) else paths[-1])
    if isinstance(source, os.PathLike):
        return _from_path(os.fsdecode(source))
    if isinstance(source, bytes | bytearray | memoryview):
        size = memoryview(source).nbytes
        name = f"<{size:,} bytes>"
        limits.FILE_BYTES.check(name, size, "Use a smaller file")
        return MediaFile(name, bytes(source))
    if hasattr(source, "read"):
        return _from_stream(source)
    return source


def url_scheme(source: str) -> str | None:
    """One of http, https, data and file, or None for a path."""
    return match[1].lower() if (match := _SCHEME.match(source)) else None


def possible_paths(source: str) -> list[str]:
    """What a path or a file URL may mean, the likeliest first. This does not look at the disk."""
    if url_scheme(source) != "file":
        return [source]
    path = source.strip()[len("file:") :].removeprefix("//localhost").removeprefix("//")
    path = path.removeprefix("/") if os.name == "nt" else path
    # Qwen's examples write "file://" + path with nothing escaped, so the literal reading comes first.
    return [path, unquote(path)]


def file_inside(folder: Path, path: str) -> Path | None:
    """The regular file that a path leads to, if both lie in `folder`."""
    with suppress(OSError, ValueError, RuntimeError):
        root = folder.resolve()
        # ".." is removed as text first, so that nothing outside is even looked up.
        written = Path(os.path.normpath(folder / path))
        if written.is_relative_to(folder) or written.is_relative_to(root):
            real = written.resolve(strict=True)
            if real.is_relative_to(root) and real.is_file():
                return real
    return None


def _from_path(typed: str) -> MediaFile:
    name = typed if len(typed) <= 300 else f"{typed[:40]}... ({len(typed):,} characters)"
    path = os.path.expanduser(typed)
    if not os.path.lexists(path):
        # "Copy as path" and dragging into a terminal add quotes or a space.
        path = os.path.expanduser(typed.strip().strip("'\""))
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "not a valid path"
        raise InputError(
            f"Cannot open '{name}': {reason}. Give the path of a file, or an http(s), file or data URL."
        ) from None
    if not stat.S_ISREG(status.st_mode):
        what = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a pipe"
        raise InputError(f"{name} is {what}. Give a file, or a list of files.")
    limits.FILE_BYTES.check(name, status.st_size, "Use a smaller file")
    return MediaFile(name, Path(path).absolute())


def _from_data_url(url: str) -> MediaFile:
    name = f"<data URL of {len(url):,} characters>"
    header, comma, payload = url.partition(",")
    if not comma:
        raise InputError(f"{name} has no comma. Write it as data:image/png;base64,<data>.")
    limits.check_held_bytes(name, len(payload) * 3 // 4)
    data = unquote_to_bytes(payload)
    if header.lower().endswith(";base64"):
        try:
            data = _from_base64(data)
        except ValueError as error:
            raise InputError(
                f"{name} is not valid base64 ({error}). Build it with base64.b64encode(data).decode()."
            ) from None
    return MediaFile(name, data)


def _from_base64(text: bytes) -> bytes:
    """In pieces: each call holds the GIL, and one long call would stall a server's other streams."""

    def pieces(whole: bytes) -> Iterator[bytes]:
        return (whole[start : start + _CHUNK_BYTES] for start in range(0, len(whole), _CHUNK_BYTES))

    # Line breaks, missing padding and the URL-safe alphabet are all common.
    standard = bytes.maketrans(b"-_", b"+/")
    letters = b"".join(piece.translate(standard, b" \t\r\n") for piece in pieces(text)).rstrip(b"=")
    if b"=" in letters:
        raise ValueError("it has padding before its end")
    padded = (piece + b"=" * (-len(piece) % 4) for piece in pieces(letters))
    return b"".join(base64.b64decode(piece, validate=True) for piece in padded)


def _from_stream(stream: Any) -> MediaFile:
    name = getattr(stream, "name", None)
    name = name if isinstance(name, str) else f"<{type(stream).__name__}>"
    if isinstance(stream, io.TextIOBase):
        raise InputError(f"{name} is open in text mode. Open it with 'rb'.")
    held = io.BytesIO()
    try:
        # From the start, as Pillow does: a buffer that was just written stands at its end.
        if hasattr(stream, "seekable") and stream.seekable():
            stream.seek(0)
        while chunk := stream.read(_CHUNK_BYTES):
            limits.check_held_bytes(name, held.tell() + len(chunk))
            held.write(chunk)
    except InputError:
        raise
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"Cannot read {name}: {error}. Pass an open binary file, or its path.") from error
    return MediaFile(name, held.getvalue())
