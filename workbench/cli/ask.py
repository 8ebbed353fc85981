"""Ask about pictures or a video, and print the answer with its boxes."""

from __future__ import annotations

import argparse
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.cli import flags
from workbench.errors import InputError
from workbench.grounding.regions import position_text

if TYPE_CHECKING:
    from workbench.grounding import Box, Point
    from workbench.result import Result


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("media", nargs="+", metavar="MEDIA", help="paths or URLs")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument("--system", help="the system prompt")
    parser.add_argument(
        "--json", action="store_true", help="print answer, boxes, settings and timings as JSON"
    )
    parser.add_argument(
        "--out", type=Path, help="write a page with the attention map (.html), or the boxes (.png)"
    )
    check = parser.add_argument_group("verify (the exit status is 1 if the two differ)")
    check.add_argument("--verify", action="store_true", help="compare the answer with transformers")
    check.add_argument("--server", metavar="URL", help="compare it with an OpenAI-compatible server instead")
    check.add_argument("--server-model", metavar="NAME", help="the server's name for the model")
    check.add_argument("--api-key", metavar="KEY", help="the server's key (default: $WORKBENCH_API_KEY)")
    flags.add_model_flags(parser)
    flags.add_flags(parser, "media", flags.MEDIA_FLAGS)
    flags.add_flags(parser, "sampling", flags.SAMPLING_FLAGS)
    flags.add_flags(parser, "answer", flags.ANSWER_FLAGS)


def run(args: argparse.Namespace) -> int:
    from workbench.runtime.parsing import from_question
    from workbench.viz import html

    if args.server is None and (args.server_model or args.api_key):
        raise InputError("--server-model and --api-key are for a server: give its address as --server.")
    out = args.out and flags.check_output(args.out, (".html", ".png"))
    settings = flags.given(args, flags.MEDIA_FLAGS, flags.SAMPLING_FLAGS, flags.ANSWER_FLAGS)
    # A mistyped path or setting should not wait for the model to load.
    media = from_question(args.media, args.prompt).with_settings(settings).media
    with flags.load_llm(args) as llm:
        result = llm.ask(media, args.prompt, system=args.system, **settings)
        print(json.dumps(_as_json(result), ensure_ascii=False, indent=2) if args.json else _as_text(result))
        if out and out.suffix.lower() == ".png":
            result._drawing().save(out)
        elif out:
            looked = result.attention()
            card = result._card(html.figure(looked.draw(), repr(looked)))
            out.write_text(html.page("Answer", card), encoding="utf-8")
        return _verify(result, args) if args.verify or args.server is not None else 0


def _verify(result: Result, args: argparse.Namespace) -> int:
    key = None if args.server is None else args.api_key or os.environ.get("WORKBENCH_API_KEY")
    report = result.verify(server=args.server, api_key=key, model=args.server_model)
    print(report, file=sys.stderr if args.json else sys.stdout)  # JSON stays readable by a program
    return int(not report.ok)


def _as_text(result: Result) -> str:
    regions: list[Box | Point] = [*result.boxes, *result.points]
    lines = [f"{region.label}: {position_text(region)}" for region in regions]
    return "\n".join([result.text.strip(), *lines])


def _as_json(result: Result) -> dict[str, Any]:
    boxes, points = result.boxes, result.points  # on one line, so that a warning is printed once
    return {
        "text": result.text,
        "reasoning": result.reasoning,
        "final_text": result.final_text,
        "boxes": [asdict(box) for box in boxes],
        "points": [asdict(point) for point in points],
        "box_warning": result.box_warning,
        "token_ids": result.outputs[0].token_ids,
        "finish_reason": result.outputs[0].finish_reason,
        "prompt_tokens": len(result.prompt_token_ids),
        "settings": result.settings,
        "timings": result.timings,
    }
