"""Declare a setting, and check its value. A refusal is an InputError that names the setting.

A setting is a dataclass field made by `setting()`. Keywords, flags, magics, the server's request bodies
and the panel's boxes are all derived from those fields.
"""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, NamedTuple

from workbench.errors import InputError, not_supported, unknown_name
from workbench.foreign_names import Table


@dataclass(frozen=True)
class Kind:
    """A type of value, with its range."""

    read: Callable[[str], Any]  # from typed text; bool makes a switch with a --no- form
    check: Callable[[str, Any], Any] = lambda name, value: value  # returns the value to store
    is_list: bool = False  # `read` then reads one item
    has_commas: bool = False  # a comma is part of a value, so it does not separate a sweep's values


class PanelBox(NamedTuple):
    label: str
    wanted: str  # as in "give a whole number"
    when_empty: str
    initial: str = ""


class Setting(NamedTuple):
    kind: Kind
    help: str
    flag: bool = True  # False if only a Python caller could see its effect
    box: PanelBox | None = None
    # False if it asks for no sampling. A server then leaves a greedy checkpoint greedy.
    replaces_sampling: bool = True


def setting(default: Any, kind: Kind, help: str, *, secret: bool = False, **options: Any) -> Any:
    return field(default=default, repr=not secret, metadata={"setting": Setting(kind, help, **options)})


def declared(settings: Any) -> dict[str, Setting]:
    """The declarations of a dataclass of settings, by name."""
    return {entry.name: entry.metadata["setting"] for entry in fields(settings)}


def check_settings(settings: Any) -> None:
    """Check and convert each field in place. None is allowed only where it is the default."""
    for entry in fields(settings):
        value = getattr(settings, entry.name)
        if value is not None or entry.default is not None:
            object.__setattr__(settings, entry.name, entry.metadata["setting"].kind.check(entry.name, value))


def check_names(what: str, given: Iterable[str], valid: Iterable[str]) -> None:
    known = set(valid)
    for name in given:
        if not isinstance(name, str) or name not in known:
            raise unknown_name(what, name, known)


def own_settings(what: str, given: Mapping[str, Any], valid: Iterable[str], foreign: Table) -> dict[str, Any]:
    """`given` without the foreign settings that are harmless. Any other name that is not valid is refused."""
    known = set(valid)
    check_names(what, (name for name in given if name not in foreign), known)
    for name, value in given.items():
        if name not in known and not foreign[name].accepts(value):
            raise not_supported(name, foreign[name])
    return {name: value for name, value in given.items() if name in known}


def check_int(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name}={value!r}: give a whole number{_range(value, low, high, False)}.")
    return int(value)


def check_number(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite number in [low, high], or in (low, high] with `above`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        try:
            exact = float(value)
        except OverflowError:
            exact = math.inf
        if math.isfinite(exact) and low <= exact <= high and not (above and exact == low):
            return exact
    raise InputError(f"{name}={value!r}: give a finite number{_range(value, low, high, above)}.")


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name}={value!r}: give True or False.")
    return value


def _range(value: object, low: float, high: float, above: bool) -> str:
    """A limit of a million or more only keeps arithmetic safe, so it is named only to a value beyond it."""
    given: Any = value if isinstance(value, Real) else 0
    bounds = []
    if low > -(10**6) or given < low:
        bounds.append(f"{'above' if above else 'at least'} {_plain(low)}")
    if high < 10**6 or given > high:
        bounds.append(f"at most {_plain(high)}")
    return f", {' and '.join(bounds)}" if bounds else ""


def _plain(limit: float) -> str:
    return f"{Decimal(str(limit)):,f}"


def check_dict(name: str, value: object, wanted: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{name}={value!r}: give {wanted}.")
    return value


def pixels(text: str) -> int:
    """A whole number, or a product such as 256*28*28 or 640x480."""
    return math.prod(int(factor) for factor in re.split("[*x×]", text))


def mapping(text: str) -> dict[str, Any]:
    """JSON, or name=value pairs such as image=4,video=1."""
    if text.lstrip().startswith("{"):
        return json.loads(text)
    pairs = (pair.split("=") for pair in text.split(","))
    return {name.strip(): json.loads(value) for name, value in pairs}


def whole(low: float = -math.inf, high: float = math.inf) -> Kind:
    return Kind(int, lambda name, value: check_int(name, value, low, high))


def number(low: float, high: float, *, above: bool = False) -> Kind:
    return Kind(float, lambda name, value: check_number(name, value, low, high, above=above))


def choice(*names: str, what: str | None = None) -> Kind:
    def check(name: str, value: Any) -> str:
        check_names(what or name, [value], names)
        return value

    return Kind(str, check)


SWITCH = Kind(bool, check_bool)
TEXT = Kind(str, has_commas=True)
