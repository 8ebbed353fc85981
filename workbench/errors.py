"""The exceptions that callers may catch, and the wording shared by refusals."""

import difflib
from collections.abc import Callable, Iterable

from workbench.foreign_names import EVERY_NAME, RENAMED, Foreign


class InputError(ValueError):
    """A refusal of the caller's input. The message gives the value, the cause and the remedy."""


class ContextLengthError(InputError):
    """The prompt leaves no room for an answer."""


class EngineError(RuntimeError):
    """A valid request failed while it ran. Other requests are unaffected."""


def unknown_name(what: str, name: object, valid: Iterable[str]) -> InputError:
    """The refusal of a name. It points to ours if this is a misspelling, or another library's setting."""
    names, typed = sorted(valid), str(name)
    is_setting = what.endswith(("setting", "argument", "field"))
    if is_setting and RENAMED.get(typed) in names:
        meant = [RENAMED[typed]]
    elif is_setting and typed in EVERY_NAME:
        return not_supported(typed, EVERY_NAME[typed]._replace(harmless=()))
    else:
        # In a short name, two swapped letters alone fall below the cutoff.
        meant = difflib.get_close_matches(typed, names, n=1, cutoff=0.8) or [
            known for known in names if sorted(known.lower()) == sorted(typed.lower())
        ]
    hint = f" Did you mean {meant[0]!r}?" if meant else ""
    return InputError(f"Unknown {what} {name!r}.{hint} Valid: {', '.join(names)}.")


def not_supported(name: str, entry: Foreign, spell: Callable[[object], str] = repr) -> InputError:
    """The refusal of another library's setting. It does not quote the value, which may be a secret."""
    forms = [f"a {one.__name__}" if isinstance(one, type) else spell(one) for one in entry.harmless]
    unless = f" unless it is {' or '.join(forms)}" if forms else ""
    return InputError(f"{name} is not supported{unless}: {entry.advice}.")
