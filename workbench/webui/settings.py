"""The text boxes that hold settings, and how to read them."""

from argparse import ArgumentTypeError
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from workbench.checks import declared
from workbench.errors import InputError
from workbench.flags import indices
from workbench.params import AnswerOptions, MediaOptions, SamplingParams


class Field(NamedTuple):
    """A setting's name as the Python API spells it, its reader, its check of the range, and its PanelBox."""

    name: str
    read: Callable[[str], Any]
    check: Callable[[str, Any], object]
    label: str
    wanted: str
    when_empty: str
    initial: str = ""


def _yes_or_no(text: str) -> bool:
    return bool(("no", "yes", "off", "on", "false", "true").index(text.lower()) % 2)


def _fields(*classes: type) -> list[Field]:
    return [
        Field(name, _yes_or_no if entry.kind.read is bool else entry.kind.read, entry.kind.check, *entry.box)
        for settings in classes
        for name, entry in declared(settings).items()
        if entry.box
    ]


# Text boxes rather than number boxes, which turn a typing slip into an empty value without a word.
FIELDS = _fields(MediaOptions, SamplingParams)
FIELDS.sort(key=lambda field: field.name == "fps")  # last, because pictures do not need it
# A schema is never read from a file here, since a page must not reach the host's files.
ANSWER_FIELDS = [f._replace(read=str) if f.name == "json_schema" else f for f in _fields(AnswerOptions)]
FIELDS += ANSWER_FIELDS
LAYERS = Field("layers", indices, lambda *_: None, "Layers", "numbers or ranges, such as 3, 20-23", "all")


def read_field(field: Field, text: str | None) -> Any:
    """None for an empty box. A refusal names the box by its label."""
    if not (text := (text or "").strip()):
        return None
    try:
        value = field.read(text)
    except (ValueError, ArgumentTypeError):
        raise InputError(f"{field.label} is {text!r}: give {field.wanted}, or leave it empty.") from None
    try:
        field.check(field.name, value)
    except InputError as error:
        raise InputError(
            str(error).replace(f"{field.name}={value!r}", f"{field.label} is {text!r}")
        ) from None
    return value


def read_settings(texts: Sequence[str | None]) -> dict[str, Any]:
    """One text for each of FIELDS. As with `llm.ask`, an answer is greedy unless told otherwise."""
    values = {field.name: read_field(field, text) for field, text in zip(FIELDS, texts, strict=True)}
    return {"temperature": 0} | {name: value for name, value in values.items() if value is not None}
