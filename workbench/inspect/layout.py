"""Between pixels of the original and tokens of the prompt."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image

from workbench.checks import check_int
from workbench.errors import InputError
from workbench.grounding import Box
from workbench.grounding.regions import XYXY, bounds
from workbench.inspect.selection import Selection, media_of, select, select_media
from workbench.prompt import Prompt, Visual
from workbench.viz import html

if TYPE_CHECKING:
    from workbench.runtime.core import Runtime
    from workbench.runtime.run import Run

# For a tower whose tokens are not patches: [tokens, rows, cols], each token's attention over the patches.
TokenMap = Callable[[Visual], np.ndarray | None]
# In pixels. A cell that a box touches only by rounding does not overlap it.
_SLACK = 1e-6
# A token map costs a pass of the tower, so it is kept for as long as its picture is.
_TOKEN_MAPS: WeakKeyDictionary[Visual, np.ndarray | None] = WeakKeyDictionary()


class Layout:
    """Which tokens stand for which pixels.

    Where a resampler makes the tokens, each counts as lying on the patch that it attends to most.
    """

    def __init__(self, prompt: Prompt, token_map: TokenMap = lambda visual: None) -> None:
        self._prompt = prompt
        self._token_map = token_map

    def tokens(
        self, box: Box | Sequence[float], media: int | None = None, frames: Selection = None
    ) -> list[int]:
        """The prompt's tokens whose cells overlap a box, in pixels of the original.

        Tiles and their overview both count. `frames` picks a video's time steps; the default is all.
        The picture is `media`, or else a Box's own, or else the first.
        """
        span = self._prompt.spans[select_media(self._prompt, media_of(box, media))]
        cells, steps = self._cells(span.visual)
        in_time = np.isin(steps, select("frames", frames, span.visual.views[0].frames))
        return span.indices[overlapping(cells, box) & in_time].tolist()

    def box(self, token: int) -> XYXY:
        """A picture token's cell, in pixels of the original. It passes the edge if the picture was padded."""
        media, row = self._find(token)
        x1, y1, x2, y2 = cell = self._cells(self._prompt.spans[media].visual)[0][row].tolist()
        if np.isnan(cell).any():
            raise InputError(
                f"Token {token} ends a row of the picture's tokens, so it has no box: take another."
            )
        return x1, y1, x2, y2

    def locate(self, token: int) -> tuple[int, int]:
        """Which picture or video a token belongs to, and which of its time steps."""
        media, row = self._find(token)
        return media, int(self._cells(self._prompt.spans[media].visual)[1][row])

    def __repr__(self) -> str:
        return "Layout({})".format("; ".join(f"{row[1]} {row[3]}, tokens {row[4]}" for row in self._rows()))

    def _repr_html_(self) -> str:
        return html.fragment(html.table(["Media", "Kind", "Pixels", "Grid", "Tokens"], self._rows()))

    def _rows(self) -> list[list[object]]:
        return [
            [
                media,
                span.visual.kind,
                "{}x{}".format(*span.visual.source_size),
                "x".join(map(str, span.visual.grid_shape)) if has_grid(span.visual) else "none",
                f"{span.start} to {span.stop - 1}",
            ]
            for media, span in enumerate(self._prompt.spans)
        ]

    def _find(self, token: int) -> tuple[int, int]:
        token = check_int("token", token, 0)
        for media, span in enumerate(self._prompt.spans):
            if len(rows := np.flatnonzero(span.indices == token)):
                return media, int(rows[0])
        places = ", ".join(f"{span.start} to {span.stop - 1}" for span in self._prompt.spans) or "nowhere"
        raise InputError(
            f"Token {token} is not part of a picture, so it has no box. Pictures lie at {places}."
        )

    def _cells(self, visual: Visual) -> tuple[np.ndarray, np.ndarray]:
        """Each token's xyxy, [tokens, 4], and time step."""
        if visual.cells is not None:
            check_grid(visual)
            return visual.cells.boxes, np.zeros(visual.num_tokens, int)
        if (maps := self._token_map(visual)) is not None:
            peaks = maps.reshape(len(maps), -1).argmax(1)
            return cell_boxes(maps.shape[1:], (0, 0, *visual.extent))[peaks], np.zeros(len(maps), int)
        cells = [np.tile(cell_boxes((v.rows, v.cols), v.rect), (v.frames, 1)) for v in visual.views]
        steps = [np.arange(v.frames).repeat(v.rows * v.cols) for v in visual.views]
        return np.concatenate(cells), np.concatenate(steps)


def layout_of(run: Run) -> Layout:
    return Layout(run.prompt, partial(token_map, run.runtime))


def token_map(runtime: Runtime, visual: Visual) -> np.ndarray | None:
    """None where tokens are patches, which needs no running model."""
    if visual not in _TOKEN_MAPS:
        maps = None
        if runtime.family.build_tower().has_token_map:
            maps = runtime.engine.call(lambda r: r.model.visual.token_map(visual, r.ops, r.dtype))
        _TOKEN_MAPS[visual] = None if maps is None else maps.cpu().numpy()
    return _TOKEN_MAPS[visual]


def cell_boxes(shape: Sequence[int], rect: Sequence[float]) -> np.ndarray:
    """[rows * cols, 4]: the xyxy of each cell of a grid laid over a rectangle."""
    rows, cols = shape
    xs, ys = np.linspace(rect[0], rect[2], cols + 1), np.linspace(rect[1], rect[3], rows + 1)
    row, col = np.indices((rows, cols)).reshape(2, -1)
    return np.stack([xs[col], ys[row], xs[col + 1], ys[row + 1]], 1)


def overlapping(cells: np.ndarray, box: Box | Sequence[float]) -> np.ndarray:
    """bool [cells]. A line or a point belongs to the cells that it lies in."""
    x1, y1, x2, y2 = bounds(box)
    if x1 > x2 or y1 > y2:
        raise InputError(f"The box {(x1, y1, x2, y2)} has its corners reversed: give (x1, y1, x2, y2).")
    low = np.array([x1, y1]) + _SLACK
    high = np.maximum(np.array([x2, y2]) - _SLACK, low)
    return ((cells[:, :2] <= high) & (low < cells[:, 2:])).all(1)


def has_grid(visual: Visual) -> bool:
    return visual.cells is None or visual.cells.order is not None


def check_grid(visual: Visual) -> None:
    if not has_grid(visual):
        raise InputError(
            "This model has no known token grid for this picture, so its tokens cannot be placed on pixels: "
            "choose tokens by index or as 'picture', and read attention with activations('pattern')."
        )


def token_order(visual: Visual) -> np.ndarray:
    """The visual's tokens as a grid. An overview has no place."""
    check_grid(visual)
    if visual.cells is not None and visual.cells.order is not None:
        return visual.cells.order
    view, (down, across) = visual.views[0], visual.tiling
    order = np.arange(down * across * view.num_tokens).reshape(
        view.frames, down, across, view.rows, view.cols
    )
    return order.swapaxes(2, 3).reshape(visual.grid_shape)


def tokens_shown(visual: Visual) -> np.ndarray:
    """Of `visual.grid_shape`: the token at each cell's centre, or -1 where the picture was cropped away."""
    order = token_order(visual)
    if visual.cells is None:
        return order
    down, across = (
        _shares(visual, visual.cells.boxes[order[:, 0]])[0],
        _shares(visual, visual.cells.boxes[order[0]])[1],
    )
    seen = np.outer(down.sum(0) > 0.49, across.sum(0) > 0.49)
    return np.where(seen, order[np.ix_(down.argmax(0), across.argmax(0))], -1)


def _shares(visual: Visual, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[boxes, rows] and [boxes, cols]: how much of each box's height and width lies in each grid line."""

    def along(axis: int, count: int) -> np.ndarray:
        edges = np.linspace(0, visual.source_size[axis], count + 1)
        low, high = boxes[:, axis, None], boxes[:, axis + 2, None]
        return np.nan_to_num(np.diff(np.clip(edges, low, high)) / (high - low)).astype(np.float32)

    return along(1, visual.grid_shape[0]), along(0, visual.grid_shape[1])


def to_grid(visual: Visual, values: np.ndarray, maps: np.ndarray | None = None) -> np.ndarray:
    """Lay values [..., tokens] out as [..., *visual.grid_shape], keeping the sum.

    Tiles are stitched together, and each cell of their overview is spread over the cells that it covers.
    With a token map, each token is spread over the patches that it attends to.
    """
    if maps is not None:
        return np.tensordot(values, maps, 1)
    if visual.cells is not None:  # each token is spread over the cells that it overlaps
        check_grid(visual)
        down_shares, across_shares = _shares(visual, visual.cells.boxes)
        grids = [(down_shares.T * row) @ across_shares for row in values.reshape(-1, values.shape[-1])]
        return np.reshape(grids, (*values.shape[:-1], *visual.grid_shape))
    grid = values[..., token_order(visual)]
    *tiles, overview = visual.views
    if tiles:
        down, across = visual.tiling
        whole = values[..., -overview.num_tokens :].reshape(*values.shape[:-1], overview.rows, overview.cols)
        grid += whole.repeat(down, -2).repeat(across, -1) / (down * across)
    return grid


def backdrops(visual: Visual) -> list[Image.Image]:
    """What to draw on: the original picture, or the first resized frame of each of a video's time steps."""
    if (original := visual.original) is not None:
        return [original]
    (width, height), (full_width, full_height) = visual.source_size, visual.extent
    _, rows, cols, _ = visual.pixels.shape
    content = (0, 0, cols * width / full_width, rows * height / full_height)
    frames = visual.pixels[:: len(visual.pixels) // visual.views[0].frames]
    scale = min(1, max(rows, cols, 448) / max(width, height))
    size = (max(1, round(width * scale)), max(1, round(height * scale)))
    return [Image.fromarray(frame).resize(size, box=content) for frame in frames]
