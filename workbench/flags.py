"""Settings as flags, for the command line and the magics. One that is not given keeps its default."""

import argparse
import re
from collections.abc import Callable, Mapping
from typing import Any

from workbench.checks import Kind, Setting, declared, pixels

Flags = Mapping[str, Setting]


def flags_of(defaults: Any) -> Flags:
    """The flags of a dataclass of settings. Their help gives the values of `defaults` as the defaults."""
    flags = {}
    for name, entry in declared(defaults).items():
        if entry.flag:
            value = getattr(defaults, name)
            shown = {True: "yes", False: "no"}[value] if isinstance(value, bool) else value
            has_default = isinstance(value, int | float | str)
            flags[name] = entry._replace(help=f"{entry.help} (default: {shown})") if has_default else entry
    return flags


def add_flags(parser: argparse.ArgumentParser, title: str, flags: Flags) -> None:
    group = parser.add_argument_group(title)
    for name, (kind, text, *_) in flags.items():
        if kind.read is bool:
            group.add_argument(spelling(name), action=argparse.BooleanOptionalAction, help=text)
        else:
            several: dict[str, Any] = {"nargs": "+", "action": _Extend} if kind.is_list else {}
            group.add_argument(spelling(name), type=_reader(kind), metavar="X", help=text, **several)


def add_axes(parser: argparse.ArgumentParser, flags: Flags, **options: Any) -> None:
    """Flags that collect a list of values for a sweep. `options` go to `add_argument`."""
    group = parser.add_argument_group("axes")
    for name, (kind, text, *_) in flags.items():
        if kind.read is bool:
            group.add_argument(spelling(name), action="append_const", const=True, help=text)
            group.add_argument(spelling(f"no_{name}"), dest=name, action="append_const", const=False)
        else:
            read = _reader(kind, split=not kind.has_commas)
            group.add_argument(spelling(name), type=read, action=_Extend, help=text, **options)


def given(args: argparse.Namespace, *tables: Flags) -> dict[str, Any]:
    values = {name: getattr(args, name) for flags in tables for name in flags}
    return {name: value for name, value in values.items() if value is not None}


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def value_of(word: str) -> Any:
    """The word, or what it stands for if a magic has attached a value to it."""
    return getattr(word, "value", word)


def indices(text: str) -> list[int]:
    """Numbers and ranges, as in 3,20-23."""
    chosen: list[int] = []
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d{1,4})\s*[-–]\s*(\d{1,4})\s*", part)
        if span and int(span[1]) > int(span[2]):
            raise argparse.ArgumentTypeError(f"{part} runs backwards: write {span[2]}-{span[1]}")
        chosen += range(int(span[1]), int(span[2]) + 1) if span else [int(part)]
    return chosen


def _reader(kind: Kind, split: bool = False) -> Callable[[str], Any]:
    def read(word: str) -> Any:
        found = value_of(word)
        if not isinstance(found, str):
            return found  # a variable's object goes to the library as it is, and is checked there
        if not split:
            return kind.read(found)
        # 200,704 is more likely one number than a budget of 200 pixels and one of 704.
        if kind.read is pixels and re.fullmatch(r"\d{1,3}(,\d{3})+", found):
            raise argparse.ArgumentTypeError(f"commas separate values: write {found.replace(',', '')}")
        return [kind.read(part.strip()) for part in found.removesuffix(",").split(",")]

    read.__name__ = kind.read.__name__  # argparse names the type in its message
    return read


class _Extend(argparse.Action):
    """Like argparse's extend, but each word may itself stand for several values."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        collected = list(getattr(namespace, self.dest) or [])
        for value in values if self.nargs else [values]:
            is_several = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0
            collected += list(value) if is_several else [value]
        setattr(namespace, self.dest, collected)
