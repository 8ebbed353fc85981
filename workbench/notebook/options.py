"""What each magic takes. Settings are spelt as on the command line."""

import argparse
import keyword
from typing import NoReturn

from workbench.checks import TEXT, Kind, Setting
from workbench.engine.settings import EngineConfig
from workbench.errors import InputError, unknown_name
from workbench.flags import add_axes, add_flags, flags_of, indices, value_of
from workbench.notebook.variables import Namespace, split_line
from workbench.params import AnswerOptions, MediaOptions, SamplingParams

ENGINE_FLAGS = flags_of(EngineConfig())
SETTINGS = {
    "system": Setting(TEXT, "the system prompt"),
    **flags_of(MediaOptions()),
    **flags_of(SamplingParams(temperature=0)),
    **flags_of(AnswerOptions()),
}
SWEEP_OPTIONS = {
    "dataset": Setting(TEXT, "a folder, a CSV, JSON, Parquet or xlsx file, or a $table, in place of MEDIA"),
    "columns": Setting(TEXT, "the dataset's column for each role: media=img,expected=label"),
    "box_format": Setting(TEXT, "how the expected boxes are written: xyxy, xywh or cxcywh"),
    "media_root": Setting(TEXT, "the folder that the dataset's paths start from"),
    "expected": Setting(TEXT, "the right answer, or a $variable that holds the right box"),
    "score": Setting(TEXT, "a built-in score's name, or a $variable that holds a function"),
    "out": Setting(TEXT, "the folder to save the run in, or to resume from"),
}
PANEL_OPTIONS = {"port": Setting(Kind(int), "default: a free one"), "height": Setting(Kind(int), "in pixels")}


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

    def add_model(self) -> None:
        self.add_argument(
            "--llm", type=value_of, metavar="$NAME", help="the model (default: the last loaded)"
        )

    def add_into(self, what: str, default: str | None = None) -> None:
        self.add_argument(
            "--into", type=_name, default=default, metavar="NAME", help=f"a variable for {what}"
        )


def _name(word: str) -> str:
    if not word.isidentifier() or keyword.iskeyword(word):
        raise argparse.ArgumentTypeError(f"{word} cannot name a variable")
    return word


LOAD = Parser("%wb_load", "MODEL [options]", "Load a model into the variable llm, for the other magics.")
LOAD.add_argument("model", nargs="?", type=value_of, metavar="MODEL", help="a hub name, a folder, or shapes")
LOAD.add_into("the model, in place of llm", "llm")
add_flags(LOAD, "engine", ENGINE_FLAGS)

ASK = Parser(
    "%%wb_ask",
    "[MEDIA ...] [options]",
    "Ask the question in the cell's body, and stream the answer. The cell's value is the Result. "
    "In the body, $name and ${name} stand for a variable of that name, and $$name for the text $name.",
)
ASK.add_argument("media", nargs="*", type=value_of, metavar="MEDIA", help="paths, URLs or $variables")
ASK.add_model()
ASK.add_argument("--after", type=value_of, metavar="$NAME", help="a Result to follow up, with its model")
ASK.add_into("the Result")
add_flags(ASK, "settings", SETTINGS)

SWEEP = Parser(
    "%%wb_sweep",
    "[MEDIA ...] [options]",
    "Ask each line of the cell's body about each MEDIA, under every combination of settings. "
    "List a setting's values with commas or spaces, or name a $list. The cell's value is the Sweep.",
)
SWEEP.add_argument("media", nargs="*", type=value_of, metavar="MEDIA", help="paths, URLs or $variables")
SWEEP.add_model()
SWEEP.add_into("the Sweep")
add_flags(SWEEP, "scoring and saving", SWEEP_OPTIONS)
add_axes(SWEEP, SETTINGS, nargs="+", metavar="X")


def _map_parser(name: str, description: str, settings: dict[str, Setting]) -> Parser:
    parser = Parser(name, "[WORD] [options]", description)
    parser.add_argument("word", nargs="*", type=value_of, metavar="WORD", help="default: the whole answer")
    parser.add_argument(
        "--result", type=value_of, metavar="$NAME", help="default: that of the last %%%%wb_ask"
    )
    parser.add_into("the map")
    add_flags(parser, "map", settings)
    return parser


ATTENTION_OPTIONS = {
    "token": Setting(Kind(int), "an index, in place of WORD"),
    "layers": Setting(Kind(indices), "as in 3,20-23 (default: all)"),
    "heads": Setting(Kind(indices), "likewise"),
    "method": Setting(TEXT, "contrast, raw, relative or heads"),
    "of": Setting(TEXT, "answer or prompt: where WORD is"),
}
ATTENTION = _map_parser(
    "%wb_attention", "Show where the model looked to write part of the last answer.", ATTENTION_OPTIONS
)

SALIENCY_OPTIONS = {
    "token": ATTENTION_OPTIONS["token"],
    "layers": ATTENTION_OPTIONS["layers"],
    "method": Setting(TEXT, "paths, gradient_activation or gradient_attention"),
    "against": Setting(TEXT, "another answer, whose logprob is subtracted"),
}
SALIENCY = _map_parser(
    "%wb_saliency", "Show what part of the last answer depended on in the pictures.", SALIENCY_OPTIONS
)

PANEL = Parser("%wb_panel", "[options]", "Show the Gradio panel under the cell. Its close() stops it.")
PANEL.add_model()
PANEL.add_into("the panel")
add_flags(PANEL, "panel", PANEL_OPTIONS)
