"""The exceptions that callers may catch, and the wording shared by refusals."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A refusal of the caller's input. The message gives the value, the cause and the remedy."""


class EngineError(RuntimeError):
    """A valid request failed while it ran. Other requests are unaffected."""


def unknown_name(what: str, name: object, valid: Iterable[str]) -> InputError:
    """The refusal of a mistyped name, with the nearest valid one."""
    names = sorted(valid)
    nearest = difflib.get_close_matches(str(name), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"Unknown {what} {name!r}.{hint} Valid: {', '.join(names)}.")
