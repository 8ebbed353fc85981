"""What several subcommands share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.engine.settings import EngineConfig
from workbench.errors import InputError
from workbench.flags import Flags, add_axes, add_flags, flags_of, given
from workbench.params import AnswerOptions, MediaOptions, SamplingParams

if TYPE_CHECKING:
    from workbench.llm import LLM

__all__ = ["add_axes", "add_flags", "flags_of", "given"]

MEDIA_FLAGS = flags_of(MediaOptions())
SAMPLING_FLAGS = flags_of(SamplingParams(temperature=0))
ANSWER_FLAGS = flags_of(AnswerOptions())
ENGINE_FLAGS = flags_of(EngineConfig())
# For every command but serve, since --seed is the sampling seed in ask and sweep.
MODEL_FLAGS = {name: entry for name, entry in ENGINE_FLAGS.items() if name != "seed"}


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", help="a hub name, a folder, or shapes (default: Qwen/Qwen2-VL-2B-Instruct)"
    )
    add_flags(parser, "engine", MODEL_FLAGS)


def load_llm(args: argparse.Namespace, flags: Flags = MODEL_FLAGS) -> LLM:
    from workbench.llm import LLM

    return LLM(*([] if args.model is None else [args.model]), **given(args, flags))


def check_output(path: Path, suffixes: tuple[str, ...]) -> Path:
    """Refuse a file that could not be written, before any work is done for it."""
    path = path.expanduser()
    if path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {path}: its name must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: make the folder {path.parent} first.")
    return path
