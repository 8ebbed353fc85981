"""Range and type checks for settings, each raising an InputError that names the setting."""

import math
from collections.abc import Iterable
from numbers import Integral, Real

from workbench.errors import InputError, unknown_name


def check_names(what: str, given: Iterable[str], valid: Iterable[str]) -> None:
    known = set(valid)
    for name in given:
        if not isinstance(name, str) or name not in known:
            raise unknown_name(what, name, known)


def check_int(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name}={value!r}: give a whole number{_range(low, high, False)}.")
    return int(value)


def check_number(
    name: str, value: object, low: float = -math.inf, high: float = math.inf, *, above: bool = False
) -> float:
    """A finite number in [low, high], or in (low, high] with `above`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        try:
            number = float(value)
        except OverflowError:
            number = math.inf
        if math.isfinite(number) and low <= number <= high and not (above and number == low):
            return number
    raise InputError(f"{name}={value!r}: give a finite number{_range(low, high, above)}.")


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name}={value!r}: give True or False.")
    return value


def _range(low: float, high: float, above: bool) -> str:
    bounds = []
    if low > -math.inf:
        bounds.append(f"{'above' if above else 'at least'} {low}")
    if high < math.inf:
        bounds.append(f"at most {high}")
    return f", {' and '.join(bounds)}" if bounds else ""
