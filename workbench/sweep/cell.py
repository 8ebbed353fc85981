"""One cell of a sweep, read from its saved record."""

from __future__ import annotations

import copy
import warnings
from dataclasses import fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

from PIL import Image

from workbench.errors import InputError
from workbench.grounding import Box, Point
from workbench.grounding.reasoning import AnswerParts, split_reasoning
from workbench.sweep.storage.folder import Record, RunFolder
from workbench.viz import html
from workbench.viz.frames import MarkedFrame, by_frame, draw_frames, draw_regions

if TYPE_CHECKING:
    from torch import Tensor

    from workbench.outputs import CompletionOutput


class Cell:
    """A request and its answer, with no model behind it. One that failed has an `error` and no text."""

    def __init__(self, record: Record, folder: RunFolder) -> None:
        self._record, self._folder = record, folder
        self._answer: Record = record.get("answer", {})

    @property
    def question(self) -> str:
        """The prompt as it was asked, with a dataset's values filled in."""
        return self._record["prompt"]

    @property
    def media(self) -> list[str]:
        """The names of its pictures and videos."""
        return [item["name"] for item in self._record["media"]]

    @property
    def expected(self) -> str | list[str] | None:
        """The right answer, or several that all count."""
        return self._record.get("expected")

    @property
    def expected_box(self) -> tuple[float, ...] | None:
        """The true box, or the first of several."""
        return next(iter(self.expected_boxes), None)

    @property
    def expected_boxes(self) -> list[tuple[float, ...]]:
        saved = _tuples(self._record.get("expected_box") or [])
        return [saved] if saved and not isinstance(saved[0], tuple) else list(saved)

    @property
    def columns(self) -> dict[str, Any]:
        """The other columns of its dataset row."""
        return dict(self._record.get("columns", {}))

    @property
    def error(self) -> str | None:
        return self._record.get("error")

    @property
    def scores(self) -> dict[str, float | None]:
        return dict(self._record.get("scores", {}))

    @property
    def text(self) -> str:
        return self._answer.get("text", "")

    @property
    def final_text(self) -> str:
        """What follows `</think>`, or else all of `text`. Empty if the reasoning never ends."""
        return self._parts.final or ""

    @property
    def reasoning(self) -> str | None:
        """What comes before `</think>`, or all that was written if it never came. None if there is none."""
        return self._parts.reasoning

    @property
    def tokens(self) -> list[str]:
        """The text of each answer token, special ones included."""
        return list(self._answer.get("tokens", []))

    @property
    def token_ids(self) -> list[int]:
        return list(self._answer.get("token_ids", []))

    @cached_property
    def outputs(self) -> list[CompletionOutput]:
        """The answer in vLLM's shape. Empty if the cell failed."""
        from workbench.outputs import CompletionOutput, Logprob

        if not (answer := self._answer):
            return []
        tables = None
        if decoded := answer.get("decoded"):
            tables = []
            tops = answer.get("top_logprobs") or [()] * len(self.token_ids)
            for chosen, logprob, rank, top in zip(self.token_ids, answer["logprobs"], answer["ranks"], tops):
                table = {chosen: Logprob(logprob, rank, decoded[str(chosen)])}
                for place, (token, value) in enumerate(top, 1):
                    table.setdefault(token, Logprob(value, place, decoded[str(token)]))
                tables.append(table)
        ending = answer["finish_reason"], answer["stop_reason"]
        return [CompletionOutput(0, self.text, self.token_ids, sum(answer["logprobs"]), tables, *ending)]

    @property
    def boxes(self) -> list[Box]:
        """In pixels of the upright original. With several pictures, of the last."""
        return [_region(Box, saved) for saved in self._answer.get("boxes", [])]

    @property
    def points(self) -> list[Point]:
        return [_region(Point, saved) for saved in self._answer.get("points", [])]

    @property
    def box_warning(self) -> str | None:
        """A message if the answer holds coordinates that are in neither `boxes` nor `points`."""
        return self._answer.get("box_warning")

    @property
    def settings(self) -> dict[str, Any]:
        """The model, sampling and media settings that took effect."""
        settings = copy.deepcopy(self._answer.get("settings", {}))
        # JSON has neither tuples nor numbers as keys.
        for item in settings.get("media", []):
            item |= {name: tuple(item[name]) for name in ("source_size", "size")}
        if settings:
            settings["logit_bias"] = {int(token): bias for token, bias in settings["logit_bias"].items()}
        return settings

    @property
    def timings(self) -> dict[str, float]:
        """Seconds per stage, and their total. In a batch, a stage's time is shared with the neighbours."""
        return dict(self._answer.get("timings", {}))

    @property
    def captured(self) -> dict[str, Tensor]:
        """What the sweep's `capture=` collected, read from the run's folder."""
        from safetensors.torch import load_file

        if not self._answer.get("captured"):
            return {}
        path = self._folder.activations(self._record["id"])
        if not path.is_file():
            raise InputError(f"{path} is missing: run the sweep again to restore it.")
        return load_file(path)

    def draw(self) -> Image.Image:
        """The boxes and points on the saved copy of the picture, at the original's size."""
        if (picture := self._preview()) is None:
            raise InputError(f"This cell has no picture to draw on. {self.error or ''}".strip())
        frames = self._marked_frames()
        if self.box_warning:
            warnings.warn(self.box_warning, stacklevel=2)
        if missing := len(self._answer.get("frames", [])) - len(frames):
            warnings.warn(
                f"The run has no copy of {missing} of the marked frames, so they are not drawn.", stacklevel=2
            )
        if frames:
            return draw_frames(frames, self._source_size)
        return draw_regions(picture, self._source_size, [] if missing else [*self.boxes, *self.points])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or hasattr(type(self), name):
            return object.__getattribute__(self, name)
        cause = (
            f"it failed. {self.error}"
            if self.error
            else "it was read from a saved run. To look inside it, call the sweep again with the same out=."
        )
        raise AttributeError(f"This cell has no {name!r}: {cause}")

    def __repr__(self) -> str:
        return f"Cell(error={self.error!r})" if self.error else f"Cell(text={self.text!r})"

    def _repr_html_(self) -> str:
        figures = [] if self._preview() is None else [html.figure(self.draw(), max_side=640)]
        facts = {name: f"{value:.3g}" for name, value in self.scores.items() if value is not None}
        facts |= {"Failed": self.error} if self.error else {"Answer": f"{len(self.tokens):,} tokens"}
        facts |= {"Warning": self.box_warning} if self.box_warning else {}
        title = self.settings.get("model", "")
        return html.fragment(
            html.card(title, self.question, self.text, figures, facts, start=self._given_start)
        )

    @property
    def _given_start(self) -> str:
        return self._answer.get("given_start", "")

    @property
    def _parts(self) -> AnswerParts:
        return split_reasoning(self.text, self._given_start)

    @property
    def _source_size(self) -> tuple[int, int]:
        return _tuples(self._answer["settings"]["media"][-1]["source_size"])

    def _preview(self, media: int = -1) -> Image.Image | None:
        """None if there is no picture, or its copy has been deleted."""
        if not (names := self._answer.get("previews")):
            return None
        return self._saved_picture(names[media])

    def _marked_frames(self) -> list[MarkedFrame]:
        """The saved frames of a video with their regions. Empty if no region has a time."""
        saved = self._answer.get("frames", [])
        frames = by_frame([*self.boxes, *self.points], [seconds for seconds, _ in saved])
        return [
            MarkedFrame(picture, saved[index][0], regions)
            for index, regions in frames.items()
            if (picture := self._saved_picture(saved[index][1]))
        ]

    def _saved_picture(self, name: str) -> Image.Image | None:
        path = self._folder.preview(name)
        try:
            with Image.open(path, formats=["JPEG"]) as picture:
                return picture.convert("RGB")
        except OSError:
            return None


def _region(kind: Any, saved: Record) -> Any:
    return kind(**{field.name: _tuples(saved[field.name]) for field in fields(kind) if field.name in saved})


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
