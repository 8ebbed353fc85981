"""Measure speed and memory beside transformers, vLLM or llama.cpp.

Run it with nothing else running. Only ratios within one run mean much.
"""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from workbench.bench import cases, shapes
from workbench.bench.table import FAILED, Table
from workbench.checks import check_int
from workbench.cli import flags
from workbench.errors import InputError

_SUITES = ("generation", "int4", "llama.cpp", "preprocessing", "quantization", "scaling", "server", "sweep")
_WITH_CASES = ("generation", "int4", "quantization")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", nargs="?", choices=_SUITES, default="generation", help="default: generation")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", help="a hub name, a folder, or shapes")
    source.add_argument(
        "--shape",
        choices=[*(name + end for name in shapes.SHAPES for end in ("", shapes.PACKED)), shapes.HYBRID],
        help="random weights of a real shape (default: qwen2-vl-2b)",
    )
    parser.add_argument(
        "--against",
        nargs="*",
        metavar="ENGINE",
        help="transformers-float32, -bfloat16 or -float16, or vllm; the first is the base",
    )
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=[*cases.CASES, "all"],
        metavar="CASE",
        help=f"{', '.join(cases.CASES)} or all (default: all on a card, the first two on a CPU)",
    )
    parser.add_argument(
        "--batches",
        nargs="+",
        type=int,
        metavar="N",
        help="for decode and sampling (default: 1 8 64 256 on a card, 1 8 on a CPU)",
    )
    parser.add_argument(
        "--quick", action="store_true", help="every case and batch, in one round with shorter prompts"
    )
    parser.add_argument("--rounds", type=int, help="how often each side is timed (default: 3)")
    parser.add_argument("--steps", type=int, default=16, help="decode steps to time (default: 16)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of Markdown")
    flags.add_flags(parser, "engine", flags.MODEL_FLAGS)


def run(args: argparse.Namespace) -> int:
    from workbench.doctor.environment import hardware

    if args.rounds is not None and args.suite in ("scaling", "server", "sweep"):
        raise InputError(f"The {args.suite} suite runs once: leave out --rounds.")
    args.rounds = (1 if args.quick else 3) if args.rounds is None else check_int("--rounds", args.rounds, 1)
    check_int("--steps", args.steps, 1)
    if args.against is not None and args.suite != "generation":
        raise InputError(f"--against applies to the generation suite: leave it out for {args.suite}.")
    for flag in "cases", "batches", "quick":
        suites = (*_WITH_CASES, "llama.cpp") if flag == "batches" else _WITH_CASES
        if getattr(args, flag) and args.suite not in suites:
            raise InputError(f"--{flag} applies to {', '.join(suites)}: leave it out for {args.suite}.")
    for batch in args.batches or ():
        check_int("--batches", batch, 1)
    if args.batches and args.cases and not {"decode", "sampling", "all"} & set(args.cases):
        raise InputError("--batches applies to decode and sampling: add one to --cases, or leave it out.")
    with tempfile.TemporaryDirectory(prefix="workbench-bench-") as scratch:
        table = _measure(args, Path(scratch))
        table.title = table.title.replace(f"{scratch}/", "random ")
    table.notes.append(hardware())
    print(json.dumps(asdict(table), indent=2) if args.json else table)
    return int(any(FAILED in row for row in table.rows))


def _measure(args: argparse.Namespace, scratch: Path) -> Table:
    from workbench.bench import generation, llama_cpp, preprocessing, scaling, sweeping
    from workbench.models.loading.checkpoint import LAPTOP_MODEL
    from workbench.models.loading.quantization import ROUNDINGS

    settings, model = flags.given(args, flags.MODEL_FLAGS), args.model
    if args.suite == "sweep":
        if args.shape:
            raise InputError(
                "The sweep suite runs SmolVLM, or another Idefics3 by --model: leave out --shape."
            )
        return sweeping.as_table(sweeping.time_sweep(model or LAPTOP_MODEL, settings, args.steps + 1))
    shape = args.shape or "qwen2-vl-2b"
    options = generation.Options(args.cases, args.batches, args.rounds, args.steps, args.quick)
    if args.suite == "preprocessing":
        if model or settings:
            raise InputError("The preprocessing suite runs no model: leave out --model and the engine flags.")
        shapes.write_metadata(shape, scratch)
        return preprocessing.compare(scratch, scratch, args.rounds)
    if args.suite == "int4":
        if model:
            raise InputError("The int4 suite makes its two checkpoints itself: give --shape, not --model.")
        if shape == shapes.HYBRID:
            raise InputError(f"{shape} has no 4-bit form here: give the int4 suite another --shape.")
        plain = shape.removesuffix(shapes.PACKED)
        small, large = (str(shapes.write_checkpoint(n, scratch)) for n in (plain + shapes.PACKED, plain))
        return generation.compare_widths({"4 bits": (small, settings), "16 bits": (large, settings)}, options)
    if args.suite == "llama.cpp":
        if model:
            raise InputError("The llama.cpp suite writes its own weights: give --shape, not --model.")
        batches = sorted(set(args.batches or cases.CPU_BATCHES))
        return llama_cpp.compare(shape, scratch, settings, batches, args.rounds, args.steps)
    if args.suite == "quantization" and args.quantization not in ROUNDINGS:
        raise InputError("The quantization suite needs --quantization int8 or --quantization int4.")
    generation.check_rivals(args.against or ())  # before gigabytes of weights are written
    model = model or str(shapes.write_checkpoint(shape, scratch))
    if args.suite == "quantization":
        sides = {
            args.quantization: (model, settings),
            "Unrounded": (model, settings | {"quantization": None}),
        }
        return generation.compare_widths(sides, options)
    if args.suite == "scaling":
        return scaling.measure(model, settings, args.steps)
    if args.suite == "server":
        return _serving(model, settings, args.steps)
    return generation.compare(model, settings, args.against, options)


def _serving(model: str, settings: dict[str, Any], steps: int) -> Table:
    from workbench.bench import serving
    from workbench.llm import LLM
    from workbench.server import serve

    with LLM(model, **settings) as llm, serve(llm, keep_results=0) as server:
        return serving.as_table(model, serving.measure_serving(server.base_url, max_tokens=steps + 1))
