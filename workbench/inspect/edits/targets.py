"""Where an edit acts: a region of a picture, a named part of the text, a word, or token indices."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from workbench.checks import check_int
from workbench.errors import InputError
from workbench.grounding import Box, iou
from workbench.grounding.regions import XYXY, bounds
from workbench.inspect.selection import Selection, media_of, select_media
from workbench.inspect.selector import TokenContext, Tokens, TokenSelector
from workbench.prompt import Prompt, Visual

Where = Box | Sequence[float] | str | int | slice | None


class EditTarget(TokenSelector):
    """A selector whose box is checked against the picture, and can be moved to make a control."""

    media: int

    @classmethod
    def read(
        cls, where: Where, tokens: Tokens, of: str | None, media: int | None, frames: Selection = None
    ) -> EditTarget:
        """From an edit's arguments. Four numbers are a box in `where`, and indices in `tokens`."""
        if where is not None and tokens is not None:
            raise InputError("where and tokens both say where the edit acts: give one.")
        chosen = tokens if where is None else where
        media = check_int("media", media_of(chosen, media))
        if isinstance(chosen, Box) or not isinstance(where, str | Integral | slice | range | None):
            chosen = Box("", _checked_box(chosen))
        target = cls.parse(chosen, of, media, frames)
        if frames is not None and target.box is None and target.name != "picture":
            raise InputError(f"frames={frames!r} picks time steps of a region: give a box, or 'picture'.")
        return target

    def rows(self, context: TokenContext, site: str = "embed") -> np.ndarray:
        if self.box is not None:
            self.visual(context.prompt)
        return super().rows(context, site)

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

    def elsewhere(self, prompt: Prompt, avoid: Sequence[EditTarget]) -> EditTarget:
        """A box of this size that touches none of `avoid`, drawn at random but alike every time.

        It moves by whole cells where it can, so that it covers as many tokens.
        """
        assert self.box is not None
        visual = self.visual(prompt)
        size, view = np.array(visual.source_size, float), visual.views[-1]
        box = np.clip(self.box, 0, np.tile(size, 2))
        taken = [target.box for target in avoid if target.box and target.visual(prompt) is visual]
        cell = np.array(view.rect[2:]) / np.maximum((view.cols, view.rows), 1)  # a model may have no grid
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
        given = {"where": box or (self.name and repr(self.name)), "tokens": self.indices}
        given |= {"of": self.of and repr(self.of), "media": self.media or None, "frames": self.frames}
        return ", ".join(f"{name}={value}" for name, value in given.items() if value is not None)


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
