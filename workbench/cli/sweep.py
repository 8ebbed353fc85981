"""Run every combination of media, prompts and settings, or a dataset, and save the run.

A flag that is repeated, or given values with commas, is an axis: --max-pixels 64*28*28,256*28*28.
Running the same command again resumes. With only --out, a saved run is shown or exported, with no model.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.checks import check_int
from workbench.cli import flags
from workbench.errors import InputError

if TYPE_CHECKING:
    from workbench.sweep import Sweep

_AXES = {**flags.MEDIA_FLAGS, **flags.SAMPLING_FLAGS, **flags.ANSWER_FLAGS}
_MOST_LINES = 60
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")
_COLUMN_WIDTH = 3.25  # inches


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("media", nargs="*", metavar="MEDIA", help="paths or URLs, each asked about alone")
    parser.add_argument("-p", "--prompt", action="append", help="repeat it for several")
    parser.add_argument("--system", action="append", help="the system prompt; repeat it for several")
    parser.add_argument("--dataset", help="a folder, or a CSV, JSON, Parquet or xlsx file, in place of MEDIA")
    parser.add_argument("--columns", help="the dataset's column for each role: media=img,expected=label")
    parser.add_argument("--box-format", help="how the expected boxes are written: xyxy, xywh or cxcywh")
    parser.add_argument("--media-root", help="the folder that the dataset's paths start from")
    parser.add_argument("--out", type=Path, help="the folder to save the run in, or to resume from")
    parser.add_argument("--csv", type=Path, help="write the table to this file")
    parser.add_argument("--html", type=Path, help="write the grid to this file")
    parser.add_argument(
        "--score", action="append", help="built-in scores, as in vqa,anls; also for a saved run"
    )
    parser.add_argument("--compare", metavar="AXIS", help="test each value of this axis against its first")
    parser.add_argument("--worst", type=int, metavar="N", help="show and export only the N lowest cells")
    parser.add_argument("--plot", type=Path, help="write a figure of a paper's column width to this file")
    parser.add_argument("--plot-x", metavar="AXIS", help="an axis, image_tokens or seconds")
    parser.add_argument("--coco", type=Path, help="write the boxes to this file, for pycocotools")
    parser.add_argument("--executor", choices=("local", "ray"), help="ray runs an engine per worker")
    parser.add_argument("--workers", type=int, help="how many, with --executor ray")
    flags.add_model_flags(parser)
    flags.add_axes(parser, _AXES, metavar="X[,X...]")


def run(args: argparse.Namespace) -> None:
    from workbench.sweep import load_run
    from workbench.sweep.scores.scorer import Scorer

    csv = args.csv and flags.check_output(args.csv, (".csv",))
    page = args.html and flags.check_output(args.html, (".html",))
    coco = args.coco and flags.check_output(args.coco, (".json",))
    figure = args.plot and flags.check_output(args.plot, (".pdf", ".svg", ".eps", ".png"))
    args.score = args.score and ",".join(args.score)
    Scorer(args.score)  # a mistyped name should not wait for the model to load
    if args.worst is not None:
        check_int("--worst", args.worst, 1)
    if args.plot_x and not figure:
        raise InputError("--plot-x needs --plot FILE: add that, or remove --plot-x.")
    if (args.columns or args.box_format or args.media_root) and not args.dataset:
        raise InputError("--columns, --box-format and --media-root need --dataset: add it, or remove them.")
    if args.media or args.prompt or args.dataset:
        sweep = _run(args)
    elif args.out and not flags.given(args, _AXES, flags.MODEL_FLAGS) and not (args.model or args.system):
        sweep = load_run(args.out).evaluate(args.score) if args.score else load_run(args.out)
    else:
        raise InputError("Give MEDIA with --prompt, or --dataset. To open a saved run, give only --out.")
    first = args.score and args.score.split(",")[0].strip()
    shown = sweep if args.worst is None else sweep.worst(args.worst, first)
    if csv:
        shown.to_csv(csv)
    if page:
        shown.to_html(page)
    if coco:
        sweep.to_coco(coco)
    if figure:
        sweep.plot(first, args.plot_x and args.plot_x.replace("-", "_"), width=_COLUMN_WIDTH).savefig(figure)
    print(_as_text(shown, args.worst is not None))  # after the exports, which a closed pipe must not cost
    if args.compare:
        tests = sweep.compare(args.compare.replace("-", "_"), first)
        print("\n" + tests.to_string(index=False, float_format="{:.3g}".format))
    if not (args.out or csv or page or coco or figure):
        print("Nothing was saved: add --out, --csv or --html to keep a sweep.", file=sys.stderr)


def _run(args: argparse.Namespace) -> Sweep:
    from workbench.media import resolve
    from workbench.sweep.datasets.rows import read_dataset
    from workbench.sweep.plan import plan_sweep
    from workbench.sweep.storage.folder import RunFolder

    lists = {"prompt": args.prompt, "system": args.system, **flags.given(args, _AXES)}
    settings = {name: values if len(values) > 1 else values[0] for name, values in lists.items() if values}
    prompt = settings.pop("prompt", None)
    # A mistyped path or setting should not wait for the model to load.
    if args.media and args.dataset:
        raise InputError("Both MEDIA and --dataset were given: put the media in the dataset's rows.")
    for name in args.media:
        if os.path.isdir(name) or (os.path.isfile(name) and name.lower().endswith(_TABLES)):
            raise InputError(
                f"{name} is not a picture or video: to sweep what it holds, write --dataset {name}."
            )
    if args.out:
        RunFolder(args.out).check_writable()
    media = resolve(args.media) or None
    dataset = None
    if args.dataset:
        dataset = read_dataset(args.dataset, args.columns, args.box_format, args.media_root)
        print(dataset.summary, file=sys.stderr)
    plan_sweep(None, "" if args.dataset else prompt, None, None, settings)
    options = {"dataset": dataset, "out": args.out, "executor": args.executor, "workers": args.workers}
    options["score"] = args.score
    with flags.load_llm(args) as llm:
        return llm.sweep(media, prompt, **{k: v for k, v in options.items() if v is not None}, **settings)


def _as_text(sweep: Sweep, each_cell: bool) -> str:
    """The answers, or their means if there are too many to read."""
    table, scores = sweep.df, list(sweep._table.scores.values())
    if not each_cell and (len(table) > _MOST_LINES or (scores and "row" in sweep.axes)):
        return sweep.summary().to_string(index=False, float_format="{:.3f}".format)
    varied = [name for name, values in sweep.axes.items() if len(values) > 1 or each_cell]
    varied += ["media"] * ("row" in varied)
    answers = table["text"].where(table["error"].isna(), "failed: " + table["error"].fillna("").astype(str))
    shown = table[[*varied, *scores]].assign(text=answers)
    lines = [list(shown.columns), *([_printable(value) for value in row] for row in shown.to_numpy(object))]
    widths = [max(map(len, column)) for column in zip(*lines)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _printable(value: Any) -> str:
    """On one line, and with nothing that a terminal would act on."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value).strip())
