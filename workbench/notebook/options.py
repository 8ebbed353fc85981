"""What each magic takes. Settings are spelt as on the command line."""

from __future__ import annotations

import argparse
import keyword
import re
from collections.abc import Callable
from typing import Any, NoReturn

from workbench.errors import InputError, unknown_name
from workbench.flags import MEDIA_FLAGS, MODEL_FLAGS, SAMPLING_FLAGS, Flags, add_flags, pixels
from workbench.notebook.variables import Namespace, split_line, value_of

SETTINGS: Flags = {"system": (str, "the system prompt"), **MEDIA_FLAGS, **SAMPLING_FLAGS}
SWEEP_OPTIONS: Flags = {
    "dataset": (str, "a folder, a CSV file or JSON Lines, in place of MEDIA"),
    "expected": (str, "the right answer, or a $variable that holds the right box"),
    "score": (str, "a built-in score's name, or a $variable that holds a function"),
    "out": (str, "the folder to save the run in, or to resume from"),
}
PANEL_OPTIONS: Flags = {"port": (int, "default: a free one"), "height": (int, "in pixels")}


class Parser(argparse.ArgumentParser):
    """Raises where argparse would exit. `--help` is the magic's to answer."""

    def __init__(self, name: str, arguments: str, description: str) -> None:
        # argparse formats both with %.
        usage = f"{name} {arguments}".replace("%", "%%")
        super().__init__(name, usage, description, add_help=False, allow_abbrev=False)
        self.add_argument("-h", "--help", action="store_true", help="show this text")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. Run {self.prog}? for help.")

    def read(self, line: str, namespace: Namespace) -> argparse.Namespace:
        words = split_line(line, namespace)
        valid = [flag for action in self._actions for flag in action.option_strings]
        for word in words:
            if word.startswith("--") and word not in valid:
                raise unknown_name("option", word, valid)
        return self.parse_intermixed_args(words)

    def add_settings(self, title: str, flags: Flags) -> None:
        add_flags(self, title, {name: (_one(read), text) for name, (read, text) in flags.items()})

    def add_axes(self, flags: Flags) -> None:
        group = self.add_argument_group("axes")
        for name, (read, text) in flags.items():
            flag = "--" + name.replace("_", "-")
            if read is bool:
                group.add_argument(flag, dest=name, action="append_const", const=True, help=text)
                group.add_argument(f"--no-{flag[2:]}", dest=name, action="append_const", const=False)
            else:
                group.add_argument(flag, type=_several(read), nargs="+", action=_Join, metavar="X", help=text)

    def add_model(self) -> None:
        self.add_argument(
            "--llm", type=value_of, metavar="$NAME", help="the model (default: the last loaded)"
        )

    def add_into(self, what: str, default: str | None = None) -> None:
        self.add_argument(
            "--into", type=_name, default=default, metavar="NAME", help=f"a variable for {what}"
        )


class _Join(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        earlier = getattr(namespace, self.dest) or []
        setattr(namespace, self.dest, earlier + [value for listed in values for value in listed])


def _one(read: Callable[[str], Any]) -> Callable[[str], Any]:
    """A variable's object goes to the library as it is, and is checked there."""

    def value(word: str) -> Any:
        found = value_of(word)
        return read(found) if isinstance(found, str) else found

    value.__name__ = read.__name__  # argparse names the type in its message
    return read if read is bool else value


def _several(read: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def values(word: str) -> list[Any]:
        found = value_of(word)
        if not isinstance(found, str):
            return list(found) if isinstance(found, list | tuple | range) or _is_array(found) else [found]
        # 200,704 is more likely one number than a budget of 200 pixels and one of 704.
        if read is pixels and re.fullmatch(r"\d{1,3}(,\d{3})+", found):
            raise argparse.ArgumentTypeError(f"commas separate values: write {found.replace(',', '')}")
        return [found] if read is str else [read(part) for part in found.removesuffix(",").split(",")]

    values.__name__ = read.__name__
    return values


def _is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0


def _name(word: str) -> str:
    if not word.isidentifier() or keyword.iskeyword(word):
        raise argparse.ArgumentTypeError(f"{word} cannot name a variable")
    return word


def indices(text: str) -> list[int]:
    """Numbers and ranges, as in 3,20-23."""
    chosen: list[int] = []
    for part in text.split(","):
        span = re.fullmatch(r"(\d{1,4})-(\d{1,4})", part)
        if span and int(span[1]) > int(span[2]):
            raise argparse.ArgumentTypeError(f"{part} runs backwards: write {span[2]}-{span[1]}")
        chosen += range(int(span[1]), int(span[2]) + 1) if span else [int(part)]
    return chosen


LOAD = Parser("%wb_load", "MODEL [options]", "Load a model into the variable llm, for the other magics.")
LOAD.add_argument("model", nargs="?", type=value_of, metavar="MODEL", help="a hub name, a folder, or shapes")
LOAD.add_into("the model, in place of llm", "llm")
LOAD.add_settings("engine", MODEL_FLAGS)

ASK = Parser(
    "%%wb_ask",
    "[MEDIA ...] [options]",
    "Ask the question in the cell's body, and stream the answer. The cell's value is the Result. "
    "In the body, $name and ${name} stand for a variable of that name, and $$name for the text $name.",
)
ASK.add_argument("media", nargs="*", type=value_of, metavar="MEDIA", help="paths, URLs or $variables")
ASK.add_model()
ASK.add_into("the Result")
ASK.add_settings("settings", SETTINGS)

SWEEP = Parser(
    "%%wb_sweep",
    "[MEDIA ...] [options]",
    "Ask each line of the cell's body about each MEDIA, under every combination of settings. "
    "List a setting's values with commas or spaces, or name a $list. The cell's value is the Sweep.",
)
SWEEP.add_argument("media", nargs="*", type=value_of, metavar="MEDIA", help="paths, URLs or $variables")
SWEEP.add_model()
SWEEP.add_into("the Sweep")
SWEEP.add_settings("scoring and saving", SWEEP_OPTIONS)
SWEEP.add_axes(SETTINGS)

ATTENTION = Parser(
    "%wb_attention", "[WORD] [options]", "Show where the model looked to write part of the last answer."
)
ATTENTION.add_argument("word", nargs="*", type=value_of, metavar="WORD", help="default: the whole answer")
ATTENTION.add_argument(
    "--result", type=value_of, metavar="$NAME", help="default: that of the last %%%%wb_ask"
)
ATTENTION.add_into("the map")
ATTENTION_OPTIONS: Flags = {
    "token": (int, "an index, in place of WORD"),
    "layers": (indices, "as in 3,20-23 (default: all)"),
    "heads": (indices, "likewise"),
    "method": (str, "contrast, raw, relative or heads"),
    "of": (str, "answer or prompt: where WORD is"),
}
ATTENTION.add_settings("map", ATTENTION_OPTIONS)

PANEL = Parser("%wb_panel", "[options]", "Show the Gradio panel under the cell. Its close() stops it.")
PANEL.add_model()
PANEL.add_into("the panel")
PANEL.add_settings("panel", PANEL_OPTIONS)
