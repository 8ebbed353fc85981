"""A sweep's pictures and videos: known by their content, and decoded only while they are needed."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workbench import media
from workbench.errors import InputError
from workbench.media import MediaOptions
from workbench.media.digest import content_digest
from workbench.media.images import arrays
from workbench.media.images.loading import decode_picture
from workbench.media.sources.files import MediaFile
from workbench.prompt import Kind
from workbench.runtime.parsing import media_item
from workbench.runtime.query import MediaItem, Source
from workbench.sweep.datasets.pictures import StoredPicture
from workbench.sweep.storage.folder import Scratch


@dataclass(frozen=True)
class Input:
    name: str = field(compare=False)
    kind: Kind
    sha256: str
    options: MediaOptions  # its own, if it came as a message part
    presized: bool
    content: Any = field(compare=False, repr=False)  # a MediaFile, or the caller's own object
    scratch: Scratch | None = field(default=None, compare=False, repr=False)  # holds a download

    @classmethod
    def of(cls, given: Any, unnamed: str, scratch: Scratch) -> Input:
        item = media_item(given)
        source = item.source
        content = media.resolve(source.content)
        sha256 = content_digest(content)
        name = getattr(content, "filename", None) or unnamed
        if isinstance(content, MediaFile):
            name = unnamed if content.name.startswith("<") else content.name
            if isinstance(content.content, bytes):
                # A dataset of URLs need not fit in memory, and each is fetched once.
                path = scratch.path / f"{sha256}-{id(content)}"
                try:
                    path.write_bytes(content.content)
                except OSError as error:
                    raise OSError(
                        error.errno,
                        f"Cannot keep {name} in {scratch.path}: {error.strerror}. "
                        "Make room, or set TMPDIR to a folder that has some.",
                    ) from error
                content = MediaFile(name, path)
        return cls(str(name), source.kind, sha256, item.options, source.presized, content, scratch)

    @property
    def key(self) -> str:
        """What a cell's id and seed know it by."""
        return self.sha256

    def open(self) -> MediaItem:
        """A new source, which decodes on first use and is freed with the last request that holds it."""
        return MediaItem(_SweepSource(self), self.options)

    def portable(self) -> Input:
        """The same with its bytes inside, for a machine that cannot see this one's files."""
        return replace(self, content=_inlined(self.content), scratch=None)


class StoredInput:
    """A picture inside a table. It is known by its place there, and is hashed only once it is read."""

    __slots__ = ("_picture", "_sha256", "key", "kind", "name")
    options = MediaOptions()

    def __init__(self, picture: StoredPicture) -> None:
        self._picture, self._sha256 = picture, ""
        self.name, self.kind, self.key = picture.name, picture.column.kind, picture.place

    @property
    def content(self) -> MediaFile:
        file = MediaFile(self.name, media.resolve(self._picture.read()).content)
        sha256 = content_digest(file)
        if self._sha256 not in ("", sha256):
            raise InputError(f"{self.name} has changed since the sweep began: run it again.")
        self._sha256 = sha256
        return file

    @property
    def sha256(self) -> str:
        return self._sha256 or content_digest(self.content)

    def open(self) -> MediaItem:
        return MediaItem(_StoredSource(self), self.options)

    def portable(self) -> Input:
        content = _inlined(self.content)
        return Input(self.name, self.kind, self.sha256, self.options, False, content)


class _StoredSource(Source):
    def __init__(self, known: StoredInput) -> None:
        super().__init__(known.kind, None)
        self._known = known

    def _unchanged_content(self) -> Any:
        self.content = self._known.content
        return self.content


class _SweepSource(Source):
    def __init__(self, known: Input) -> None:
        super().__init__(known.kind, known.content, known.presized, known.sha256)
        self._known = known  # it keeps a download's folder alive

    def _change_message(self) -> str:
        return f"{self._known.name} has changed since the sweep began: run it again."


def _inlined(content: Any) -> Any:
    if isinstance(content, list):
        return [_inlined(frame) for frame in content]
    if isinstance(content, MediaFile) and isinstance(content.content, Path):
        with content.open() as stream:
            return MediaFile(content.name, stream.read())
    if isinstance(content, MediaFile | media.Video):
        return content
    # Pickling a PIL image can drop what tells its orientation, and a tensor may be on a card.
    return arrays.to_numpy(content) if arrays.is_array(content) else decode_picture(content)
