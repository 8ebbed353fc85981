"""A dataset's rows: their media, prompt and what is expected. A row that is wrong carries its own error."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from pathlib import Path
from typing import Any

from workbench.checks import check_names
from workbench.errors import InputError
from workbench.grounding.regions import XYXY
from workbench.media.sources import limits
from workbench.media.sources.download import url_name
from workbench.sweep.datasets import choices
from workbench.sweep.datasets.columns import ROLES, Roles, read_columns, with_chosen
from workbench.sweep.datasets.pictures import (
    StoredPicture,
    fill_repeated_pictures,
    holds_media,
    is_embedded,
    located,
)
from workbench.sweep.datasets.tables import Table, read_table
from workbench.sweep.datasets.turns import first_exchange
from workbench.sweep.datasets.values import (
    BOX_FORMATS,
    NotCornersError,
    as_text,
    read_boxes,
    read_expected,
    unpacked,
)

READING_OPTIONS = ("columns", "box_format", "media_root")
_CORNERS = [("x1", "y1", "x2", "y2"), ("xmin", "ymin", "xmax", "ymax"), ("x_min", "y_min", "x_max", "y_max")]
_SIZES = [("x", "y", "w", "h"), ("x", "y", "width", "height")]
_SCALARS = (str, int, bool, type(None))


@dataclass(frozen=True)
class Choice:
    options: tuple[str, ...]
    columns: tuple[str, ...]  # that they came from
    letter: str | None = None  # of the right one


@dataclass(slots=True)
class Row:
    media: tuple[Any, ...] = ()
    names: tuple[str, ...] = ()  # of the media, as the dataset spells them
    prompt: str | None = None
    expected: str | list[str] | None = None
    boxes: tuple[XYXY, ...] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)  # those with no role
    place: str = ""  # empty outside a dataset
    error: str | None = None
    choice: Choice | None = None

    @property
    def box(self) -> XYXY | None:
        """Its box, if it has exactly one."""
        return self.boxes[0] if len(self.boxes) == 1 else None


class Rows(list[Row]):
    names: list[str]  # of the dataset's columns
    taken: dict[str, list[str]]  # those that were used, by role
    summary: str  # says the same in a sentence
    cautions: list[str]


def read_dataset(
    dataset: Any,
    columns: Any = None,
    box_format: Any = None,
    media_root: Any = None,
    uploads: Path | None = None,
) -> Rows:
    """Paths are relative to `media_root`, or else to the dataset's file. See docs/datasets.md.

    With `uploads`, a row fails if it names a URL, or a file outside that folder.
    """
    if isinstance(dataset, Rows):
        return dataset
    chosen = read_columns(columns)
    check_box_format(box_format)
    root = Path(media_root).expanduser() if isinstance(media_root, str | os.PathLike) else None
    if media_root is not None and not (root and os.path.isdir(root)):
        raise InputError(f"media_root={media_root!r} is not a folder: give the one that holds the pictures.")
    table = read_table(dataset, with_chosen(chosen), root, uploads)
    if not table.entries:
        raise InputError(f"The dataset {str(dataset)!r} has no rows, pictures or videos: add some.")
    if table.is_coco and box_format not in (None, "xywh"):
        raise InputError(f"box_format={box_format!r}, but COCO's boxes are always 'xywh': remove it.")
    reader = _RowReader(table, chosen, "xywh" if table.is_coco else box_format, uploads)
    found = [reader.read(place, values) for place, values in table.entries]
    if box_format and not table.is_coco and not any(row.boxes or row.error for row in found):
        raise InputError(f"box_format={box_format!r}, but no column holds boxes: name one with columns=.")
    # A key that a line of JSON leaves out is the same as an empty cell.
    empty = dict.fromkeys(name for row in found for name in row.columns)
    rows = Rows(
        row
        if row.error or len(row.columns) == len(empty)
        else replace(row, columns=empty | dict(row.columns))
        for row in reader.with_letters(found)
    )
    rows.summary, rows.cautions = reader.summary(empty), list(dict.fromkeys(table.cautions))
    rows.names, rows.taken = reader.names, reader.taken
    return rows


def check_box_format(box_format: Any) -> None:
    if box_format is not None:
        check_names("box_format", [str(box_format)], BOX_FORMATS)


class _RowReader:
    """Gives the columns their roles, and notes which ones the rows have used."""

    def __init__(self, table: Table, chosen: Roles, box_format: str | None, uploads: Path | None) -> None:
        self._table, self._box_format, self._uploads = table, box_format, uploads
        self._roles, self._chosen = with_chosen(chosen), dict(chosen)
        self._used: dict[str, dict[str, None]] = {role: {} for role in ROLES}
        for position, (place, values) in enumerate(table.entries):
            if problem := _nesting_problem(values):
                table.entries[position] = place, problem
        rows = [values for _, values in table.entries if not isinstance(values, str)]
        fill_repeated_pictures(rows)
        names = dict.fromkeys(name for values in rows for name in values)
        self.names = list(names)
        for name in (name for given in chosen.values() for name in given if name not in names):
            raise InputError(f"columns= names {name!r}, but the dataset has only {', '.join(names)}.")
        texts = {name for role, given in self._roles.items() if role != "media" for name in given}
        self._pictures = [n for n in names if n not in texts and any(holds_media(v.get(n)) for v in rows)]
        self._embedded = {n for n in self._pictures if any(is_embedded(v.get(n)) for v in rows)}
        if "media" not in chosen:
            self._find_media(names, rows)
        sets = [*_CORNERS, *(_SIZES if box_format in ("xywh", "cxcywh") else ())]
        self._corners = () if "box" in chosen else next((s for s in sets if set(s) <= names.keys()), ())
        self._letters = () if "options" in chosen else choices.option_columns(names)
        # Every row looks up every role, so each keeps only the names that the table has.
        self._roles = {role: tuple(n for n in given if n in names) for role, given in self._roles.items()}
        self._has_boxes = bool(self._roles["box"] or self._corners)
        self._has_options = bool(self._roles["options"] or self._letters)

    def _find_media(self, names: Mapping[str, None], rows: list[dict[str, Any]]) -> None:
        named = [name for name in self._roles["media"] if name in names]
        stored = [n for n in self._pictures if any(_is_stored(values.get(n)) for values in rows)]
        # A table that embeds its pictures often keeps their old file names too.
        if (named and not stored) or set(named[:1]) & set(stored) or not (found := stored or self._pictures):
            return
        if len({name.rstrip("0123456789") for name in found}) > 1:
            raise InputError(
                f"The columns {', '.join(found)} all hold pictures: say which the model gets, "
                f"as in columns={{'media': {found[0]!r}}}."
            )
        self._chosen["media"] = self._roles["media"] = tuple(
            sorted(found, key=lambda name: (len(name), name))
        )

    def read(self, place: str, values: Mapping[str, Any] | str) -> Row:
        try:
            if isinstance(values, str):
                raise InputError(values)
            return self._row(place, values)
        except NotCornersError as error:
            raise InputError(f"{place}: {error}") from None
        except InputError as error:
            return Row(place=place, error=f"{place}: {error}")

    def _take(self, role: str, columns: dict[str, Any], keep: bool = False) -> dict[str, Any]:
        """The role's filled values by name: from all of its chosen columns, or else from the first."""
        taken: dict[str, Any] = {}
        for name in self._roles[role]:
            if name not in columns:
                continue
            if (value := columns[name]) is not None:
                if taken and role not in self._chosen:
                    continue
                taken[name], self._used[role][name] = value, None
            # A prompt may quote a column by its own name, whatever role it has been given.
            if not keep and name in ROLES[role]:
                del columns[name]
        return taken

    def _row(self, place: str, values: Mapping[str, Any]) -> Row:
        columns = {name: None if _is_empty(value) else value for name, value in values.items()}
        has_media = not columns.keys().isdisjoint(self._roles["media"])
        if not has_media and not columns.keys() & {*self._roles["prompt"], *self._roles["turns"]}:
            raise InputError(f"no 'media' or 'prompt' among {', '.join(columns) or 'its keys'}: add one.")
        given = self._take("media", columns)
        listed = [item for value in given.values() for item in _as_list(unpacked(value))]
        prompt = next(iter(self._take("prompt", columns).values()), None)
        name, answer = next(iter(self._take("expected", columns).items()), ("", None))
        if prompt is None and (turns := self._take("turns", columns, keep=True)):
            prompt, said, shown, has_more = first_exchange(*turns.values())
            answer, listed = said if answer is None else answer, listed or shown
            if has_more:
                self._table.cautions.append(
                    "Only the first question and answer of a conversation are used, and no system turn."
                )
        if has_media and not given and not listed:
            raise InputError("the media is empty: name a file, or write [] for text alone.")
        for other in self._pictures:
            if other not in given and "media" not in self._chosen and holds_media(columns.get(other)):
                if not has_media:
                    raise InputError(
                        f"the column {other!r} names a file: give columns={{'media': {other!r}}}."
                    )
                self._table.cautions.append(
                    f"The column {other!r} also holds or names pictures, which the model does not get. "
                    "Say which columns it gets with columns={'media': [...]}."
                )
        expected, boxes = read_expected(answer, self._box_format, only_answers=name == "answers")
        boxes = (self._boxes(columns) or boxes) if self._has_boxes else boxes
        choice = self._choice(columns) if self._has_options else None
        names = tuple(map(_name, listed))
        return Row(
            tuple(
                item if isinstance(item, StoredPicture) else located(item, self._table.base, self._uploads)
                for item in listed
            ),
            names if all(names) else (),
            None if prompt is None else as_text("prompt", prompt),
            expected,
            boxes,
            {name: _as_json(value) for name, value in columns.items() if name not in self._embedded},
            place,
            choice=choice,
        )

    def _boxes(self, columns: dict[str, Any]) -> tuple[XYXY, ...]:
        # "boxes" may as well be a count, so only a list makes it the row's boxes.
        if "box" not in self._chosen and not isinstance(unpacked(columns.get("boxes", [])), list):
            count = columns.pop("boxes")
            boxes, columns["boxes"] = self._boxes(columns), count
            return boxes
        found = [*self._take("box", columns).values()]
        if not found and self._corners and columns.keys() >= set(self._corners):
            self._used["box"].update(dict.fromkeys(self._corners))
            take = columns.pop if self._corners == _CORNERS[0] else columns.get
            found = [value for name in self._corners if (value := take(name)) is not None]
        return read_boxes(found if found[1:] else found[0], self._box_format) if found else ()

    def _choice(self, columns: dict[str, Any]) -> Choice | None:
        found = self._take("options", columns, keep=True)
        names = self._chosen.get("options", ()) if found else self._letters
        if len(names) > 1:
            options = [columns.get(name) for name in names]
            while options and options[-1] is None:
                options.pop()
            if None in options:
                options = ["" if option is None else option for option in options]
        else:
            names, options = tuple(found), unpacked(next(iter(found.values()), []))
            options = [*options.values()] if isinstance(options, Mapping) else options
        if not isinstance(options, list | tuple) or not all(isinstance(o, str | Real) for o in options):
            self._table.cautions.append(f"{names[0]!r} is not a list of texts, so prompts do not list it.")
            return None
        if not options:
            return None
        choices.check_count(options)
        self._used["options"].update(dict.fromkeys(names))
        return Choice(choices.without_letters([as_text("option", option) for option in options]), names)

    def with_letters(self, rows: list[Row]) -> list[Row]:
        asked = {i: (r.choice, r.expected) for i, r in enumerate(rows) if r.choice and r.expected is not None}
        if not asked:
            return rows
        cautions: list[str] = []
        answers = [(choice.options, _only(answer)) for choice, answer in asked.values()]
        if not any(letters := choices.answer_letters(answers, cautions)):
            names, self._used["options"] = ", ".join(self._used["options"]), {}
            self._table.cautions.append(f"No answer is an option in {names}, so prompts do not list them.")
            return [replace(row, choice=None) for row in rows]
        self._table.cautions += cautions
        for (i, (choice, _)), letter in zip(asked.items(), letters):
            rows[i] = replace(rows[i], choice=replace(choice, letter=letter))
        return rows

    @property
    def taken(self) -> dict[str, list[str]]:
        return {role: list(names) for role, names in self._used.items() if names}

    def summary(self, kept: Mapping[str, None]) -> str:
        box = f"box ({self._box_format or 'xyxy'})"
        labels = {"box": box, "turns": "prompt and expected"}
        parts = [f"{labels.get(role, role)}: {', '.join(names)}" for role, names in self.taken.items()]
        parts = parts if self._used["media"] or self._used["turns"] else ["media: none", *parts]
        used = {name for names in self._used.values() for name in names}
        for label, names in ("copied to the table", kept), ("not used", sorted(self._embedded)):
            if rest := [name for name in names if name not in used]:
                parts.append(f"{label}: {', '.join(rest)}")
        count = len(self._table.entries)
        text = f"Dataset of {count:,} row{'s' * (count != 1)}. Columns for {'; '.join(parts)}."
        return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _nesting_problem(values: dict[str, Any] | str) -> str | None:
    try:
        for name, value in () if isinstance(values, str) else values.items():
            if isinstance(value, (list, tuple, dict)):
                limits.check_nesting(f"the column {name!r}", value)
    except InputError as error:
        return str(error)
    return None


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _only(answer: str | list[str]) -> str:
    return answer if isinstance(answer, str) else answer[0] if len(set(answer)) == 1 else ""


def _is_stored(value: Any) -> bool:
    return any(isinstance(item, StoredPicture) for item in _as_list(value))


def _is_empty(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    if isinstance(value, str):
        return not value or value.isspace()
    return not isinstance(value, int | StoredPicture) and isinstance(value, Real) and math.isnan(value)


def _as_json(value: Any) -> Any:
    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else str(value)

    if type(value) in _SCALARS:
        return value
    return json.loads(json.dumps(value, default=plain), parse_constant=lambda _: None)  # JSON has no NaN


def _name(item: Any) -> str:
    """What the dataset calls a picture. Empty if it has no name there."""
    if isinstance(item, StoredPicture):
        return item.name
    item = item.get("path") if isinstance(item, Mapping) else item
    if not isinstance(item, str) or is_embedded(item) or re.match(r"(?i)\s*data:", item):
        return ""
    return url_name(item.strip()) if re.match(r"(?i)\s*https?://", item) else item.strip()
