"""A request as the model sees it: token ids, positions, and pictures with their way back to source pixels."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

Kind = Literal["image", "video"]
Rect = tuple[float, float, float, float]  # x1, y1, x2, y2 in pixels of the upright original
# Ascending runs of tokens, as (start, stop), within which a token also sees the later ones.
Stretches = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class View:
    """A regular grid of tokens, in (frame, row, column) order, laid over a rectangle of the original.

    A picture is one view, or one per tile and then the overview. A video's frames are its time steps.
    """

    frames: int
    rows: int
    cols: int
    rect: Rect

    @property
    def num_tokens(self) -> int:
        return self.frames * self.rows * self.cols


@dataclass(frozen=True, eq=False)
class Cells:
    """Where a picture's tokens lie, token by token. Rectangles are xyxy in pixels of the original."""

    boxes: np.ndarray  # [tokens, 4]; NaN for a token that stands for no pixels, such as the end of a row
    order: np.ndarray | None  # int64 [rows, cols]: the finest tokens. None if the tokens form no known grid.
    tiles: np.ndarray  # [tiles, 4]: what each entry of the visual's `pixels` shows


@dataclass(frozen=True, eq=False)
class Visual:
    """One picture or video, resized and ready for the vision tower."""

    kind: Kind
    pixels: np.ndarray = field(repr=False)  # uint8 [frames or tiles, height, width, 3]
    views: tuple[View, ...]  # their tokens follow one another
    source_size: tuple[int, int]  # width, height of the upright original
    settings: Mapping[str, Any]  # the limits and sampling that took effect
    # The original, or the way to decode it again. Videos keep only their resized frames.
    picture: Image | Callable[[], Image] | None = field(default=None, repr=False)
    timestamps: tuple[float, ...] | None = None  # seconds, one per frame of `pixels`
    fps: float | None = None
    # Where these are given, the tokens lie as they say, and the one view is only the grid of its maps.
    cells: Cells | None = field(default=None, repr=False)
    inputs: Mapping[str, Any] | None = field(default=None, repr=False)  # the rest of a processor's output
    digest: bytes = field(init=False, repr=False)  # of everything that the encoder and positions depend on

    def __post_init__(self) -> None:
        sha = hashlib.sha256(repr((self.kind, self.pixels.shape, self.fps, self.timestamps)).encode())
        if self.inputs is not None:  # which follow from these two
            sha.update(repr((self.source_size, self.settings.get("do_image_splitting"))).encode())
        sha.update(np.ascontiguousarray(self.pixels).data)
        object.__setattr__(self, "digest", sha.digest())

    @property
    def original(self) -> Image | None:
        return self.picture() if callable(self.picture) else self.picture

    @property
    def nbytes(self) -> int:
        """The most that it holds. Pillow keeps an RGB pixel in four bytes."""
        width, height = self.source_size
        return self.pixels.nbytes + (0 if self.picture is None else 4 * width * height)

    def reading(self, load: Callable[[], Image]) -> Visual:
        """The same, but asking `load` for the original instead of holding it."""
        light = copy.copy(self)
        object.__setattr__(light, "picture", load)
        return light

    @property
    def num_tokens(self) -> int:
        return len(self.cells.boxes) if self.cells else sum(view.num_tokens for view in self.views)

    @property
    def tiling(self) -> tuple[int, int]:
        """How many tiles down and across."""
        tiles = self.views[:-1] or self.views
        across = sum(view.rect[1] == 0 for view in tiles)
        return len(tiles) // across, across

    @property
    def grid_shape(self) -> tuple[int, ...]:
        """Rows and columns of tokens with the tiles stitched, after the time steps for a video."""
        view, (down, across) = self.views[0], self.tiling
        cells = (view.rows * down, view.cols * across)
        return (view.frames, *cells) if self.kind == "video" else cells

    @property
    def extent(self) -> tuple[float, float]:
        """The width and height, in source pixels, that the model saw: the original plus any padding."""
        return self.views[-1].rect[2:]


@dataclass(frozen=True, eq=False)
class Span:
    """Where a visual's tokens stand in the prompt. Text may lie between them: tile markers, timestamps."""

    visual: Visual
    indices: np.ndarray = field(repr=False)  # ascending int64 [visual.num_tokens]

    @cached_property
    def start(self) -> int:
        return int(self.indices[0])

    @cached_property
    def stop(self) -> int:
        return int(self.indices[-1]) + 1


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: tuple[int, ...]
    positions: np.ndarray  # int64 [3, tokens]: time, row, column
    next_position: int  # of the first answer token
    spans: tuple[Span, ...] = ()
    ntk_level: int = 0  # see RopeSpec.ntk_level
    stretches: Stretches = ()  # each is computed in one step

    def __len__(self) -> int:
        return len(self.token_ids)

    def stretch_across(self, cut: int) -> tuple[int, int]:
        """The stretch that a cut before this token would split, or else (cut, cut)."""
        return next(((start, stop) for start, stop in self.stretches if start < cut < stop), (cut, cut))

    def positions_of(self, start: int, stop: int) -> np.ndarray:
        """The [3, stop - start] positions of those tokens, which may reach into the answer."""
        if stop <= len(self):
            return self.positions[:, start:stop]
        later = np.arange(max(start, len(self)), stop) + (self.next_position - len(self))
        return np.concatenate([self.positions[:, start:], later[None].repeat(3, 0)], axis=1)
