"""Say that a file or a prompt was read, but perhaps not as its owner expects."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# warnings.catch_warnings is process-wide, so it cannot tell one request's warnings from another's.
_COLLECTED: ContextVar[list[str] | None] = ContextVar("cautions", default=None)


def caution(message: str, stacklevel: int = 2) -> None:
    """A UserWarning, unless this thread is collecting them. `stacklevel` is as `warnings.warn` takes it."""
    if (collected := _COLLECTED.get()) is None:
        warnings.warn(message, stacklevel=stacklevel + 1)
    elif message not in collected:
        collected.append(message)


@contextmanager
def collecting(collected: list[str]) -> Iterator[None]:
    """Add this thread's cautions to `collected`, for a caller who would never see a warning."""
    token = _COLLECTED.set(collected)
    try:
        yield
    finally:
        _COLLECTED.reset(token)
