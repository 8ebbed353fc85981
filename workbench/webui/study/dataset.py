"""Which upload is the dataset, how to read it, and what reading it came to."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from markupsafe import Markup

from workbench import media
from workbench.cautions import collecting
from workbench.errors import InputError
from workbench.sweep.datasets.pictures import StoredPicture
from workbench.sweep.datasets.rows import Row, Rows, read_dataset
from workbench.sweep.datasets.templates import as_asked
from workbench.viz import grid
from workbench.webui.study.uploads import Uploads

ROLES = {"media": "Picture", "prompt": "Prompt", "expected": "Answer", "box": "Box", "options": "Options"}
NO_COLUMN = "none"
_SAMPLES = 3


@dataclass(frozen=True)
class Source:
    uploads: Uploads
    dataset: str
    chosen: Mapping[str, str] = field(default_factory=dict)  # media_root, box_format and ROLES, as typed
    # In the names of its fields, so that the browser does not refill them from another dataset's.
    key: str = field(default_factory=lambda: secrets.token_hex(4))

    def arguments(self) -> dict[str, Any]:
        """The keywords of `llm.sweep` that say what to read."""
        chosen = {name: text.strip() for name, text in self.chosen.items() if text.strip()}
        arguments = {
            "dataset": self.uploads.path(self.dataset),
            "columns": {role: _columns(chosen[role]) for role in ROLES if role in chosen},
            "box_format": chosen.get("box_format"),
            "media_root": "media_root" in chosen and self.uploads.path(self.chosen["media_root"]),
        }
        return {name: value for name, value in arguments.items() if value}

    def rows(self) -> Rows:
        """A row that names anything but an uploaded file carries an error."""
        return read_dataset(**self.arguments(), uploads=self.uploads.folder)


class Sample(NamedTuple):
    """A row as it was understood."""

    picture: str  # HTML with its boxes drawn, or else text
    prompt: str
    expected: str


@dataclass(frozen=True)
class Reading:
    source: Source
    problem: str = ""
    summary: str = ""
    columns: Sequence[str] = ()
    taken: Mapping[str, Sequence[str]] = field(default_factory=dict)
    samples: Sequence[Sample] = ()
    warnings: Sequence[str] = ()

    @classmethod
    def of(cls, source: Source) -> Reading:
        warnings: list[str] = []
        shortened = source.uploads.shortened
        with collecting(warnings):
            try:
                rows = source.rows()
            except InputError as error:
                return cls(source, shortened(str(error)))
            samples = [_sample(row, source) for row in islice((r for r in rows if not r.error), _SAMPLES)]
        if errors := [row.error for row in rows if row.error]:
            warnings.insert(0, f"{len(errors):,} of {len(rows):,} rows will fail. The first: {errors[0]}")
        warnings = [*map(shortened, (*warnings, *rows.cautions))]
        return cls(source, "", rows.summary, rows.names, rows.taken, samples, warnings)


def _columns(text: str) -> str | list[str] | None:
    names = [name.strip() for name in text.split("+")]
    return None if text.lower() == NO_COLUMN else names if names[1:] else text


def _sample(row: Row, source: Source) -> Sample:
    row, picture = as_asked(row, None), Markup()
    try:
        for last in row.media[-1:]:  # boxes refer to the last
            file = media.resolve(last.read() if isinstance(last, StoredPicture) else last)
            if media.media_kind(file) == "video":
                picture = Markup("A video")
            else:
                image = media.load_image(file)
                picture = grid.marked(image, image.size, [], row.boxes)
    except InputError as error:
        picture = Markup.escape(source.uploads.shortened(str(error)))
    expected = (
        row.expected if isinstance(row.expected, str) else " | ".join(dict.fromkeys(row.expected or ()))
    )
    return Sample(picture, row.prompt or "", expected)
