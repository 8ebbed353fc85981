"""The `workbench` command. Each module but `flags` is a subcommand, with `configure` and `run`."""

import argparse
import io
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from pkgutil import iter_modules

import workbench
from workbench.errors import EngineError, InputError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="workbench", description="Run and inspect vision-language models.")
    parser.add_argument("--version", action="version", version=workbench.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in sorted({found.name for found in iter_modules(__path__)} - {"flags"}):
        module = import_module(f"workbench.cli.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        module.configure(command)
        command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, redirected output is not UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            return args.run(args) or 0
        except (InputError, EngineError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 2 if isinstance(error, InputError) else 1
        except KeyboardInterrupt:
            return 130
