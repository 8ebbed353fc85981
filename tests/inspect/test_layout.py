"""Pixels to tokens and back."""

import numpy as np
import pytest
import torch

from tests.support.cases import moving_texture, texture
from workbench import Box, InputError, occlude
from workbench.inspect.layout import Layout, to_grid


@pytest.fixture(scope="module")
def result(qwen):
    """A picture of 4x6 cells of 50 pixels, then a video of two steps of 2x3 cells."""
    picture = {"type": "image", "image": texture(300, 200), "resized_height": 112, "resized_width": 168}
    clip = {"type": "video", "video": moving_texture(84, 56, 4), "resized_height": 56, "resized_width": 84}
    return qwen.ask([picture, clip], "What moves?", max_tokens=1)


def first_of(result, pad):
    return result.prompt_token_ids.index(result._run.runtime.tokenizer.special_ids[pad])


def test_a_box_gives_the_cells_that_it_overlaps_and_not_those_that_it_touches(result):
    start, layout = first_of(result, "<|image_pad|>"), result.layout
    assert layout.tokens((50, 100, 150, 150)) == [start + 13, start + 14]
    assert layout.tokens(Box("", (49, 100, 101, 150))) == [start + 12, start + 13, start + 14]
    assert layout.tokens((50, 100, 50, 100)) == [start + 13]
    assert layout.tokens((300, 0, 400, 50)) == []
    assert layout.box(start + 13) == (50, 100, 100, 150)
    for token in range(start, start + 24):
        assert layout.tokens(layout.box(token)) == [token]


def test_a_video_gives_every_time_step_unless_told(result):
    start, layout = first_of(result, "<|video_pad|>"), result.layout
    assert layout.tokens((30, 30, 50, 50), media=1) == [start + 4, start + 10]
    assert layout.tokens((30, 30, 50, 50), media=-1, frames=1) == [start + 10]
    assert layout.locate(start + 10) == (1, 1)
    assert "2x2x3" in layout._repr_html_()


def test_a_box_addresses_its_own_picture(result):
    start, corners = first_of(result, "<|video_pad|>"), (30, 30, 50, 50)
    box, tokens = Box("", corners, media=1), [start + 4, start + 10]
    assert result.layout.tokens(box) == result.lens(0, box).tokens == tokens
    assert torch.equal(result.activations("embed", tokens=box), result.activations("embed", tokens=tokens))
    assert result.patch_attention(box).grid.shape == (2, 4, 6)
    assert result.layout.tokens(box, media=0) == result.layout.tokens(corners)
    by_box, by_name = result.scan(occlude, regions=[box]), result.scan(occlude, regions=[corners], media=1)
    torch.testing.assert_close(by_box.logprobs, by_name.logprobs)
    with pytest.raises(InputError, match="several pictures"):
        result.scan(occlude, regions=[box, corners])
    with pytest.raises(InputError, match="could be a box"):
        result.activations("embed", tokens=corners)


def test_resampled_tokens_lie_where_they_attend(result):
    prompt = result._run.prompt
    span = prompt.spans[0]
    maps = np.full((24, 2, 2), 0.1, np.float32)
    maps[:3, 0, 1] = maps[3:, 1, 0] = 0.7
    layout = Layout(prompt, lambda visual: maps)
    assert layout.tokens((200, 10, 210, 20)) == span.indices[:3].tolist()
    assert layout.box(span.start + 5) == (0, 100, 150, 200)
    np.testing.assert_allclose(to_grid(span.visual, 2 * np.eye(24)[0], maps), [[0.2, 1.4], [0.2, 0.2]], 1e-6)


def test_refusals(qwen, result):
    with pytest.raises(InputError, match="not part of a picture"):
        result.layout.box(0)
    with pytest.raises(InputError, match="corners reversed"):
        result.layout.tokens((100, 0, 50, 50))
    with pytest.raises(InputError, match="frames=2"):
        result.layout.tokens((0, 0, 9, 9), media=1, frames=2)
    with pytest.raises(InputError, match="no picture"):
        qwen.ask(None, "Hello", max_tokens=1).layout.tokens((0, 0, 9, 9))
