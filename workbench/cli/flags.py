"""What several subcommands share."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.errors import InputError
from workbench.flags import MEDIA_FLAGS, MODEL_FLAGS, SAMPLING_FLAGS, Flags, add_flags, given, pixels

if TYPE_CHECKING:
    from workbench.llm import LLM

__all__ = [
    "MEDIA_FLAGS",
    "MODEL_FLAGS",
    "SAMPLING_FLAGS",
    "Flags",
    "add_flags",
    "add_model_flags",
    "check_output",
    "given",
    "load_llm",
    "pixels",
]


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model", help="a hub name, a folder, or shapes (default: Qwen/Qwen2-VL-2B-Instruct)"
    )
    add_flags(parser, "engine", MODEL_FLAGS)


def load_llm(args: argparse.Namespace, *more: Flags) -> LLM:
    from workbench.llm import LLM

    return LLM(*([] if args.model is None else [args.model]), **given(args, MODEL_FLAGS, *more))


def check_output(path: Path, suffixes: tuple[str, ...]) -> Path:
    """Refuse a file that could not be written, before any work is done for it."""
    path = path.expanduser()
    if path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {path}: its name must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: make the folder {path.parent} first.")
    return path
