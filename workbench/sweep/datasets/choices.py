"""Multiple-choice rows: find their options, and give their answers as letters."""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase

from workbench.errors import InputError

Question = tuple[Sequence[str], str]  # the options, and the answer as the dataset has it
_INSTRUCTION = "Answer with the option's letter from the given choices directly."


def option_columns(names: Collection[str]) -> tuple[str, ...]:
    """Columns such as A, B, C or option_1, option_2, if there are at least two."""
    for prefix in "", "option_", "choice_", "option", "choice":
        numbers = [[str(n) for n in range(start, start + 26)] for start in (0, 1)]
        for marks in [ascii_lowercase, *numbers] if prefix else [ascii_lowercase]:
            found = tuple(takewhile(names.__contains__, (prefix + mark for mark in marks)))
            if len(found) > 1:
                return found
    return ()


def without_letters(options: Sequence[str]) -> tuple[str, ...]:
    """Some datasets write each option's letter in front of it."""
    found = [
        re.fullmatch(rf"(?s)\(?{letter}[.):]\s+(.+)", text) for letter, text in zip(ascii_uppercase, options)
    ]
    return tuple(match[1] for match in found if match) if all(found) else tuple(options)


def with_options(prompt: str, options: Sequence[str]) -> str:
    """The prompt with the options listed, unless it lists them already."""
    lettered = list(zip(ascii_uppercase, options))
    if all(text in prompt and re.search(rf"\b{letter}[.):]", prompt) for letter, text in lettered):
        return prompt
    return "\n".join([prompt, *(f"{letter}. {text}" for letter, text in lettered), _INSTRUCTION])


def answer_letters(questions: Sequence[Question], cautions: list[str]) -> list[str | None]:
    """Each answer's letter, or None if it names no option. A column is read in one way throughout."""
    readers: list[Callable[[Sequence[str], str], int]] = [_by_letter, _by_text, _from_zero, _from_one]
    letter, text, zero, one = (
        [
            ascii_uppercase[i] if 0 <= (i := read(options, answer)) < len(options) else None
            for options, answer in questions
        ]
        for read in readers
    )
    best = min(letter, text, zero, one, key=lambda reading: reading.count(None))
    if best is text and any(all(numbered) and numbered != text for numbered in (zero, one)):
        cautions.append("The answers were read as the options' texts. If they are positions, write letters.")
    if best is zero and zero.count(None) == one.count(None):
        cautions.append("The answers were read as positions from 0. If they count from 1, write letters.")
    if best is zero or best is one:
        return best
    return [chosen or a or b for chosen, a, b in zip(best, letter, text)]


def check_count(options: Sequence[str]) -> None:
    if len(options) > len(ascii_uppercase):
        raise InputError(f"{len(options)} options are more than there are letters: give at most 26.")


def _by_letter(options: Sequence[str], answer: str) -> int:
    match = re.fullmatch(r"\(?([A-Za-z])[.)]?", answer.strip())
    return ascii_uppercase.index(match[1].upper()) if match else -1


def _by_text(options: Sequence[str], answer: str) -> int:
    if answer in options:
        return options.index(answer)
    for i, (letter, text) in enumerate(zip(ascii_lowercase, options)):
        forms = (
            start + text.strip().casefold() for start in ("", f"{letter}. ", f"({letter}) ", f"{letter}) ")
        )
        if answer.strip().casefold() in forms:
            return i
    return -1


def _from_zero(options: Sequence[str], answer: str) -> int:
    return int(match[1]) if (match := re.fullmatch(r"([0-9]{1,2})(\.0)?", answer.strip())) else -1


def _from_one(options: Sequence[str], answer: str) -> int:
    return _from_zero(options, answer) - 1
