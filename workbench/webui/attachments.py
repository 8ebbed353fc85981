"""A file in the panel. The model gets the file itself, and previews come from the same loader."""

from __future__ import annotations

import secrets
from dataclasses import dataclass, field
from pathlib import Path

from markupsafe import Markup

from workbench import media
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
    key: str = field(default_factory=lambda: secrets.token_hex(4))

    @classmethod
    def load(cls, path: Path, name: str | None = None) -> Attachment:
        """`name` is what the user calls the file."""
        name = name or path.name
        try:
            kind = media.media_kind(path)
            if kind == "image":
                first = whole = media.load_image(path)
            else:
                video = _some_frames(path)
                frames = [media.load_image(frame) for frame in video.frames]
                first, whole = frames[0], contact_sheet(frames, [f"{t:.1f} s" for t in video.timestamps])
        except InputError as error:
            raise InputError(str(error).replace(str(path), name)) from error
        return cls(path, name, kind, first.size, html.figure(first, max_side=160), html.figure(whole))


def _some_frames(path: Path) -> media.Video:
    try:
        return media.load_video(path, nframes=_PREVIEW_FRAMES)
    except InputError:
        # Either it has fewer frames than that, or this raises the real cause.
        return media.load_video(path)
