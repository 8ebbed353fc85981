"""What a dataset's columns are called, and which role each one has."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from workbench.checks import check_names
from workbench.errors import InputError

Roles = dict[str, tuple[str, ...]]

# What a column may be called. Of two names for one role, the earlier wins.
ROLES: Roles = {
    "media": (
        *("media", "image", "images", "video", "picture", "photo", "image_path", "video_path", "image_file"),
        *("file_name", "filename", "file_path", "file", "path", "image_url", "url"),
    ),
    "prompt": ("prompt", "question", "query"),
    "expected": ("expected", "expected_answer", "answer", "answers"),
    "box": ("box", "expected_box", "bbox", "boxes", "bboxes", "expected_boxes"),
    "options": ("options", "choices"),
    "turns": ("conversations", "messages"),
}
_TAKE_SEVERAL = ("media", "box", "options")


@lru_cache(4096)
def column_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip("\ufeff \t\n\xa0").casefold())


def read_columns(columns: Any) -> Roles:
    """`columns=` as names by role. The command and the magic write it as "media=img,expected=label"."""
    if isinstance(columns, str):
        pairs = [pair.split("=", 1) for pair in columns.split(",")]
        if all(len(pair) == 2 for pair in pairs):
            columns = {role.strip(): names.split("+") if names.strip() else None for role, names in pairs}
    if not isinstance(columns, Mapping | None):
        raise InputError(
            f"columns={columns!r}: give each role its column, as in {{'media': 'img'}} or media=img."
        )
    check_names("role", columns or {}, ROLES)
    chosen = {}
    for role, given in (columns or {}).items():
        names = () if given is None else given if isinstance(given, list | tuple) else [given]
        if len(names) > 1 and role not in _TAKE_SEVERAL:
            raise InputError(f"columns= gives {role} the columns {given!r}, but it takes one.")
        chosen[role] = tuple(column_name(str(name)) for name in names)
    return chosen


def with_chosen(chosen: Roles) -> Roles:
    """The names that each role goes by. A chosen column loses the role that its name would give it."""
    taken = {name for names in chosen.values() for name in names}
    return {
        role: tuple(name for name in names if name not in taken) for role, names in ROLES.items()
    } | chosen
