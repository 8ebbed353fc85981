"""Where an edit acts: a region of a picture, a named part of the text, a word, or token indices."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from workbench.checks import check_int
from workbench.errors import InputError
from workbench.grounding import Box, iou
from workbench.grounding.regions import XYXY, bounds
from workbench.inspect.layout import Layout, cell_boxes, token_map
from workbench.inspect.selection import Selection, is_several, media_of, plain, select, select_media
from workbench.inspect.sites import in_tower, rows_in_tower
from workbench.prompt import Prompt, Visual
from workbench.runtime.answer import TokenOffsets
from workbench.runtime.core import Runtime
from workbench.taps import SITES

Where = Box | Sequence[float] | str | int | slice | None


@dataclass(frozen=True)
class Place:
    """At most one of `box`, `name` and `tokens` is set. None of them means everywhere."""

    box: XYXY | None = None
    name: str | None = None
    tokens: Selection = None
    media: int = 0
    frames: Selection = None  # a video's time steps

    @classmethod
    def of(cls, where: Where, tokens: Selection, media: int | None, frames: Selection = None) -> Place:
        if where is not None and tokens is not None:
            raise InputError("where and tokens both say where the edit acts: give one.")
        if isinstance(tokens, str | Box):
            where, tokens = tokens, None
        place = cls(media=check_int("media", media_of(where, media)), frames=kept(frames))
        if isinstance(where, Integral | slice | range):
            where, tokens = None, where
        if isinstance(where, str):
            place = replace(place, name=None if where == "all" else where)
        elif where is not None:
            place = replace(place, box=_checked_box(where))
        if frames is not None and place.box is None and place.name != "picture":
            raise InputError(f"frames={frames!r} picks time steps of a region: give a box, or 'picture'.")
        return replace(place, tokens=kept(tokens))

    def rows(self, runtime: Runtime, prompt: Prompt, site: str) -> np.ndarray | None:
        """The rows of `site`, in the order given. None is all of them."""
        if in_tower(site):
            return self._tower_rows(runtime, prompt, site)
        length, context = len(prompt), runtime.capacity.context
        if self.box is not None or self.name == "picture":
            box = self.box or (0, 0, *self.visual(prompt).extent)
            found = Layout(prompt, partial(token_map, runtime)).tokens(box, self.media, self.frames)
            if not found:
                raise InputError(f"No picture token lies in the box {box}: widen it.")
            return np.array(found)
        if self.name is not None:
            parts = {"prompt": (0, length), "answer": (length, context), "last": (length - 1, length)}
            if self.name in parts:
                return np.arange(*parts[self.name])
            return np.array(TokenOffsets(runtime.tokenizer, prompt.token_ids).select(self.name, "prompt"))
        if self.tokens is None:
            return None
        # The answer is not written yet, so it has no end to count back from.
        if isinstance(self.tokens, slice):
            ends = (self.tokens.start, self.tokens.stop)
            start, stop = (max(0, end + length) if isinstance(end, int) and end < 0 else end for end in ends)
            return np.array(select("tokens", slice(start, stop, self.tokens.step), context))
        listed: Any = self.tokens if is_several(self.tokens) else [self.tokens]
        checked = [check_int("tokens", token, -length, context - 1) for token in listed]
        return np.array(select("tokens", [token + length * (token < 0) for token in checked], context))

    def visual(self, prompt: Prompt) -> Visual:
        """The picture or video, after checking that the box lies on it."""
        visual = prompt.spans[select_media(prompt, self.media)].visual
        if self.box is not None and not iou(self.box, (0, 0, *visual.source_size)):
            raise InputError(
                "The box {} lies outside the picture of {}x{}: give pixels of the original.".format(
                    self.box, *visual.source_size
                )
            )
        return visual

    def elsewhere(self, prompt: Prompt, avoid: Sequence[Place]) -> Place:
        """A box of this size that touches none of `avoid`, drawn at random but alike every time.

        It moves by whole cells where it can, so that it covers as many tokens.
        """
        assert self.box is not None
        visual = self.visual(prompt)
        size, view = np.array(visual.source_size, float), visual.views[-1]
        box = np.clip(self.box, 0, np.tile(size, 2))
        taken = [place.box for place in avoid if place.box and place.visual(prompt) is visual]
        cell = np.array(view.rect[2:]) / (view.cols, view.rows)
        least, most = -box[:2], size - box[2:]
        by_cells = (np.arange(np.ceil(a / c), np.floor(b / c) + 1) * c for a, b, c in zip(least, most, cell))
        for xs, ys in by_cells, np.linspace(least, most, 9).T:
            shifts = [(x, y) for x in xs for y in ys]
            random.Random(0).shuffle(shifts)
            for shift in shifts:
                moved = bounds((box + np.tile(shift, 2)).round(6))
                if all(iou(moved, other) < 1e-6 for other in taken):
                    return replace(self, box=moved)
        raise InputError(
            f"A second box the size of {self.box} does not fit beside it, so there is no control: "
            "edit a smaller region."
        )

    def __str__(self) -> str:
        box = self.box and "({})".format(", ".join(f"{round(side, 1):g}" for side in self.box))
        given = {"where": box or (self.name and repr(self.name)), "tokens": self.tokens}
        given |= {"media": self.media or None, "frames": self.frames}
        return ", ".join(f"{name}={value}" for name, value in given.items() if value is not None)

    def _tower_rows(self, runtime: Runtime, prompt: Prompt, site: str) -> np.ndarray | None:
        family, visual = runtime.family, self.visual(prompt)
        if self.name not in (None, "picture"):
            raise InputError(f"where={self.name!r} is text, which {site!r} never sees: give a box.")
        if self.tokens is not None:
            return np.array(select("tokens", self.tokens, rows_in_tower(family, site, visual)))
        if self.box is None and self.frames is None:
            return None
        if SITES[site][0] == "token":
            tokens = self.rows(runtime, prompt, "embed")
            return np.searchsorted(prompt.spans[self.media].indices, tokens)  # type: ignore[arg-type]
        rows, cols = (side // family.tower_spec.patch for side in visual.pixels.shape[1:3])
        order = family.build_tower().patch_cells(rows, cols) @ (cols, 1)
        box, inside = np.array(self.box or (0, 0, *visual.extent)), []
        for view in visual.views:
            cells = cell_boxes((rows, cols), view.rect)[order]
            overlap = np.minimum(cells[:, 2:], box[2:]) - np.maximum(cells[:, :2], box[:2])
            steps = np.isin(np.arange(view.frames), select("frames", self.frames, view.frames))
            inside.append(np.outer(steps, (overlap > 1e-6).all(1)).ravel())
        return np.flatnonzero(np.concatenate(inside))


def kept(chosen: Any) -> Any:
    """A selection that can be read again, and that the caller can no longer change."""
    chosen = plain(chosen)
    return (
        chosen if chosen is None or isinstance(chosen, slice | range) or not is_several(chosen) else [*chosen]
    )


def _checked_box(where: Any) -> XYXY:
    try:
        x1, y1, x2, y2 = box = bounds(where)
    except InputError as error:
        raise InputError(f"{error} Token indices go in tokens=.") from None
    # What layout.tokens gives for a square of four tokens.
    if isinstance(where, list) and all(type(side) is int for side in where) and (y1, y2) == (x1 + 1, x2 + 1):
        raise InputError(f"{where} could be a box or four tokens: give a tuple for a box, or use tokens=.")
    if x1 >= x2 or y1 >= y2:
        raise InputError(f"The box {box} is empty or has its corners reversed: give (x1, y1, x2, y2).")
    if not isinstance(where, Box) and max(box) <= 1 and any(side % 1 for side in box):
        raise InputError(f"The box {box} lies within one pixel: give pixels of the original, not fractions.")
    return box
