"""Looking inside works alike whatever the family: text between frames, windows, DeepStack, a resampler."""

import pytest
import torch

from tests.support.agreement import stats
from tests.support.cases import moving_texture, texture
from tests.support.families import BUILDERS
from workbench import LLM
from workbench.inspect.attention.answer_maps import answer_maps
from workbench.inspect.attention.rows import GENERIC_PROMPT, generic_row


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl", "qwen"])
def test_maps_tensors_and_readouts(family, tmp_path):
    resampled, picture = family == "qwen", texture(168, 112)
    clip = {"type": "video", "video": moving_texture(84, 56, 4), "resized_height": 64, "resized_width": 96}
    media = [picture] if resampled else [picture, clip]
    with LLM(BUILDERS[family](tmp_path), device="cpu") as llm:
        result = llm.ask(media, "What is this?", max_tokens=2, ignore_eos=True)
        generic = llm.ask(media, GENERIC_PROMPT, max_tokens=1).attention(0, method="raw")
        torch.testing.assert_close(generic_row(result._run), generic.weights, atol=1e-5, rtol=0)

        encoded = stats(llm).visuals_encoded
        raw, default = result.attention(method="raw"), result.attention()
        assert stats(llm).visuals_encoded == encoded
        assert sum(float(grid.sum()) for grid in raw.grids) == pytest.approx(raw.image_share, abs=1e-5)
        assert [grid.ndim for grid in default.grids] == [2, 3][: len(media)]
        assert ("resampler" in default._repr_html_()) == resampled
        first = result.attention(0, method="raw").grid
        torch.testing.assert_close(answer_maps(result._run, 0).heads.mean((0, 1, 2)), first)

        token = result.layout.tokens((0, 0, 168, 112))[3]
        assert token in result.layout.tokens(result.layout.box(token))
        patches = result.activations("vision.block", 0, spatial=True)
        looked = result.patch_attention((80, 50), layers=0)
        assert looked.grid.shape == patches.shape[:2] and float(looked.grid.sum()) == pytest.approx(1)
        assert len(result.activations("vision.out")) == len(result.activations("embed", tokens="picture"))
        read = result.lens(-1, word="red")
        assert read.grid.shape[1:] == raw.grid.shape and "<img" in read._repr_html_()
        assert default.faithfulness([0.5], controls=1).probability.diff().abs() > 0
