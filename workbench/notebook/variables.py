"""Split a magic's line into words, and put the notebook's variables into it and into prompts.

IPython's own expansion evaluates braces, turns objects into their repr, and splits a path at its spaces.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from numbers import Number
from typing import Any

from workbench.errors import InputError

Namespace = Mapping[str, Any]

# ASCII, so that a name ends where Chinese text begins. Braces take any name.
_VARIABLE = re.compile(
    r"\$(?P<escaped>\$)?(?:\{(?P<braced>[^\W\d]\w*)\}|(?P<bare>[A-Za-z_][A-Za-z0-9_]*+)(?!\$))"
)
# A quote counts only at the start of a word, and a backslash never: paths hold both.
_WORD = re.compile(
    r"""(?P<flag>--[\w-]+=)?(?:"(?P<double>[^"]*)"(?!\S)|'(?P<single>[^']*)'(?!\S)|(?P<plain>\S+))"""
)


class Word(str):
    """A word that is never taken for a flag. It passes through argparse with its `value`."""

    value: Any

    def __new__(cls, typed: str, value: Any) -> Word:
        word = super().__new__(cls, typed)
        word.value = value
        return word


def split_line(line: str, namespace: Namespace) -> list[str]:
    """A word that is one variable stands for the object itself. Single quotes keep `$` as text."""
    words: list[str] = []
    for match in _WORD.finditer(line):
        flag, double, single, plain = match.group("flag", "double", "single", "plain")
        typed = match[0].removeprefix(flag or "")
        words += [flag[:-1]] if flag else []
        if plain is None:
            words.append(Word(typed, single if double is None else _expanded(double, namespace)))
        elif plain[0] in "\"'":
            raise InputError(f"The quote in {plain} is not closed: put one at each end of the word.")
        elif plain == "#":
            break
        elif re.fullmatch(r"\{[^\W\d]\w*\}", plain):  # as other magics spell a variable
            words.append(Word(typed, _expanded("$" + plain, namespace)))
        else:
            words.append(Word(typed, _expanded(plain, namespace)) if "$" in plain else plain)
    return words


def read_prompts(text: str, namespace: Namespace) -> list[str]:
    """One for each line that is not blank. A line that is only `$name` may name a list of them."""
    prompts: list[str] = []
    for line in filter(None, map(str.strip, text.splitlines())):
        listed = namespace.get(_only_name(line) or "")
        prompts += listed if isinstance(listed, list | tuple) else [fill_in(line, namespace)]
    return prompts


def fill_in(text: str, namespace: Namespace, strict: bool = False) -> str:
    """Replace `$name` and `${name}`. Unless `strict`, one that names no variable is text, as all else is."""

    def replacement(match: re.Match[str]) -> str:
        name = match["braced"] or match["bare"]
        if match["escaped"]:
            return match[0][1:] if strict or name in namespace else match[0]
        if not strict and name not in namespace:
            return match[0]
        value = _look_up(name, namespace)
        if not isinstance(value, str | Number | os.PathLike):
            raise InputError(
                f"${name} is a {type(value).__name__}, which cannot be part of text: "
                f"name text or a number, or write $${name} to keep it as typed."
            )
        return str(value)

    return _VARIABLE.sub(replacement, text)


def _expanded(word: str, namespace: Namespace) -> Any:
    name = _only_name(word)
    return _look_up(name, namespace) if name else fill_in(word, namespace, strict=True)


def _only_name(text: str) -> str | None:
    match = _VARIABLE.fullmatch(text)
    return match["braced"] or match["bare"] if match and not match["escaped"] else None


def _look_up(name: str, namespace: Namespace) -> Any:
    if name not in namespace:
        raise InputError(f"There is no variable {name!r}: define it, or put the word in single quotes.")
    return namespace[name]
