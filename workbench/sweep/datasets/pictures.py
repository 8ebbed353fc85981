"""Recognise the ways that a dataset's cell holds or names a picture or video."""

import base64
import mimetypes
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image

from workbench.errors import InputError
from workbench.media.sources import formats
from workbench.media.sources.files import file_inside, url_scheme
from workbench.prompt import Kind

_URL = re.compile(r"(?i)\s*(https?|file|data):")
_BASE64 = re.compile(r"\s*([A-Za-z0-9+/]{64})")
_SUFFIX = re.compile(r"(\.\w{2,5})['\"\]\s]*$")


@dataclass(slots=True)
class StoredColumn:
    """A table's column of pictures or videos."""

    name: str
    kind: Kind
    read: Callable[[int, int | None], Any]  # by row, and by position if the row holds a list


@dataclass(slots=True)
class StoredPicture:
    """A picture or video inside a table, which is left there until a cell needs it."""

    column: StoredColumn
    path: str  # the file that it once was, or ""
    row: int
    item: int | None = None

    @property
    def name(self) -> str:
        return self.path or self.place

    @property
    def place(self) -> str:
        """Tells it from the others in its dataset."""
        number = "" if self.item is None else f", number {self.item + 1}"
        return f"{self.column.name} of row {self.row + 1}{number}"

    def read(self) -> Any:
        return self.column.read(self.row, self.item)


def has_media_name(name: str) -> bool:
    return _is_media_suffix(os.path.splitext(name)[1])


@lru_cache(1024)
def _is_media_suffix(suffix: str) -> bool:
    return (mimetypes.guess_type("file" + suffix)[0] or "").startswith(("image/", "video/"))


def is_media_head(head: bytes) -> bool:
    return bool(formats.picture_format(head) or formats.video_format(head))


def is_base64_picture(text: str) -> bool:
    return bool((start := _BASE64.match(text)) and formats.picture_format(base64.b64decode(start[1])))


def is_embedded(value: Any) -> bool:
    """Whether it is a picture itself, or a list with one, and not just a name."""
    if isinstance(value, str):
        start = value[:80].lstrip("['\" ")
        return start.startswith(("data:image/", "data:video/")) or is_base64_picture(start)
    if value is None or isinstance(value, int | float):
        return False
    if isinstance(value, StoredPicture | Image.Image):
        return True
    if isinstance(value, bytes | bytearray | memoryview):
        return is_media_head(bytes(value[:1024]))
    if isinstance(value, Mapping):
        return is_embedded(value.get("bytes"))
    return getattr(value, "ndim", 0) >= 3 or any(map(is_embedded, _items(value)))


def holds_media(value: Any) -> bool:
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    if isinstance(value, str):
        name = re.split("[?#]", value, maxsplit=1)[0] if value.startswith("http") else value
        return bool((found := _SUFFIX.search(name[-12:])) and _is_media_suffix(found[1])) or is_embedded(
            value
        )
    if isinstance(value, Mapping):
        return any(holds_media(value.get(key)) for key in ("bytes", "path", "url", "src", "image", "video"))
    return is_embedded(value) or any(map(holds_media, _items(value)))


def _items(value: Any) -> Any:
    is_array = getattr(value, "ndim", 0) == 1 and value.dtype == object  # as pandas holds Parquet's lists
    return value if is_array or isinstance(value, list | tuple) else ()


def fill_repeated_pictures(rows: list[dict[str, Any]]) -> None:
    """VLMEvalKit stores a picture once. Later rows give its row's "index" as their "image"."""
    stored = {
        str(row["index"]): image
        for row in rows
        if "index" in row and isinstance(image := row.get("image"), str) and is_embedded(image)
    }
    for row in rows if stored else ():
        if isinstance(image := row.get("image"), str | int) and str(image) in stored:
            row["image"] = stored[str(image)]


def located(item: Any, base: Path, uploads: Path | None = None) -> Any:
    """The item in a form that `ask` takes, with a relative path found under `base`.

    A dataset that was uploaded may hold its pictures, or name files in `uploads`, and nothing else.
    """
    if isinstance(item, Mapping) and item and item.keys() <= {"bytes", "path"}:  # Hugging Face's form
        item = item.get("bytes") or item.get("path")
        if not item:
            raise InputError("the picture has neither bytes nor a path: fill one in.")
    if isinstance(item, str) and is_base64_picture(item):
        with suppress(ValueError):
            return base64.b64decode(item + "==")
        raise InputError("the picture's base64 text is cut short: export it again.")
    if uploads is not None:
        return _among_uploads(item, base, uploads)
    if isinstance(item, os.PathLike):
        return base / Path(item).expanduser()
    if not isinstance(item, str) or _URL.match(item):
        return item
    spellings = [base / os.path.expanduser(path) for path in _spellings(item)]
    return str(next((path for path in spellings if os.path.exists(path)), spellings[0]))


def uploaded_file(name: str, base: Path, uploads: Path) -> Path | None:
    return next(filter(None, (file_inside(uploads, str(base / path)) for path in _spellings(name))), None)


def _among_uploads(item: Any, base: Path, uploads: Path) -> Any:
    """The loader opens any path or URL, also inside a list or a message part, so it gets none unchecked."""
    if isinstance(item, bytes) or (isinstance(item, str) and url_scheme(item) == "data"):
        return item
    if not isinstance(item, str):
        raise InputError(
            f"the media is a {type(item).__name__}, but an uploaded dataset takes a file's name or its bytes."
        )
    if url_scheme(item):
        raise InputError("an uploaded dataset cannot name a URL: upload the file, and write its name.")
    if found := uploaded_file(item, base, uploads):
        return str(found)
    # One answer for missing and forbidden alike, so that it tells nothing about the disk.
    raise InputError(
        f"{item[:200]!r} is not among the uploaded files: upload it, and write its path from the table. "
        "A file keeps its folder only if you upload that folder."
    )


def _spellings(path: str) -> tuple[str, str]:
    return path.strip(), path.strip().replace("\\", "/")
