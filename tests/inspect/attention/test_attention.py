"""Attention maps: the methods, sinks, calibration and the deletion curve."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.agreement import stats
from tests.support.cases import moving_texture, texture
from tests.support.scenes import find_task
from workbench import LLM, InputError, samples
from workbench.inspect.attention import combine as maps
from workbench.inspect.attention.answer_maps import answer_maps
from workbench.inspect.attention.rows import GENERIC_PROMPT, generic_row
from workbench.inspect.erasing import erased
from workbench.samples import scenes

SIDE = 448


def color_tasks(count, seed):
    """(picture, prompt, box), each with a second shape to be misled by."""
    rng, tasks = random.Random(seed), []
    while len(tasks) < count:
        if len(drawn := scenes.random_scene(rng)) > 1:
            prompt = f"What color is the {drawn[0].kind}?"
            tasks.append((scenes.render(drawn, SIDE, SIDE), prompt, drawn[0].xyxy(SIDE, SIDE)))
    return tasks


def share_on(looked, box):
    """By painting the box, not by the arithmetic that calibration uses."""
    mask = Image.new("F", (SIDE, SIDE))
    mask.paste(1, tuple(map(round, box)))
    inside = torch.tensor(np.array(mask.resize(looked.grid.shape[::-1], Image.Resampling.BOX)))
    return float((looked.grid * inside).sum() / looked.grid.sum())


@pytest.fixture(scope="module")
def asked(shapes):
    picture, prompt, box = color_tasks(1, seed=3)[0]
    return shapes.ask(picture, prompt), picture, box


def test_the_method_changes_the_grid_and_never_the_weights_or_the_encoder(shapes, asked):
    result, picture, _ = asked
    encoded = stats(shapes).visuals_encoded
    raw, *others = (result.attention(0, method=method) for method in ("raw", "contrast", "relative", "heads"))
    assert stats(shapes).visuals_encoded == encoded
    for other in others:
        assert torch.equal(other.weights, raw.weights) and other.image_share == raw.image_share
        assert other.grid.shape == raw.grid.shape == (8, 8) and other.grid.dtype == torch.float32
        assert not torch.allclose(
            maps.shares(other.grid.flatten()), maps.shares(raw.grid.flatten()), atol=1e-3
        )
        assert other.draw().size == picture.size
    assert f"{raw.image_share:.0%} on pictures" in repr(raw)


def test_relative_divides_by_the_map_of_really_asking_the_generic_prompt(shapes, asked):
    result, picture, _ = asked
    generic = shapes.ask(picture, GENERIC_PROMPT, max_tokens=1).attention(0, 1, method="raw")
    expected = result.attention(0, 1, method="raw").grid / generic.grid
    torch.testing.assert_close(result.attention(0, 1, method="relative").grid, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("media", [texture(200, 120), [moving_texture(84, 56, 4)]], ids=["tiles", "video"])
@pytest.mark.parametrize("folder", ["qwen_folder", "idefics_folder"])
def test_the_generic_row_is_that_of_the_generic_prompt(request, folder, media):
    with LLM(request.getfixturevalue(folder), device="cpu") as llm:
        expected = llm.ask(media, GENERIC_PROMPT, max_tokens=1).attention(0, method="raw").weights
        torch.testing.assert_close(
            generic_row(llm.ask(media, "Why?", max_tokens=1)._run), expected, atol=1e-5, rtol=0
        )


def test_the_default_works_with_a_full_context(qwen_folder, qwen):
    length = len(qwen.ask(texture(56, 56), "", max_tokens=1).prompt_token_ids)
    with LLM(qwen_folder, device="cpu", max_model_len=length + 1) as llm:
        assert float(llm.ask(texture(56, 56), "").attention().grid.sum()) == pytest.approx(1)


def test_the_default_puts_more_on_the_object_than_the_raw_mean(shapes):
    shares = []
    for picture, prompt, box in color_tasks(6, seed=4):
        result = shapes.ask(picture, prompt)
        shares.append([share_on(result.attention(0), box), share_on(result.attention(0, method="raw"), box)])
    default, raw = np.mean(shares, 0)
    assert default > 0.6 and default > 1.5 * raw


def test_a_sink_is_found_and_drops_out_of_the_contrast():
    generic = torch.ones(4, 2, 50)
    generic[..., 7] = 60
    asked = generic.clone()
    asked[3, 1, 20] = 30
    assert asked.mean((0, 1)).argmax() == 7
    assert np.flatnonzero(maps.find_sinks(asked.mean(1))).tolist() == [7]
    values, heads = maps.contrast(asked, generic)
    assert values[20] == pytest.approx(1) and maps.best_heads(heads, 1) == [(3, 1)]


def test_the_object_that_was_asked_for_is_no_sink(shapes):
    picture, prompt, shape = find_task(0, 448, 336)
    result = shapes.ask(picture, prompt, max_tokens=3)
    looked, tokens = result.attention(2, method="raw"), result.layout.tokens((0, 0, 448, 336))
    suspects = np.array(tokens)[maps.find_sinks(looked.weights.mean(1)[:, tokens])]
    assert set(suspects) & set(result.layout.tokens(shape.xyxy(448, 336)))
    assert looked.sinks == []


def test_several_pictures_and_a_video_each_get_their_own_keys(qwen):
    clip = {"type": "video", "video": moving_texture(84, 56, 4), "resized_height": 56, "resized_width": 84}
    result = qwen.ask([texture(112, 84), clip, texture(56, 140)], "Which <b>stone</b>?", max_tokens=2)
    looked = result.attention(0, method="raw")
    assert [tuple(grid.shape) for grid in looked.grids] == [(3, 4), (2, 2, 3), (5, 2)]
    for media, grid in enumerate(looked.grids):
        tokens = result.layout.tokens((0, 0, 999, 999), media)
        torch.testing.assert_close(grid.flatten(), looked.weights.mean((0, 1))[tokens])
    assert looked.image_share == pytest.approx(sum(float(grid.sum()) for grid in looked.grids))

    word = result.attention("<b>stone", of="prompt")
    assert "<b>stone" in word.text and "<b>" not in word._repr_html_()
    early = result.attention(1, of="prompt")
    assert early.image_share == 0 and not early.grid.any() and early.draw().width > 0


def test_a_box_is_an_address_for_its_coordinates(shapes):
    picture, prompt, _ = color_tasks(1, seed=3)[0]
    result = shapes.ask(picture, prompt.replace("What color is", "Find").replace("?", "."))
    opened, closed = result.tokens.index("<|box_start|>"), result.tokens.index("<|box_end|>")
    expected = result.attention(slice(opened + 1, closed))
    assert torch.equal(result.attention(result.boxes[0]).weights, expected.weights)
    with pytest.raises(InputError, match="not written in this answer"):
        result.attention(replace(result.boxes[0], xyxy=(0, 0, 9, 9)))
    with pytest.raises(InputError, match="slice of whole numbers"):
        result.attention(slice("a"))


def test_text_alone_has_weights_and_no_grid(qwen):
    looked = qwen.ask(None, "Hello", max_tokens=1).attention(0)
    torch.testing.assert_close(looked.weights.sum(-1), torch.ones(looked.weights.shape[:2]))
    assert "no picture" in looked._repr_html_()
    for use in (lambda: looked.grid, looked.draw, looked.faithfulness):
        with pytest.raises(InputError, match="no picture"):
            use()


def test_calibration_chooses_on_some_examples_and_scores_on_the_others():
    tasks = color_tasks(8, seed=5)
    with LLM("shapes", device="cpu") as llm:
        assert "uncalibrated" in repr(llm.ask(*tasks[0][:2]).attention(0, method="heads"))
        chosen = llm.calibrate_heads([(*task, 0) for task in tasks], top=2, holdout=0.5)
        looks = [(llm.ask(*tasks[i][:2]).attention(0, method="heads"), tasks[i][2]) for i in chosen.held_out]
        assert chosen.share == pytest.approx(np.mean([share_on(*pair) for pair in looks]), abs=0.01)
        assert chosen.share > chosen.raw[1] > chosen.chance[1]
        assert len(chosen.held_out) == 4 and "Chance" in chosen._repr_html_()
        looked = looks[0][0]
        picture = looked._run.prompt.spans[0].indices
        expected = torch.stack([looked.weights[head][picture] for head in chosen.heads]).mean(0)
        torch.testing.assert_close(looked.grid.flatten(), expected)

        # Wrong boxes among the held-out examples lower the score, and cannot change the choice.
        spoilt = [(*t[:2], (0, 0, 2, 2) if i in chosen.held_out else t[2], 0) for i, t in enumerate(tasks)]
        again = llm.calibrate_heads(spoilt, top=2, holdout=0.5)
        assert torch.allclose(again.shares, chosen.shares, atol=1e-5) and again.share < 0.01


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ("examples.csv", "give a list"),
        ([(texture(56, 56), "?", (0, 0, 9, 9))], "leave none to choose"),
        ([(texture(56, 56), "?")], "Example 0: give"),
        ([{"media": None, "prompt": "?", "box": (0, 0, 9, 9)}], "exactly one picture"),
        ([(texture(56, 56), "?", (60, 60, 90, 90))], "covers none"),
    ],
)
def test_bad_examples_are_refused(shapes, examples, message):
    with pytest.raises(InputError, match=message):
        shapes.calibrate_heads(examples)


def test_erasing_the_map_costs_the_answer_more_than_erasing_elsewhere(asked):
    result = asked[0]
    curve = result.attention(0).faithfulness([0.1, 0.2])
    assert curve.fractions.tolist() == [0, 6 / 64, 13 / 64] and curve.random.shape == (3, 3)
    assert curve.probability[0] == pytest.approx(np.exp(result.score(result.text)[result.text]), abs=1e-4)
    assert curve.gap > 0.3
    assert "<img" in curve._repr_html_()


def test_erasing_a_cell_changes_its_pixels_alone(qwen):
    clip = {"type": "video", "video": moving_texture(84, 56, 4), "resized_height": 56, "resized_width": 84}
    prompt = qwen.ask(clip, "?", max_tokens=1)._run.prompt
    mask, expected = np.zeros((2, 2, 3), bool), np.zeros((4, 56, 84), bool)
    mask[1, 0, 2] = expected[2:, :28, 56:] = True
    before, after = prompt.spans[0].visual, erased(prompt, {0: mask}).spans[0].visual
    assert ((before.pixels != after.pixels).any(-1) == expected).all() and before.digest != after.digest


def test_answer_maps_equal_single_maps_and_coarsen_to_fit(asked):
    result = asked[0]
    every = answer_maps(result._run)
    for token in every.tokens:
        raw = result.attention(token, 2, 1, method="raw")
        torch.testing.assert_close(every.heads[token, 2, 1], raw.grid, atol=1e-5, rtol=0)
        torch.testing.assert_close(every.contrast[token], result.attention(token).grid, atol=1e-4, rtol=0)
        assert every.image_share[token, 2, 1] == pytest.approx(raw.image_share, abs=1e-5)
    coarse = answer_maps(result._run, max_bytes=every.heads.nbytes // 4)
    torch.testing.assert_close(
        coarse.heads, every.heads.unflatten(-1, (4, 2)).unflatten(-3, (4, 2)).sum((-1, -3))
    )


@pytest.mark.hub
def test_on_smolvlm_the_corner_is_a_sink_and_the_default_finds_the_circle(smolvlm):
    prompt = "What color is the circle? Answer with one word."
    result = smolvlm.ask(samples.photo("shapes_red"), prompt, do_image_splitting=False)
    looked = result.attention("Red")
    assert result.layout.tokens((500, 500, 510, 510))[0] in looked.sinks
    assert looked.grid[1:3, 1:3].sum() > 4 * 4 / 64
