"""Read one cell of a dataset as text, a list, an expected answer or boxes."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

from workbench.errors import InputError
from workbench.grounding.regions import XYXY, Box, bounds
from workbench.media.sources import limits

BOX_FORMATS = ("xyxy", "xywh", "cxcywh")
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_NUMPY_STRINGS = re.compile(rf"\s*\[{_STRING}(?:\s+{_STRING})+\]\s*")


class NotCornersError(InputError):
    """A box of no stated format cannot be corners, which casts doubt on the others in its column."""


def read_expected(
    value: Any, box_format: str | None = None, only_answers: bool = False
) -> tuple[str | list[str] | None, tuple[XYXY, ...]]:
    """An answer or several, or else boxes."""
    value = unpacked(value)
    if isinstance(value, Box) or _is_box_list(value):
        return None, read_boxes(value, box_format)
    if isinstance(value, list | tuple):
        if len(value) == 4 and all(isinstance(entry, Real) for entry in value) and not only_answers:
            return None, read_boxes(value, box_format)
        # VQA keeps each annotator's answer in a dict.
        answers = [entry.get("answer", entry) if isinstance(entry, Mapping) else entry for entry in value]
        return [as_text("expected answer", entry) for entry in answers] or None, ()
    if isinstance(value, str) and not only_answers and len(value) >= 7:
        with suppress(InputError):
            return value, (
                _box(value, box_format),
            )  # "1, 2, 30, 40" may be either, so it is scored both ways
    return None if value is None else as_text("expected answer", value), ()


def read_boxes(value: Any, box_format: str | None) -> tuple[XYXY, ...]:
    """One box or a list of them, as corners."""
    listed = unpacked(value)
    if _is_box_list(listed) or (isinstance(listed, list) and not listed):
        return tuple(_box(unpacked(box), box_format) for box in listed)
    return (_box(value if isinstance(value, str) else listed, box_format),)


def _is_box_list(value: Any) -> bool:
    def is_box(entry: Any) -> bool:
        return isinstance(entry, Box | list | tuple) or getattr(entry, "ndim", 0) == 1

    return isinstance(value, list | tuple) and bool(value) and all(map(is_box, value))


def _box(value: Any, box_format: str | None) -> XYXY:
    corners: Sequence[Any] = value
    if isinstance(value, str):
        inner = value.strip("[]() ")
        corners = re.split(r"\s*;\s*" if ";" in inner else r"[\s,()\[\]]+", inner)
    if isinstance(corners, list | tuple):
        commas = any(isinstance(corner, str) and "," in corner for corner in corners)
        corners = [_decimal(corner, commas) if isinstance(corner, str) else corner for corner in corners]
    try:
        x1, y1, x2, y2 = bounds(corners)
    except InputError:
        raise InputError(f"the box {value!r} is not four numbers: write x1, y1, x2, y2.") from None
    for edge in corners[2:] if isinstance(corners, list) and max(x2, y2) > 1 else ():
        # As a decimal, it would end the box within ten pixels of the picture's corner.
        if isinstance(edge, str) and re.fullmatch(r"[1-9]\.\d{3}", edge):
            raise InputError(f"{edge!r} may have thousands or decimals: write it with no thousands mark.")
    if box_format == "cxcywh" and not isinstance(value, Box):
        x1, y1 = x1 - x2 / 2, y1 - y2 / 2
    if box_format in ("xywh", "cxcywh") and not isinstance(value, Box):
        x2, y2 = x1 + x2, y1 + y2
    if x2 <= x1 or y2 <= y1:
        if box_format is None and min(x2, y2) > 0 and not isinstance(value, Box):
            raise NotCornersError(
                f"the box {value!r} is empty as x1, y1, x2, y2. If the boxes hold a width and height, "
                "give box_format='xywh'. If they are corners, give box_format='xyxy'."
            )
        raise InputError(f"the box {value!r} is empty: give it a width and a height.")
    if max(x2, y2) <= 1:
        raise InputError(f"the box {value!r} is in fractions: write pixels of the original picture.")
    return x1, y1, x2, y2


def _decimal(number: str, commas: bool) -> str:
    """Without thousands marks, and with a decimal point. `commas` is whether its box has any."""
    number = re.sub(r"(?<=\d)[ '](?=\d{3})", "", unicodedata.normalize("NFKC", number))
    if commas and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", number):
        raise InputError(f"{number!r} may have thousands or decimals: write it with no thousands mark.")
    return re.sub(r"[.,](?=\d{3}[.,])", "", number).replace(",", ".")


def unpacked(value: Any) -> Any:
    """A list, also where a cell spells it as JSON, Python or numpy does."""
    if isinstance(value, str):
        if not value.lstrip().startswith("["):
            return value
        try:
            value = json.loads(value)
        except RecursionError:
            raise limits.too_deep("a value") from None
        except ValueError:
            value = _python_list(value)
    if isinstance(value, list | tuple | dict):
        limits.check_nesting("a value", value)
    is_numbers = getattr(value, "ndim", None) in (0, 1) or getattr(value, "shape", ())[1:] == (4,)
    return value.tolist() if is_numbers else value


def _python_list(text: str) -> Any:
    # numpy writes no commas, and Python would join its strings into one.
    source = f"[{','.join(re.findall(_STRING, text))}]" if _NUMPY_STRINGS.fullmatch(text) else text.strip()
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of backslashes that escape nothing
        if isinstance(value := ast.literal_eval(source), list):
            return value
    return text


def as_text(what: str, value: Any) -> str:
    if not isinstance(value, str | Real):
        raise InputError(f"the {what} {value!r} is not text: write a string.")
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)
