"""One run of one model, and the columns that its records come to."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from workbench.sweep.cell import Cell
from workbench.sweep.storage.folder import Record, RunFolder

_STAGES = ("prepare", "queue", "encode", "prefill", "decode")
MEASURES = (
    *("finish_reason", "logprob", "boxes", "size", "frames"),
    *("image_tokens", "prompt_tokens", "answer_tokens", "seconds"),
    *(f"{stage}_seconds" for stage in _STAGES),
)


@dataclass(frozen=True)
class SavedRun:
    folder: RunFolder
    header: Record
    records: list[Record]
    cell: Callable[[Record], Cell]  # makes a new one each time, so that no picture stays loaded


def coordinates(record: Record) -> dict[str, Any]:
    """What was asked, by name. Lists become tuples, so that pandas can group by them."""
    asked = {name: _hashable(value) for name, value in record["asked"].items()}
    media = " + ".join(item["name"] for item in record["media"]) or None
    return {"row": record["row"], "media": media, "prompt": record["prompt"], **asked}


def measures(record: Record) -> dict[str, Any]:
    """What a cell came to. `size` and `frames` are those of its first picture or video."""
    if (answer := record.get("answer")) is None:
        return {}
    settings = answer["settings"]
    return {
        "finish_reason": answer["finish_reason"],
        "logprob": sum(answer["logprobs"]),
        "boxes": len(answer["boxes"]),
        "size": "{}x{}".format(*settings["media"][0]["size"]) if settings["media"] else None,
        "frames": settings.get("nframes"),
        "image_tokens": sum(item["tokens"] for item in settings["media"]),
        "prompt_tokens": answer["prompt_tokens"],
        "answer_tokens": len(answer["token_ids"]),
        "seconds": answer["timings"]["total"],
        **{f"{stage}_seconds": answer["timings"].get(stage) for stage in _STAGES},
    }


def _hashable(value: Any) -> Hashable:
    if isinstance(value, dict):
        return tuple((int(token), bias) for token, bias in value.items())
    return tuple(value) if isinstance(value, list) else value
