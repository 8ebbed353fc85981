"""Report the environment and check each kernel, for a bug report. Exits with 1 if a check fails."""

import argparse
from pathlib import Path

from workbench.checks import check_number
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
    gpu = parser.add_argument_group("the full check of a card, which `make gpu-check` runs")
    gpu.add_argument("--gpu", action="store_true", help="answer, verify, run the GPU tests and benchmark")
    gpu.add_argument("--rehearse", action="store_true", default=None, help="run the same steps on the CPU")
    gpu.add_argument("--minutes", type=float, help="the time for all of it (default: 8)")
    gpu.add_argument("--out", type=Path, help="the report (default: gpu-check.md)")


def run(args: argparse.Namespace) -> int:
    if args.model is None and flags.given(args, flags.MODEL_FLAGS):
        raise InputError("Engine flags apply to the checkpoint under test: add --verify MODEL.")
    if args.model is None and args.reference is not None:
        raise InputError("--reference is what a checkpoint is compared with: add --verify MODEL.")
    return 0 if (_check_card(args) if args.gpu else _check_installation(args)) else 1


def _check_installation(args: argparse.Namespace) -> bool:
    import torch

    from workbench.doctor import steps
    from workbench.doctor.environment import describe
    from workbench.models.loading.quantization import ROUNDINGS

    for name in "rehearse", "minutes", "out":
        if getattr(args, name) is not None:
            raise InputError(f"--{name} applies to the full check of a card: add --gpu.")
    if (width := args.quantization) in ROUNDINGS:
        raise InputError(
            f"--quantization {width} changes the answers on purpose, so it cannot agree with transformers: "
            "leave it out. The kernels for rounded weights are checked all the same."
        )
    print(f"{describe()}\n")
    healthy = steps.kernels("cpu", *["cuda:0"] * torch.cuda.is_available())
    if args.model is not None:
        with flags.load_llm(args) as llm:
            print(f"\n{llm.explain()}\n")
            healthy &= steps.verify_on_a_photo(llm, args.reference)
    return healthy


def _check_card(args: argparse.Namespace) -> bool:
    if args.model is not None:
        raise InputError("--gpu uses the bundled model: run --verify MODEL as a command of its own.")
    minutes = 8 if args.minutes is None else check_number("--minutes", args.minutes, 1)
    out = flags.check_output(args.out or Path("gpu-check.md"), (".md",))
    try:
        from workbench.doctor.gpu import gpu_check
    except ModuleNotFoundError as error:
        raise InputError(
            f"This Python lacks {error.name}. The check needs torch, triton, transformers, pillow, psutil "
            "and pytest: install them, or name another Python with `make gpu-check PYTHON=...`."
        ) from error
    return gpu_check(out, minutes, bool(args.rehearse))
