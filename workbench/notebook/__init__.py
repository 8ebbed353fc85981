"""Magics and widgets. See docs/notebooks.md. The magics need only IPython, and the widgets the lab extra."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from workbench.errors import InputError

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from workbench.inspect.selection import Selection
    from workbench.llm import LLM
    from workbench.notebook.comparison import Comparison
    from workbench.notebook.explorer import Explorer
    from workbench.result import Result

__all__ = ["compare", "explore", "load_ipython_extension"]


def load_ipython_extension(shell: InteractiveShell) -> None:
    """What `%load_ext workbench` calls."""
    from workbench.notebook.magics import WorkbenchMagics, allow_an_empty_body

    shell.register_magics(WorkbenchMagics)
    if allow_an_empty_body not in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.append(allow_an_empty_body)


def explore(result: Result, token: str | int | None = None, *, tokens: Selection = None) -> Explorer:
    """The answer, tinted by probability. Hover over a token to see where the model looked to write it.

    `token` is the word or index to start on. `tokens` limits the widget to part of a long answer.
    """
    _require("explore", "anywidget")
    from workbench.notebook.explorer import Explorer

    return Explorer(result, token, tokens)


def compare(llm: LLM, media: Any, prompt: str | list[str], **settings: Any) -> Comparison:
    """Answers side by side, each under live controls for the prompt, the pixel budget and sampling.

    The arguments are those of `llm.ask`. A list of prompts, or of a setting's values, has one entry for
    each of two to four columns.
    """
    _require("compare", "ipywidgets")
    from workbench.notebook.comparison import Comparison

    return Comparison(llm, media, {"prompt": prompt, **settings})


def _require(widget: str, package: str) -> None:
    if not find_spec(package):
        raise InputError(f"{widget}() needs {package}: run pip install '.[lab]' in the vlm-workbench folder.")
