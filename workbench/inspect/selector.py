"""Which tokens a caller means: the one reader of indices, slices, words, named parts and boxes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np

from workbench.checks import check_int, check_names
from workbench.errors import InputError
from workbench.grounding import Box, Point
from workbench.grounding.regions import XYXY, bounds
from workbench.inspect.layout import Layout, cell_boxes, layout_of, overlapping
from workbench.inspect.selection import Selection, as_list, select, select_media, snapshot
from workbench.inspect.sites import in_tower, rows_in_tower
from workbench.models.family import Family
from workbench.prompt import Prompt
from workbench.runtime.answer import TokenOffsets
from workbench.runtime.run import Run
from workbench.taps import SITES

Tokens = Selection | str | Box
TextTokens = Selection | str | Box | Point
PART_NAMES = ("all", "prompt", "picture", "answer", "last")


@dataclass(frozen=True)
class TokenContext:
    """What a selector is resolved against."""

    family: Family
    prompt: Prompt
    layout: Layout
    length: int  # of prompt + answer, or the most that it can become
    answer_ids: Sequence[int] = ()
    # Without `of`, a negative index or a word is the answer's if it is finished, and else the prompt's.
    finished: bool = False

    @classmethod
    def after(cls, run: Run, sample: int = 0, *, finished: bool = True) -> TokenContext:
        ids = run.completions[sample].token_ids
        return cls(run.runtime.family, run.prompt, layout_of(run), len(run.prompt) + len(ids), ids, finished)


@dataclass(frozen=True)
class TokenSelector:
    """At most one of `box`, `name` and `indices` is set. None of them means every token."""

    box: XYXY | None = None
    name: str | None = None  # one of PART_NAMES, or a word
    indices: Selection = None
    of: str | None = None  # "prompt" or "answer": the part that holds the word, or that the indices count in
    media: int | None = 0  # None makes "picture" every picture
    frames: Selection = None  # a video's time steps

    @classmethod
    def parse(cls, tokens: Any, of: str | None, media: int | None, frames: Selection = None) -> Self:
        check_names("value of `of`:", [] if of is None else [of], ("answer", "prompt"))
        base = cls(of=of, media=media, frames=snapshot(frames))
        if not isinstance(tokens, str | Box | None):
            return replace(base, indices=snapshot(tokens))
        if tokens in (None, "all", of):
            return replace(base, name=of, of=None)
        on_picture = isinstance(tokens, Box) or tokens == "picture"
        if of and (tokens in ("prompt", "answer") or (on_picture and of == "answer")):
            raise InputError(f"{tokens!r} is not part of the {of}: leave out of={of!r}.")
        if isinstance(tokens, Box):
            return replace(base, box=bounds(tokens), of=None)
        if tokens == "last" and of == "answer":
            return replace(base, indices=-1)
        return replace(base, name=tokens, of=None if tokens in PART_NAMES else of)

    @property
    def is_everything(self) -> bool:
        return (self.box, self.name, self.indices) == (None, None, None)

    def rows(self, context: TokenContext, site: str = "embed") -> np.ndarray:
        """In the order given: indices into prompt + answer, or at a vision site into one picture's rows."""
        if in_tower(site):
            return self._tower_rows(context, site)
        if self.box is not None or self.name == "picture":
            return self._picture_tokens(context)
        if self.indices is not None:
            return self._indexed_tokens(context)
        if self.name is not None and self.name not in PART_NAMES:
            return self._word_tokens(context, self.name)
        end = len(context.prompt)
        parts = {None: (0, None), "prompt": (0, end), "answer": (end, None), "last": (end - 1, end)}
        rows = _arange(context.family.spec.context)[: context.length][slice(*parts[self.name])]
        if not len(rows):
            raise InputError("The answer has no tokens: let it run for longer, or choose the prompt's.")
        return rows

    def _picture_tokens(self, context: TokenContext) -> np.ndarray:
        spans = context.prompt.spans
        media = select_media(context.prompt, self.media or 0)
        if self.box is None and self.frames is None:
            return np.concatenate([s.indices for s in (spans if self.media is None else [spans[media]])])
        box = self.box or (0, 0, *spans[media].visual.extent)
        if not (found := context.layout.tokens(box, media, self.frames)):
            raise InputError(f"No picture token lies in the box {box}: widen it.")
        return np.array(found)

    def _indexed_tokens(self, context: TokenContext) -> np.ndarray:
        prompt = len(context.prompt)
        first = prompt if self.of == "answer" else 0
        count = (prompt if self.of == "prompt" else context.length) - first
        # Negative indices count back from here. An answer that is still to be written may go further.
        in_answer = self.of == "answer" or (context.finished and self.of is None)
        end = prompt + len(context.answer_ids) * in_answer - first
        chosen: Any = self.indices
        if not isinstance(chosen, slice):
            chosen = [check_int("tokens", n, -end, count - 1) + end * (n < 0) for n in as_list(chosen)]
        elif end != count:
            ends = (chosen.start, chosen.stop)
            start, stop = (max(0, n + end) if isinstance(n, int) and n < 0 else n for n in ends)
            chosen = slice(start, stop, chosen.step)
        return first + np.array(select("tokens", chosen, count))

    def _word_tokens(self, context: TokenContext, word: str) -> np.ndarray:
        tokenizer, prompt = context.family.tokenizer, context.prompt
        part = self.of or (None if context.finished else "prompt")
        if part != "prompt" and (found := TokenOffsets(tokenizer, context.answer_ids).find(word, "answer")):
            return len(prompt) + np.array(found)
        if part != "answer" and (found := TokenOffsets(tokenizer, prompt.token_ids).find(word, "prompt")):
            return np.array(found)
        missing = "in neither the answer nor the prompt"
        if part is not None:
            ids = prompt.token_ids if part == "prompt" else context.answer_ids
            missing = f"not in the {part} {TokenOffsets(tokenizer, ids).excerpt(part)!r}"
        hint = " For a word of the answer, add of='answer'." if part and not self.of else ""
        raise InputError(
            f"{word!r} is {missing}: give a word that is, indices, a Box, or one of "
            f"{', '.join(PART_NAMES)}.{hint}"
        )

    def _tower_rows(self, context: TokenContext, site: str) -> np.ndarray:
        family, span = context.family, context.prompt.spans[select_media(context.prompt, self.media or 0)]
        count = rows_in_tower(family, site, span.visual)
        if self.of or self.name not in (None, "picture"):
            raise InputError(
                f"{self.name or self.of!r} is text, but {site!r} counts one picture's own rows: "
                f"give a Box, 'picture', or indices below {count}."
            )
        if self.box is None and self.frames is None:
            return np.array(select("tokens", self.indices, count))
        if SITES[site][0] == "token":
            return np.searchsorted(span.indices, self._picture_tokens(context))
        rows, cols = (side // family.tower_spec.patch for side in span.visual.pixels.shape[1:3])
        order = family.build_tower().patch_cells(rows, cols) @ (cols, 1)
        box, inside = self.box or (0, 0, *span.visual.extent), []
        for view in span.visual.views:
            steps = np.isin(np.arange(view.frames), select("frames", self.frames, view.frames))
            inside.append(
                np.outer(steps, overlapping(cell_boxes((rows, cols), view.rect)[order], box)).ravel()
            )
        if not len(found := np.flatnonzero(np.concatenate(inside))):
            raise InputError(f"No patch lies in the box {box}: give pixels of the original.")
        return found


def select_in_text(text: TokenOffsets, which: TextTokens, of: str = "answer") -> Sequence[int]:
    """Ascending indices into one part, for calls that explain or score text.

    Here every string is a word, and a Box or Point stands for the tokens that spell its coordinates.
    """
    if isinstance(which, str):
        return text.select(which, of)
    if not isinstance(which, Box | Point):
        return sorted(set(select(f"{of} token index", which, len(text.pieces))))
    if not (found := text.tokens_of(*which.span)):
        raise InputError(f"{which!r} is not written in the {of}: give one of the result's boxes or points.")
    return found


@cache
def _arange(count: int) -> np.ndarray:
    """An open-ended part spans the whole context, so all requests share one array."""
    return np.arange(count)
