"""A file in the panel. The model gets the file itself, and previews come from the same loader."""

from __future__ import annotations

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from markupsafe import Markup

from workbench import media
from workbench.cautions import caution, collecting
from workbench.errors import InputError
from workbench.prompt import Kind
from workbench.viz import contact_sheet, html

_PREVIEW_FRAMES = 4


@dataclass(frozen=True, eq=False)
class Attachment:
    path: Path
    name: str
    kind: Kind
    size: tuple[int, int]  # upright width and height
    thumbnail: Markup
    preview: Markup
    warnings: tuple[str, ...] = ()
    key: str = field(default_factory=lambda: secrets.token_hex(4))

    @classmethod
    def load(cls, path: Path, name: str | None = None) -> Attachment:
        """`name` is what the user calls the file."""
        name, cautions = name or path.name, list[str]()
        try:
            with collecting(cautions):
                kind = media.media_kind(path)
                if kind == "image":
                    first = whole = media.load_image(path)
                else:
                    video = _some_frames(path)
                    frames = [media.load_image(frame) for frame in video.frames]
                    first, whole = frames[0], contact_sheet(frames, [f"{t:.1f} s" for t in video.timestamps])
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from error
        warnings = tuple(message.replace(str(path), name) for message in cautions)
        for message in warnings:
            caution(message)
        return cls(
            path, name, kind, first.size, html.figure(first, max_side=160), html.figure(whole), warnings
        )

    @property
    def description(self) -> str:
        return "{}×{}".format(*self.size) + (" video" if self.kind == "video" else "")


def with_names(message: str, files: Iterable[Attachment]) -> str:
    """The message with the user's name for each file in place of its path."""
    for file in files:
        message = message.replace(str(file.path), file.name)
    return message


def _some_frames(path: Path) -> media.Video:
    try:
        return media.load_video(path, nframes=_PREVIEW_FRAMES)
    except InputError:
        # Either it has fewer frames than that, or this raises the real cause.
        return media.load_video(path)
