"""Report the environment and check each kernel, for a bug report. Exits with 1 if a check fails."""

import argparse
from typing import Any

from workbench.cli import flags
from workbench.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--verify",
        "--model",
        dest="model",
        metavar="MODEL",
        help="also compare this checkpoint with transformers",
    )
    parser.add_argument(
        "--reference", metavar="FOLDER", help="the weights for transformers: a 4-bit model's dequantised copy"
    )
    flags.add_flags(parser, "engine, with --verify", flags.MODEL_FLAGS)


def run(args: argparse.Namespace) -> int:
    from workbench import samples
    from workbench.doctor.environment import hardware, software
    from workbench.doctor.kernels import check_kernels

    if args.model is None and flags.given(args, flags.MODEL_FLAGS):
        raise InputError("Engine flags apply to the checkpoint under test: add --verify MODEL.")
    if args.model is None and args.reference is not None:
        raise InputError("--reference is what a checkpoint is compared with: add --verify MODEL.")
    for name, value in {"hardware": hardware(), **software()}.items():
        print(f"{name:<16}{value}")
    print()
    healthy = True
    for line, ok in check_kernels():
        print(line)
        healthy &= ok
    if args.model is not None:
        with flags.load_llm(args) as llm:
            print(f"\n{llm.explain()}\n")
            budget: dict[str, Any] = {"max_pixels": 256 * 28 * 28}
            sized = budget.keys() <= llm._runtime.family.media_settings["image"]
            asked = llm.ask(
                samples.photo("chelsea"), "What is this?", max_tokens=8, **budget if sized else {}
            )
            report = asked.verify(reference=args.reference)
        print(report)
        healthy &= report.ok
    return 0 if healthy else 1
