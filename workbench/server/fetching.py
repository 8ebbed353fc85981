"""Decide which files and addresses a request may reach, and fetch its media.

The loader opens any path or URL that it is given, so no string from the wire is passed on to it.
"""

import contextlib
import threading
from concurrent.futures import CancelledError
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from pathlib import Path
from typing import Any

from workbench.errors import InputError
from workbench.media.images.loading import open_picture
from workbench.media.messages import FrameList
from workbench.media.sources import limits
from workbench.media.sources.download import download, url_name
from workbench.media.sources.files import MediaFile, file_inside, possible_paths, resolve, url_scheme
from workbench.prompt import Kind
from workbench.server.settings import Settings

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24")  # older Pythons call most of it global
_JOINED_FRAMES = "data:video/jpeg;base64,"  # how vLLM sends a list of frames


class Fetcher:
    """The media of one request. Once `abandoned` is set, nothing more is fetched."""

    def __init__(self, settings: Settings, abandoned: threading.Event) -> None:
        self._settings = settings
        self._abandoned = abandoned
        self._downloaded = 0
        self._pixels = 0
        self.video_bytes = 0  # encoded video in memory, which a result holds on to

    def fetch(self, kind: Kind, source: Any) -> MediaFile | list[MediaFile]:
        if kind == "image":
            file = self._file(source)
            # Pictures stay decoded, and a small file can unpack to a gigabyte.
            with open_picture(file) as picture:
                self._pixels += picture.width * picture.height
            limits.PIXELS.check("The request's set of pictures", self._pixels, "Send fewer or smaller ones")
            return file
        if isinstance(source, str) and source.startswith(_JOINED_FRAMES):
            frames = source.removeprefix(_JOINED_FRAMES)
            limits.FRAMES.check("The video", frames.count(",") + 1, "Send fewer")
            source = [f"data:image/jpeg;base64,{frame}" for frame in frames.split(",")]
        listed = source if isinstance(source, list) else [source]
        limits.FRAMES.check("The video", len(listed), "Send fewer")
        files = [self._file(entry) for entry in listed]
        self.video_bytes += sum(len(file.content) for file in files if isinstance(file.content, bytes))
        if isinstance(source, FrameList):
            return FrameList(files, source.raw_fps)
        return files if isinstance(source, list) else files[0]

    def _file(self, source: Any) -> MediaFile:
        if self._abandoned.is_set():
            raise CancelledError
        if not isinstance(source, str):
            raise InputError("A picture, video or frame is given as a string: an http(s), data or file URL.")
        source = source.strip()
        if url_scheme(source) == "data":
            return resolve(source)
        if url_scheme(source) in ("http", "https"):
            room = self._settings.max_download_bytes - self._downloaded
            content = download(source, self.check_address, room)
            self._downloaded += len(content)
            return MediaFile(url_name(source), content)
        return self._local_file(source)

    def check_address(self, host: str, address: str) -> None:
        ip = ip_address(address)
        for allowed in self._settings.allowed_private_media_hosts:
            if allowed.lower() == host.lower():
                return
            with contextlib.suppress(ValueError):  # a name, not a network
                if ip in ip_network(allowed, strict=False):
                    return
        if not _is_public(ip):
            raise InputError(
                f"{host} is not a public address, so this server does not fetch from it. "
                "Send a data URL, or start the server with --allowed-private-media-hosts."
            )

    def _local_file(self, source: str) -> MediaFile:
        folder = self._settings.allowed_local_media_path
        if folder is None:
            raise InputError(
                "This server reads no local files. Send an http(s) or data URL, "
                "or start the server with --allowed-local-media-path."
            )
        for path in possible_paths(source):
            if (found := file_inside(Path(folder), path)) is not None:
                limits.FILE_BYTES.check(path, found.stat().st_size, "Use a smaller file")
                return MediaFile(path, found)
        # One answer for missing and forbidden alike, so that it tells nothing about the disk.
        raise InputError(
            f"{source[:200]!r} is not a file in the folder that --allowed-local-media-path names. "
            "Give one that is, or send a data URL."
        )


def _is_public(ip: IPv4Address | IPv6Address) -> bool:
    if isinstance(ip, IPv4Address):
        return ip.is_global and not ip.is_multicast and ip not in _PROTOCOL_ASSIGNMENTS
    wrapped = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
    return _is_public(wrapped) if wrapped else ip.is_global and ip in _GLOBAL_UNICAST
