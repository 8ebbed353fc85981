"""Fill a prompt in with a dataset row's values."""

import re
from dataclasses import replace

from workbench.sweep.datasets.choices import with_options
from workbench.sweep.datasets.columns import ROLES, column_name
from workbench.sweep.datasets.rows import Row

_QUOTED = re.compile(r"\{([\w -]+)\}")


def as_asked(row: Row, template: str | None) -> Row:
    """The row with the prompt that the model gets, and the answer that this prompt calls for."""
    prompt = row.prompt if template is None else fill_in(template, row)
    if (choice := row.choice) is None or prompt is None:
        return row if template is None else replace(row, prompt=prompt)
    row = replace(row, prompt=prompt, columns={**row.columns, "options": list(choice.options)})
    if _quoted(template or "").keys() & set(choice.columns):  # the caller has laid the options out
        return row
    if row.expected is not None and choice.letter is None:
        error = f"{row.place}: the answer {row.expected!r} is none of the options: write its letter."
        return replace(row, error=row.error or error)
    return replace(row, prompt=with_options(prompt, choice.options), expected=choice.letter)


def fill_in(template: str, row: Row) -> str | None:
    """Replace {prompt} and {column} by the row's values. None if it quotes a prompt that the row lacks."""
    if not row.place:
        return template
    values = {**dict.fromkeys(ROLES["prompt"], row.prompt), **row.columns}
    if row.prompt is None and _quoted(template).keys() & set(ROLES["prompt"]) - row.columns.keys():
        return None

    def value(match: re.Match[str]) -> str:
        found = values.get(column_name(match[1]), match[0])
        return "" if found is None else str(found)

    return _QUOTED.sub(value, template)


def unfilled(template: str, row: Row) -> list[str]:
    """What looks like a quoted column, but names none."""
    known = {*ROLES["prompt"], *row.columns}
    return [text for name, text in _quoted(template).items() if name not in known]


def _quoted(template: str) -> dict[str, str]:
    return {column_name(match[1]): match[0] for match in _QUOTED.finditer(template)}
