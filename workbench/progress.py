"""Progress bars that leave nothing behind in a notebook."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class ProgressBar(tqdm):
    """In a notebook, one line of text that is emptied at the end. Elsewhere it is plain tqdm.

    tqdm's own notebook bar is a widget, which a saved notebook shows as an error, or as it first stood.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        self._in_notebook = in_notebook()
        self._output: Any = None
        super().__init__(*args, **options | ({"leave": False, "ncols": 100} if self._in_notebook else {}))

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if not self._in_notebook:
            return super().display(msg, pos)
        from IPython.display import display

        line = {"text/plain": str(self) if msg is None else msg}
        if self._output is None:
            self._output = display(line, raw=True, display_id=True)
        else:
            self._output.update(line, raw=True)
        return False  # or tqdm would also write to stderr when it closes


@contextmanager
def transformers_bars() -> Iterator[None]:
    """Draw transformers' bars, unless they are switched off, as ours."""
    from transformers.utils import logging

    def make(theirs: Any, args: Any, options: Any) -> Any:
        return (theirs if theirs is logging.EmptyTqdm else ProgressBar)(*args, **options)

    before = logging.set_tqdm_hook(make)
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


@contextmanager
def download_bars() -> Iterator[type[tqdm] | None]:
    """The `tqdm_class` for a download from the hub. Its client leaves some bars open, so this closes them."""
    from huggingface_hub.utils import are_progress_bars_disabled

    opened: list[tqdm] = []

    class DownloadBar(ProgressBar):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options)
            opened.append(self)

    try:
        yield DownloadBar if in_notebook() and not are_progress_bars_disabled() else None
    finally:
        for bar in opened:
            bar.close()
