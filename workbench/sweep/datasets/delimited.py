"""Read CSV files, TSV files and workbooks into values by column, wherever their header is."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from workbench.errors import InputError
from workbench.sweep.datasets.columns import Roles, column_name
from workbench.sweep.datasets.pictures import holds_media

_HEADER_WITHIN = 30  # rows
_DELIMITERS = ",;\t|"

Entry = tuple[str, "dict[str, Any] | str"]  # where a row is, and its values or what is wrong with it


def csv_entries(name: str, text: str, roles: Roles) -> list[Entry]:
    def split(line: str, delimiter: str) -> list[str]:
        return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])

    lines = io.StringIO(text)
    top = [*islice(lines, _HEADER_WITHIN)]
    delimiters = [max(_DELIMITERS, key=lambda d: _role_count(split(line, d), roles)) for line in top]
    found = _find_header([*map(split, top, delimiters)], roles)
    if found is None:
        raise _no_header(name, next((line.strip() for line in top if line.strip()), ""))
    delimiter, skipped = delimiters[found], found + 1
    body = _requoted(name, "".join(top[skipped:]) + lines.read(), delimiter, skipped)
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True)

    def rows() -> Iterator[tuple[str, list[str]]]:
        line = skipped + 1
        for cells in reader:
            yield f"{name}, line {line}", cells
            line = skipped + reader.line_num + 1

    limit = csv.field_size_limit(2**31 - 1)  # a cell may hold a whole picture
    try:
        return [*_entries(name, split(top[found], delimiter), rows(), f"quote any that holds {delimiter!r}")]
    finally:
        csv.field_size_limit(limit)


def workbook_entries(path: Path, roles: Roles, cautions: list[str]) -> list[Entry]:
    """Of the first sheet that has a header."""
    import pandas as pd

    try:
        # Otherwise pandas takes the answers "None" and "NA" for empty cells.
        sheets = pd.read_excel(path, None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except (zipfile.BadZipFile, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a workbook ({error}): save it as .xlsx or CSV.") from None
    grids = {name: sheet.to_numpy().tolist() for name, sheet in sheets.items()}
    headers = {name: _find_header(grid[:_HEADER_WITHIN], roles) for name, grid in grids.items()}
    if not (tables := [(name, found) for name, found in headers.items() if found is not None]):
        raise _no_header(
            path.name, next((", ".join(map(str, grid[0])) for grid in grids.values() if grid), "")
        )
    (sheet, found), *others = tables
    if others:
        cautions.append(
            f"Only the sheet {sheet!r} of {path.name} is read. "
            f"For another, give pandas.read_excel(path, {others[0][0]!r}) as the dataset."
        )
    with zipfile.ZipFile(path) as archive:
        if any(name.startswith("xl/media/") for name in archive.namelist()):
            cautions.append(f"Pictures pasted into {path.name} are not read: name their files in a column.")
    rows = ((f"{path.name}, row {n}", cells) for n, cells in enumerate(grids[sheet][found + 1 :], found + 2))
    return [*_entries(path.name, grids[sheet][found], rows, "give each column a name")]


def _entries(name: str, top: Sequence[Any], rows: Iterable[tuple[str, Any]], remedy: str) -> Iterator[Entry]:
    header = [column_name(str(cell)) for cell in top]
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise InputError(f"{name} has two columns called {repeated[0]!r}: rename one.")
    width = max(i for i, column in enumerate(header) if column) + 1
    for place, given in rows:
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in given]
        if all(cell == "" for cell in cells) or [column_name(str(cell)[:200]) for cell in cells] == header:
            continue
        if any(cell != "" for cell in cells[width:]):
            yield place, f"more values than the header has columns: {remedy}."
        else:
            cells += [""] * (len(header) - len(cells))
            yield place, {column: cell for column, cell in zip(header, cells) if column}


def _requoted(name: str, text: str, delimiter: str, skipped: int) -> str:
    """With quotes that do not enclose a whole cell escaped. `csv` would drop them, or join rows at them."""
    mark = re.escape(delimiter)

    def mend(cell: re.Match[str]) -> str:
        if delimiter == "\t":  # such files are often written with no quoting at all
            is_open = bool(cell[1]) and "\t" in cell[1] and "\n" in cell[1]
        else:
            is_open = bool(cell[2]) and cell[2].count('"') % 2 == 1
        if is_open:
            line = skipped + text.count("\n", 0, cell.start()) + 1
            raise InputError(
                f"{name}, line {line}: a quote opens and never closes within its cell. "
                "Put the whole cell in quotes, and double those inside it."
            )
        return cell[1] or '"' + cell[2].replace('"', '""') + '"'

    whole, other = rf'("(?:[^"]++|"")*+")[^\S\t\n]*(?={mark}|$)', rf'("[^{mark}\n]*)'
    return re.sub(rf"(?m)(?<![^{mark}\n]) *(?:{whole}|{other})", mend, text) if '"' in text else text


def _find_header(lines: Sequence[Sequence[Any]], roles: Roles) -> int | None:
    """The first line that can be the header. A title may name a role too, but the header is wider."""
    found, most, width = None, 0, 0
    for number, cells in enumerate(lines):
        count, filled = _role_count(cells, roles), sum(bool(str(cell).strip()) for cell in cells)
        if count and filled > width and (count > most or width == 1) and not any(map(holds_media, cells)):
            found, most, width = number, count, filled
    return found


def _role_count(cells: Sequence[Any], roles: Roles) -> int:
    names = {column_name(str(cell)[:200]) for cell in cells}
    found = {role for role, aliases in roles.items() if names.intersection(aliases)}
    return len(found) if found & {"media", "prompt", "turns"} else 0


def _no_header(name: str, first: str) -> InputError:
    return InputError(
        f"{name} has no header with a 'media' or 'prompt' column (it starts with {first[:80]!r}): "
        "add one, as in media,prompt,expected, or name its columns with columns=."
    )
