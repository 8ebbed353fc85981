"""The token-to-pixel map against the pixels that each token was really made from."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from workbench import LLM, Video
from workbench.result import Result
from workbench.runtime.parsing import from_question
from workbench.runtime.run import Run

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=30)
SIZES = st.tuples(st.integers(60, 500), st.integers(60, 500))
CORNERS = st.tuples(st.floats(0, 1), st.floats(0, 1))


@pytest.fixture(scope="module", params=["qwen_folder", "idefics_folder"])
def model(request):
    with LLM(request.getfixturevalue(request.param), device="cpu") as llm:
        yield llm


def coordinates(width, height, blue=0):
    """Each pixel's red and green say where it lies."""
    y, x = (np.indices((height, width)) + 0.5) * 255
    return Image.fromarray(np.dstack([x / width, y / height, np.full_like(x, blue)]).round().astype(np.uint8))


def prepare(llm, media, **options):
    run = Run.prepare(llm._runtime, from_question(media, "?").with_settings(options))
    return Result(run).layout, run.prompt.spans


def mean_colours(visual):
    """[tokens, 3], from the tower's input: tile by tile or step by step, then row by row."""
    rows, cols = visual.views[0].rows, visual.views[0].cols
    groups, (_, height, width, _) = visual.num_tokens // (rows * cols), visual.pixels.shape
    cells = visual.pixels.reshape(groups, -1, rows, height // rows, cols, width // cols, 3)
    return cells.mean((1, 3, 5)).reshape(-1, 3)


@SEEDED
@given(sizes=st.lists(SIZES, min_size=1, max_size=2), cells=st.integers(6, 60), data=st.data())
def test_a_tokens_box_holds_the_pixels_that_it_saw(model, sizes, cells, data):
    layout, spans = prepare(model, [coordinates(*size) for size in sizes], max_pixels=cells * 784)
    for media, (span, size) in enumerate(zip(spans, sizes, strict=True)):
        colours = mean_colours(span.visual)
        for row in data.draw(st.lists(st.integers(0, len(colours) - 1), min_size=4, max_size=8)):
            token = int(span.indices[row])
            box = layout.box(token)
            centre = np.reshape(box, (2, 2)).mean(0) / size * 255
            assert centre == pytest.approx(colours[row, :2], abs=1.5)
            assert token in layout.tokens(box, media)


@SEEDED
@given(size=SIZES, cells=st.integers(6, 60), a=CORNERS, b=CORNERS)
def test_a_box_gets_the_tokens_that_overlap_it_and_no_others(model, size, cells, a, b):
    layout, [span] = prepare(model, coordinates(*size), max_pixels=cells * 784)
    low, high = np.minimum(a, b) * size, np.maximum(a, b) * size
    found = layout.tokens((*low, *high))
    assert layout.tokens((0, 0, *size)) == span.indices.tolist()
    for token in span.indices.tolist():
        box = layout.box(token)
        if (np.minimum(high, box[2:]) - np.maximum(low, box[:2]) > 1e-3).all():
            assert token in found
        elif (low > np.add(box[2:], 1e-3)).any() or (high < np.subtract(box[:2], 1e-3)).any():
            assert token not in found


@SEEDED
@given(size=SIZES, steps=st.integers(1, 4), point=CORNERS)
def test_a_videos_token_has_its_place_and_its_moment(qwen, size, steps, point):
    clip = Video([coordinates(*size, blue=50 * (frame // 2)) for frame in range(2 * steps)])
    layout, [span] = prepare(qwen, clip, max_pixels=20 * 784)
    colours, where = mean_colours(span.visual), np.multiply(point, 0.999) * size
    for step in range(steps):
        [token] = layout.tokens((*where, *where), frames=step)
        centre = np.reshape(layout.box(token), (2, 2)).mean(0) / size * 255
        assert colours[token - span.start] == pytest.approx([*centre, 50 * step], abs=1.5)
        assert layout.locate(token) == (0, step)


@SEEDED
@given(size=st.tuples(st.integers(1, 12), st.integers(1, 4000)), turned=st.booleans())
def test_cells_cover_a_sliver_of_any_aspect(qwen, size, turned):
    size = size[::-1] if turned else size
    layout, [span] = prepare(qwen, Image.new("RGB", size), max_pixels=64 * 784)
    boxes = np.array([layout.box(token) for token in layout.tokens((0, 0, *size))])
    assert (boxes[:, :2].min(0) == 0).all() and (boxes[:, 2:].max(0) >= size).all()
    covered = (np.minimum(boxes[:, 2:], size) - boxes[:, :2]).prod(1).sum()
    assert covered == pytest.approx(size[0] * size[1]) and len(boxes) <= span.visual.num_tokens
