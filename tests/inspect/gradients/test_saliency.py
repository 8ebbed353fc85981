"""Saliency maps: their formulas, what they point at, and the front ends that show them."""

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

import workbench as wb
from tests.support.cases import moving_texture, texture
from workbench.errors import InputError
from workbench.inspect.attention.combine import on_box
from workbench.inspect.attention.rows import GENERIC_PROMPT
from workbench.inspect.gradients import paths
from workbench.inspect.gradients.saliency import METHODS
from workbench.samples.scenes import Shape, render

SHAPES = [Shape("red", "circle", (0.1, 0.15, 0.4, 0.45)), Shape("blue", "square", (0.55, 0.55, 0.85, 0.85))]
SCENE = render(SHAPES, 224, 224)


@pytest.fixture(scope="module")
def result(shapes):
    return shapes.ask(SCENE, "What color is the square?")


@pytest.mark.parametrize("method", METHODS)
def test_a_map_follows_the_question(shapes, method):
    for shape in SHAPES:
        made = shapes.ask(SCENE, f"What color is the {shape.kind}?").saliency(shape.color, method=method)
        assert on_box(made.grid.numpy(), SCENE.size, shape.xyxy(*SCENE.size)).hit
    assert made.grid.min() >= 0 and made.draw().size[0] >= 224 and "<img" in made._repr_html_()


def test_the_default_is_faithful(result):
    assert result.saliency("blue").faithfulness([0.2]).gap > 0.1


def test_the_default_is_the_formula_of_the_docs(shapes, result, monkeypatch):
    cells, last = result.layout.tokens((0, 0, 224, 224)), len(result.prompt_token_ids) - 1
    rows = result.activations("pattern").double().numpy()
    generic = shapes.ask(SCENE, GENERIC_PROMPT, max_tokens=1).attention(0).weights.double().numpy()
    counted = np.isin(cells, result.attention(0).sinks, invert=True)
    early = int(np.ceil(0.4 * len(rows)))

    def unit(x):
        return x / x.sum(-1, keepdims=True)

    def contrast(token):
        a, q = rows[:, token][..., cells] * counted, generic[..., cells] * counted
        gain = a * np.log(np.maximum(unit(a) / np.maximum(unit(q), 1e-20), 1))
        return (gain.sum(-1, keepdims=True) * gain).sum(1)

    def factor(x):
        blurred, whole = (gaussian_filter(y.reshape(8, 8), 0.7, mode="constant") for y in (x, np.ones(64)))
        return blurred / whole + 0.3 / 64

    words = sum(rows[:, last, :, word].mean() * contrast(word) for word in range(cells[-1] + 1, last))
    late = unit(unit(words[early:].sum(0)) + unit(contrast(last).sum(0)))
    expected = factor(unit(words[:early].sum(0))) * factor(late)
    monkeypatch.setattr(paths, "_BYTES_AT_ONCE", 40_000)
    np.testing.assert_allclose(result.saliency(0).grid, expected / expected.sum(), atol=1e-4)


def test_gradient_times_activation_against_another_answer(result):
    made = result.saliency(0, layers=2, against="red")
    x = result.activations("resid_post", 1, spatial=True)
    gradient = result.gradients("resid_post", 1, token=0, against="red", spatial=True)
    assert made.method == "gradient_activation" and made.grid.any()
    torch.testing.assert_close(
        made.grid, ((x - x.mean((0, 1))) * gradient).sum(-1).relu(), atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("method", METHODS)
def test_each_picture_and_video_has_a_grid(qwen, method):
    clip = {"type": "video", "video": moving_texture(84, 56, 4), "resized_height": 56, "resized_width": 84}
    both = qwen.ask([texture(112, 84), clip], "What is this?", max_tokens=3, ignore_eos=True)
    grids = both.saliency(method=method, layers=1).grids
    assert [grid.shape for grid in grids] == [(3, 4), (2, 2, 3)] and all(grid.any() for grid in grids)


def test_refusals(qwen, result):
    with pytest.raises(InputError, match="no picture"):
        qwen.ask(None, "Hello", max_tokens=1).saliency()
    with pytest.raises(InputError, match="gradient_attention"):
        result.saliency(method="gradcam")
    with pytest.raises(InputError, match="against= has no effect"):
        result.saliency(method="paths", against="red")


def test_the_explorer_sends_the_map_of_the_chosen_token(result):
    pytest.importorskip("anywidget")
    explorer = wb.explore(result)
    explorer.saliency, explorer.token = "gradient_activation", 1
    grid = result.saliency(1, method="gradient_activation").grid.flatten().numpy()
    levels = np.frombuffer(explorer._saliency_map["levels"], np.uint8)
    np.testing.assert_allclose(levels, 255 * (grid - grid.min()) / np.ptp(grid), atol=0.6)
    assert "Saliency for" in explorer._repr_mimebundle_()["text/html"]
    with pytest.raises(InputError, match="saliency method"):
        explorer.saliency = "contrast"
