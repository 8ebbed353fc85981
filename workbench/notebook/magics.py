"""The magics. Each returns what the library call that it stands for returns."""

from __future__ import annotations

import argparse
import weakref
from collections.abc import Callable
from contextlib import closing
from time import monotonic
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, cell_magic, line_magic, magics_class, no_var_expand
from IPython.display import display

import workbench as wb
from workbench.errors import EngineError, InputError
from workbench.flags import given, spelling
from workbench.notebook import options
from workbench.notebook.variables import Namespace, fill_in, read_prompts

if TYPE_CHECKING:
    from workbench.llm import LLM
    from workbench.result import Result, Stream

_REDRAW_SECONDS = 0.05


def _magic(parser: options.Parser) -> Callable[[Callable[..., Any]], Any]:
    """Parse the line, answer --help, honour --into, and turn a refusal into one line."""

    def decorate(method: Callable[..., Any]) -> Any:
        def magic(self: WorkbenchMagics, line: str, *body: str) -> Any:
            try:
                args = parser.read(line, self.variables)
                if args.help:
                    print(parser.format_help())
                    return None
                value = method(self, args, *body)
            except (InputError, EngineError, OSError) as error:
                raise UsageError(f"{parser.prog}: {' '.join(str(error).splitlines())}") from None
            if args.into:
                self.shell.user_ns[args.into] = value
            return value

        magic.__name__, magic.__doc__ = method.__name__, parser.format_help()
        return (cell_magic if parser.prog.startswith("%%") else line_magic)(no_var_expand(magic))

    return decorate


def allow_an_empty_body(lines: list[str]) -> list[str]:
    """IPython refuses a cell magic with no body, but a dataset may bring its own prompts."""
    if len(lines) == 1 and lines[0].split()[:1] in (["%%wb_sweep"], ["%%wb_ask"]):
        return [*lines, "\n"]
    return lines


@magics_class
class WorkbenchMagics(Magics):
    shell: InteractiveShell

    def __init__(self, shell: InteractiveShell) -> None:
        super().__init__(shell)
        self._model_name = "llm"
        self._loaded: weakref.WeakKeyDictionary[LLM, str] = weakref.WeakKeyDictionary()  # with what
        self._answer: Result | None = None

    @property
    def variables(self) -> Namespace:
        return self.shell.user_ns

    @property
    def own_variables(self) -> Namespace:
        """Without IPython's, so that a prompt's $exit or $_ is text."""
        hidden = self.shell.user_ns_hidden
        return {
            name: value
            for name, value in self.variables.items()
            if not name.startswith("_") and (name not in hidden or hidden[name] is not value)
        }

    @_magic(options.LOAD)
    def wb_load(self, args: argparse.Namespace) -> LLM:
        if args.model is None:
            raise InputError("Name a model: a hub name, a folder, or shapes for the bundled toy.")
        settings = given(args, options.ENGINE_FLAGS)
        asked, llm = repr((args.model, settings)), self.variables.get(args.into)
        # Running the cell again must not put a second copy on the card.
        if not isinstance(llm, wb.LLM) or self._loaded.get(llm) != asked or llm._runtime.engine.closed:
            llm = wb.LLM(args.model, **settings)
        self._loaded[llm], self._model_name = asked, args.into
        return llm

    @_magic(options.ASK)
    def wb_ask(self, args: argparse.Namespace, body: str) -> Result:
        self._answer = None  # or a failed cell would leave %wb_attention showing an older answer
        llm = self._model(args) if args.after is None else None
        prompt = fill_in(body.strip(), self.own_variables)
        if not prompt:
            raise InputError("There is no prompt: write it on the lines under the first.")
        if llm is None:
            if not isinstance(args.after, wb.Result) or args.llm is not None:
                raise InputError("--after names a Result, which has its own model: write --after $r alone.")
            self._answer = args.after.follow_up(prompt, _flat(args.media), **given(args, options.SETTINGS))
            return self._answer
        with closing(llm._ask_streaming(_flat(args.media), prompt, given(args, options.SETTINGS))) as stream:
            if hasattr(self.shell, "kernel"):
                _stream_to_card(stream, llm._runtime.family.checkpoint.name, prompt)
            else:
                for piece in stream:
                    print(piece, end="", flush=True)
                print()
            self._answer = stream.result
        return self._answer

    @_magic(options.SWEEP)
    def wb_sweep(self, args: argparse.Namespace, body: str) -> Any:
        llm, prompts = self._model(args), read_prompts(body, self.own_variables)
        if not prompts and args.dataset is None:
            raise InputError("There is no prompt: write one on each line under the first, or give --dataset.")
        lists = {"media": _flat(args.media), "prompt": prompts, **given(args, options.SETTINGS)}
        for name in given(args, options.SETTINGS):
            if not lists[name]:
                raise InputError(f"{spelling(name)} is an empty list: give at least one value.")
        axes = {name: values[0] if _is_single(values) else values for name, values in lists.items() if values}
        return llm.sweep(**axes, **given(args, options.SWEEP_OPTIONS))

    @_magic(options.ATTENTION)
    def wb_attention(self, args: argparse.Namespace) -> Any:
        return self._result(args).attention(**_with_word(args, given(args, options.ATTENTION_OPTIONS)))

    @_magic(options.SALIENCY)
    def wb_saliency(self, args: argparse.Namespace) -> Any:
        return self._result(args).saliency(**_with_word(args, given(args, options.SALIENCY_OPTIONS)))

    @_magic(options.PANEL)
    def wb_panel(self, args: argparse.Namespace) -> Any:
        return wb.panel(self._model(args), **given(args, options.PANEL_OPTIONS))

    def _result(self, args: argparse.Namespace) -> Result:
        result = self._answer if args.result is None else args.result
        if result is None:
            raise InputError("There is no answer to look into: run %%wb_ask first, or give --result $NAME.")
        if not hasattr(result, "attention"):
            raise InputError(f"--result is a {type(result).__name__}: name a Result, as in --result $r.")
        return result

    def _model(self, args: argparse.Namespace) -> LLM:
        llm = self.variables.get(self._model_name) if args.llm is None else args.llm
        if llm is None:
            raise InputError("No model is loaded: run %wb_load MODEL first, or give --llm $NAME.")
        if not isinstance(llm, wb.LLM):
            name = f"The variable {self._model_name}" if args.llm is None else "--llm"
            raise InputError(f"{name} is a {type(llm).__name__}: run %wb_load MODEL, or give --llm $NAME.")
        return llm


def _with_word(args: argparse.Namespace, settings: dict[str, Any]) -> dict[str, Any]:
    if not args.word:
        return settings
    if "token" in settings:
        raise InputError("Both a word and --token were given: remove one.")
    return settings | {"token": args.word[0] if len(args.word) == 1 else " ".join(map(str, args.word))}


def _flat(media: list[Any]) -> list[Any]:
    """A variable that holds a list means what that list means to the library."""
    return [item for word in media for item in (word if isinstance(word, list | tuple) else [word])]


def _is_single(values: list[Any]) -> bool:
    return len(values) == 1 and not isinstance(values[0], list | tuple)


def _stream_to_card(stream: Stream, model: str, prompt: str) -> None:
    """The card is emptied at the end, for the Result to take its place. An interrupt leaves it."""
    from workbench.viz import html

    start = stream._run.given_start

    def card(text: str) -> dict[str, str]:
        drawn = html.card(model, prompt, text + "▍", start=start, writing=True)
        return {"text/html": html.fragment(drawn), "text/plain": text}

    handle, text, drawn = display(card(""), raw=True, display_id=True), "", 0.0
    for piece in stream:
        text += piece
        if monotonic() - drawn > _REDRAW_SECONDS:
            handle.update(card(text), raw=True)
            drawn = monotonic()
    handle.update({"text/plain": ""}, raw=True)
