"""Looking inside a mixture of experts."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

import workbench as wb
from tests.support.agreement import GREEDY
from tests.support.cases import moving_texture, one_picture, texture, user
from workbench import InputError
from workbench.viz.categories import COLORS

TEXT = [user("the red stone is under the old tree")]


def their_router(oracle, layer):
    return oracle.model.model.language_model.layers[layer].mlp.gate


def test_the_router_and_the_picture_of_its_choices(vl, tmp_path):
    messages, seen = one_picture(tmp_path), []
    with their_router(vl.oracle, 2).register_forward_hook(lambda *args: seen.append(args[2])):
        vl.oracle.generate(messages, 1)
    [(logits, weights, experts)], [result] = seen, vl.llm.chat(messages, GREEDY)
    torch.testing.assert_close(
        result.activations("router", 2, of="prompt"), logits.softmax(-1), atol=1e-4, rtol=0
    )

    chosen, [span] = result.experts(2), result._run.prompt.spans
    assert chosen.ids.shape == (*span.visual.grid_shape, 3)
    assert torch.equal(chosen.ids.flatten(0, 1), experts[span.indices])
    torch.testing.assert_close(chosen.weights.flatten(0, 1), weights[span.indices], atol=1e-4, rtol=0)

    first, pixels = chosen.ids[..., 0].numpy(), np.array(chosen.draw()).astype(int)
    rows, cols = ((np.arange(n) + 0.15) * side / n for n, side in zip(first.shape, pixels.shape))
    tints = np.diff(pixels[np.ix_(rows.astype(int), cols.astype(int))])  # the picture itself is grey
    has_first_color = (abs(tints - np.diff(COLORS[0]) * 135 / 255) < 3).all(-1)
    assert np.array_equal(has_first_color, first == np.bincount(first.ravel()).argmax())
    assert "<img" in chosen._repr_html_()


def test_a_videos_choices_have_an_axis_of_time(vl):
    video = wb.Video(moving_texture(64, 96, 4), fps=2)
    chosen = vl.llm.ask(video, "What?", max_tokens=1, max_pixels=64 * 96).experts(0)
    assert chosen.ids.shape == (2, 3, 2, 3)
    assert chosen.draw().width > 2 * 2 * 44


def test_an_edit_of_the_router_reroutes_and_a_capture_changes_nothing(hybrid_moe):
    llm, oracle = hybrid_moe.llm, hybrid_moe.oracle
    llm.reset_prefix_cache()
    [result] = llm.chat(TEXT, GREEDY)
    [watched] = llm.chat(TEXT, GREEDY, capture=wb.capture("router"))
    assert watched.tokens == result.tokens
    assert torch.equal(
        result.but(wb.hook("router", lambda x: x, layer=0)).activations("mlp_out", 0),
        result.activations("mlp_out", 0),
    )

    def without_two(module, inputs, output):
        weights, experts = output[0].softmax(-1).index_fill(1, torch.tensor(2), 0).topk(3)
        return output[0], weights / weights.sum(-1, keepdim=True), experts

    with their_router(oracle, 0).register_forward_hook(without_two):
        expected = oracle.generate(TEXT, 1).logprobs[0]
    edited = result.but(wb.hook("router", lambda x: x * (torch.arange(8) != 2), layer=0))
    logprobs = edited.activations("logits", tokens=-1, of="prompt").log_softmax(-1).flatten()
    torch.testing.assert_close(logprobs, expected, atol=1e-3, rtol=0)
    assert wb.diff(result, edited).first_layer == "decoder layer 0"


def test_gradients_flow_through_the_experts_and_the_router(vl):
    [result], seen = vl.llm.chat(TEXT, wb.SamplingParams(temperature=0, max_tokens=1)), []

    def keep(module, inputs, output):
        probabilities = output[0].softmax(-1)
        seen.append(probabilities)
        weights, experts = probabilities.topk(3)
        return output[0], weights / weights.sum(-1, keepdim=True), experts

    with ExitStack() as stack:
        for layer in 0, 2:
            stack.enter_context(their_router(vl.oracle, layer).register_forward_hook(keep))
        logprobs = vl.oracle.model(**vl.oracle.inputs(TEXT)).logits[0, -1].log_softmax(-1)
    expected = torch.stack(torch.autograd.grad(logprobs.max(), seen))
    torch.testing.assert_close(result.gradients("router", of="prompt"), expected, atol=1e-3, rtol=1e-3)


def test_the_lens_a_scan_and_verify(moe):
    result = moe.llm.ask(texture(96, 64), "What?", max_tokens=2, min_pixels=1024, ignore_eos=True)
    assert result.lens().top_ids[-1, :, 0].tolist() == result.outputs[0].token_ids
    scan = result.scan(lambda layer: wb.hook("router", lambda x: x.flip(1), layer=layer), layers=[0])
    assert abs(scan.effect[0]) > 1e-3
    assert result.verify().ok


def test_a_site_that_a_layer_lacks_is_refused_by_name(vl, hybrid_moe, tiny_llm):
    llms = vl.llm, hybrid_moe.llm, tiny_llm("qwen3_vl")
    mixed, sparse, dense = (llm.ask(None, "Hi", max_tokens=1) for llm in llms)
    assert len(mixed.activations("router")) == 2
    with pytest.raises(InputError, match=r"Layer 1 has no site 'router'.*\[0, 2\]"):
        mixed.activations("router", 1)
    with pytest.raises(InputError, match=r"Layer 2 has no site 'mlp_act'"):
        mixed.but(wb.hook("mlp_act", torch.neg, layer=2))
    with pytest.raises(InputError, match=r"no site 'mlp_act' here.*router"):
        sparse.activations("mlp_act")
    with pytest.raises(InputError, match="no site 'router' here"):
        dense.experts(0)
    with pytest.raises(InputError, match="give one number"):
        mixed.experts([0, 2])
