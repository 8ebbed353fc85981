"""Which pixels a token covers, whatever the processor crops, pads or splits."""

import numpy as np
import pytest
from PIL import Image

from tests.support.cases import texture
from workbench import InputError
from workbench.inspect.erasing import erased


def boxes(result):
    """Of each picture token, or None for one that has no box."""

    def box(token):
        try:
            return result.layout.box(token)
        except InputError as error:
            assert "ends a row" in str(error)
            return None

    return [box(int(token)) for token in result._run.prompt.spans[0].indices]


def grid(left, top, width, height, rows, cols):
    return [
        (left + c * width, top + r * height, left + (c + 1) * width, top + (r + 1) * height)
        for r in range(rows)
        for c in range(cols)
    ]


def test_a_centre_crop_leaves_out_the_sides(load):
    result = load("llava").llm.ask(texture(640, 320), "What", max_tokens=1)
    np.testing.assert_allclose(boxes(result), grid(160, 0, 80, 80, 4, 4), atol=1)
    assert result.layout.tokens((0, 0, 150, 320)) == []
    attention = result.attention(method="raw")
    assert attention.grid.shape == (4, 8)
    assert attention.grid[:, [0, 7]].sum() == 0
    assert float(attention.grid.sum()) == pytest.approx(attention.image_share, rel=1e-4)
    assert result.activations("embed", spatial=True).shape == (4, 4, 64)
    assert (result.lens(1, "picture").grid[0] > 0).tolist() == [[False] * 2 + [True] * 4 + [False] * 2] * 4


def test_tiles_come_before_their_overview(load):
    result = load("internvl").llm.ask(texture(600, 400), "What", max_tokens=1)
    tiles = [cell for x, y, _, _ in grid(0, 0, 200, 200, 2, 3) for cell in grid(x, y, 100, 100, 2, 2)]
    np.testing.assert_allclose(boxes(result), tiles + grid(0, 0, 300, 200, 2, 2), atol=1.5)


def test_padded_tiles_are_trimmed_and_their_rows_have_ends(load):
    # 640x480 becomes 64x48 in the middle of 64x64: of eight rows of cells, the outer two are padding.
    found = boxes(load("llava_next").llm.ask(texture(640, 480), "What", max_tokens=1))
    assert [index for index, box in enumerate(found) if box is None] == list(range(16 + 8, len(found), 9))
    expected = grid(0, 0, 160, 120, 4, 4) + grid(0, 0, 80, 80, 6, 8)
    np.testing.assert_allclose([box for box in found if box], expected, atol=1.5)


def test_pictures_too_thin_for_tiles_or_too_small_for_a_grid_are_answered(load):
    llm = load("llava_next").llm
    assert llm.ask(texture(500, 20), "What", max_tokens=1).activations("embed", spatial=True).shape[:2] == (
        4,
        4,
    )
    with pytest.raises(InputError, match="no known token grid"):
        llm.ask(texture(1, 1), "What", max_tokens=1).layout.tokens((0, 0, 1, 1))


def test_a_mark_changes_most_a_token_whose_box_holds_it(served):
    picture = Image.new("RGB", (300, 280), "grey")
    result = served.llm.ask(picture, "What", max_tokens=1)
    tokens = result.layout.tokens((0, 0, 300, 280))
    for x, y in (60, 230), (240, 100):
        marked = picture.copy()
        marked.paste("red", (x - 8, y - 8, x + 8, y + 8))
        other = served.llm.ask(marked, "What", max_tokens=1)
        change = (
            other.activations("embed", tokens=tokens) - result.activations("embed", tokens=tokens)
        ).norm(dim=-1)
        assert tokens[int(change.argmax())] in result.layout.tokens((x - 8, y - 8, x + 8, y + 8))


@pytest.mark.parametrize("name", ["llava", "llava_next"])
def test_erasing_a_cell_paints_that_place_in_every_tile(load, name):
    llm, picture = load(name).llm, Image.new("RGB", (640, 480), "white")
    picture.paste("black", (340, 130, 380, 150))
    prompt = llm.ask(picture, "What", max_tokens=1)._run.prompt
    visual = prompt.spans[0].visual
    rows, cols = visual.grid_shape
    mask = np.zeros((rows, cols), bool)
    mask[: rows // 2, cols // 2 - 1 : -1] = True
    after = erased(prompt, {0: mask}).spans[0].visual.pixels
    assert visual.pixels[0].min() < 200 < after[0].min()
