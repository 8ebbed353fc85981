"""A region that a user has dragged: the answer without it, beside the original answer and a control."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from workbench.checks import check_names
from workbench.errors import InputError
from workbench.grounding import Box, Point
from workbench.grounding.regions import XYXY, bounds
from workbench.inspect.edits.interventions import Intervention, knockout, occlude
from workbench.inspect.edits.rerun import prepare
from workbench.inspect.layout import has_grid, layout_of, overlapping
from workbench.inspect.selection import select_media
from workbench.runtime.answer import regions_of
from workbench.runtime.run import Run
from workbench.runtime.streaming import Streamer
from workbench.viz.frames import by_frame, draw_regions
from workbench.viz.region import mark_region

# Each way to take a region away, with the title of its answer.
EDITS = {"cover": "Covered", "hide": "Hidden from attention"}
NO_GRID = "This model has no known token grid for this picture, so a region can be covered but not hidden."


@dataclass(eq=False)
class Outcome:
    """One of a probe's answers."""

    title: str
    run: Run  # it has no completion until its answer has ended
    media: int
    edit: Intervention | None = None  # None for the original
    text: str = ""
    logprob: float | None = None  # of the original's answer under this edit

    @property
    def box(self) -> XYXY | None:
        return self.edit.target.box if self.edit else None

    def hidden_cells(self, step: int | None = None) -> np.ndarray:
        """[tokens, 4]: the whole cells that a knockout hides, in one time step or in all."""
        if self.edit is None or self.edit.make_taps is None or self.box is None:
            return np.zeros((0, 4))
        cells, steps = layout_of(self.run)._cells(self.run.prompt.spans[self.media].visual)
        return cells[overlapping(cells, self.box) & (step is None or steps == step)]

    def draw(self, backdrop: Image.Image, step: int) -> Image.Image:
        """A time step of this run's picture, or of its map, with the edit and the answer's boxes on it."""
        size = self.run.prompt.spans[self.media].visual.source_size
        if self.box is not None:
            backdrop = mark_region(backdrop, size, self.box, self.hidden_cells(step))
        zoom = backdrop.width / size[0]
        return draw_regions(backdrop, backdrop.size, [_zoomed(one, zoom) for one in self.regions(step)])

    def regions(self, step: int) -> Sequence[Box | Point]:
        """As in `Result.boxes`, an answer's boxes lie on the last picture."""
        spans = self.run.prompt.spans
        if not self.run.completions or self.media != len(spans) - 1:
            return []
        visual, regions = spans[-1].visual, regions_of(self.run)
        if not (frames := by_frame(regions, visual.timestamps)):
            return regions
        per_step = len(visual.pixels) // visual.views[0].frames
        return [region for frame, own in frames.items() if frame // per_step == step for region in own]


class RegionProbe:
    """Making one checks the region and prepares the requests. `answer` then runs them."""

    def __init__(self, run: Run, how: str, box: Sequence[float], media: int = 0) -> None:
        check_names("way to edit a region:", [how], EDITS)
        self.how, self.media = how, select_media(run.prompt, media)
        if how == "hide" and not has_grid(run.prompt.spans[self.media].visual):
            raise InputError(NO_GRID)
        edit = (occlude if how == "cover" else knockout)(tuple(box), media=self.media)
        self.original = Outcome("Original", run, self.media, text=run.completions[0].text)
        self.edited = self._prepare(EDITS[how], edit)
        self.control: Outcome | None = None
        self.no_control = ""  # the reason, where there is none
        # Unlike `Result.control`, this leaves the original's own edits in place, so only the region differs.
        taken = [other.target for other in (*run.query.edits, edit) if other.target.box]
        try:
            moved = replace(edit, target=edit.target.elsewhere(run.prompt, taken))
            self.control = self._prepare("Control", moved)
        except InputError as error:
            self.no_control = str(error)
        self.stopped = False
        self._stream: Streamer | None = None

    @property
    def outcomes(self) -> list[Outcome]:
        return [self.original, self.edited, *filter(None, [self.control])]

    def answer(self) -> Generator[None, None, None]:
        """Yields whenever an outcome has changed. The answers run in turn, as they would with `but`."""
        try:
            for outcome in self.outcomes:
                if outcome.edit is not None and not self.stopped:
                    yield from self._write(outcome)
                if self.stopped:
                    return
                outcome.logprob = self._logprob(outcome.run)
                yield
        except BaseException:  # a fault, an interrupt, or a caller who has left
            self.stop()
            raise

    def stop(self) -> None:
        """Any thread may call this. What has been written is kept."""
        self.stopped = True
        if self._stream is not None:
            self._stream.close()

    def facts(self, outcome: Outcome) -> list[str]:
        """What to say under an answer."""
        facts = []
        if outcome.box is not None:
            hidden = len(outcome.hidden_cells())
            tokens = f", {hidden:,} token{'s' * (hidden > 1)}" if hidden else ""
            facts.append("Region {:.0f}, {:.0f}, {:.0f}, {:.0f}".format(*outcome.box) + tokens)
        if not outcome.run.completions:
            return facts + ["Stopped"] * self.stopped
        ending = outcome.run.completions[0].finish_reason
        if outcome.edit is not None and ending != "abort":
            same = outcome.run.answer_ids == self.original.run.answer_ids
            facts.append("The answer is the same" if same else "The answer changed")
        if ending != "stop":
            facts.append("Stopped" if ending == "abort" else "Cut off at the token limit")
        if outcome.logprob is not None:
            facts.append(f"Logprob of the original answer: {outcome.logprob:z.2f}")
        return facts

    def _prepare(self, title: str, edit: Intervention) -> Outcome:
        run, settings = self.original.run, {"n": 1}
        if run.completions[0].finish_reason == "abort":  # it is compared as far as it got
            settings["max_tokens"] = len(run.answer_ids)
        return Outcome(title, prepare(run, [*run.query.edits, edit], settings), self.media, edit)

    def _write(self, outcome: Outcome) -> Iterator[None]:
        self._stream = stream = Streamer(outcome.run)
        if self.stopped:  # another thread's stop may have come before there was a stream
            stream.close()
        for piece in stream:
            outcome.text += piece
            yield
        outcome.run = stream._finished()

    def _logprob(self, run: Run) -> float:
        request = run.replay(answer=self.original.run.answer_ids, score_from=len(run.prompt))
        return sum(token.logprob for token in run.runtime.engine.run([request])[0].scores)


def _zoomed(region: Box | Point, zoom: float) -> Box | Point:
    if isinstance(region, Point):
        return replace(region, xy=(zoom * region.xy[0], zoom * region.xy[1]))
    quad = region.quad and tuple((zoom * x, zoom * y) for x, y in region.quad)
    return replace(region, xyxy=bounds([zoom * side for side in region.xyxy]), quad=quad)
