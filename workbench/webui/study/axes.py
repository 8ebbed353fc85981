"""From the study's boxes to the keywords of a sweep. A box with several values is an axis."""

import re
from collections.abc import Mapping
from typing import Any

from workbench.errors import InputError
from workbench.webui.settings import ANSWER_FIELDS, FIELDS, Field, read_field

# Their one value may itself hold commas.
SINGLE = [field for field in ANSWER_FIELDS if field.name != "thinking"]
LISTED = [field for field in FIELDS if field not in SINGLE]
_DEFAULTS = {"temperature": 0.0, "top_p": 1.0}  # the other settings take None


def read_axes(fields: Mapping[str, str]) -> dict[str, Any]:
    def text(name: str) -> str:
        return fields.get(f"study.{name}", "")

    values: dict[str, list[Any]] = {
        name: [line for line in text(name).split("\n") if line.strip()] for name in ("prompt", "system")
    }
    values["system"] = [None if _is_default(line) else line for line in values["system"]]
    values |= {field.name: _listed(field, text(field.name)) for field in LISTED}
    values |= {field.name: [read_field(field, text(field.name))] for field in SINGLE}
    values["score"] = [text("score") or None]
    for name, listed in values.items():
        if repeated := [value for i, value in enumerate(listed) if value in listed[:i]]:
            label = next((field.label for field in LISTED if field.name == name), f"The list of {name}s")
            raise InputError(f"{label} has {repeated[0]!r} twice: remove one.")
    given = {name: listed for name, listed in values.items() if listed not in ([], [None])}
    return {name: listed if listed[1:] else listed[0] for name, listed in given.items()}


def _listed(field: Field, text: str) -> list[Any]:
    for word in (word.strip(",") for word in text.split()):
        thousands = re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", word)
        if thousands or (field.read is float and re.fullmatch(r"\d+,\d+", word)):
            one, several = word.replace(",", "" if thousands else "."), word.replace(",", ", ")
            raise InputError(f"{field.label}: commas separate values, so write {one} or else {several}.")
    parts = filter(None, map(str.strip, text.split(",")))
    return [_DEFAULTS.get(field.name) if _is_default(part) else read_field(field, part) for part in parts]


def _is_default(text: str) -> bool:
    return text.strip().lower() == "default"
