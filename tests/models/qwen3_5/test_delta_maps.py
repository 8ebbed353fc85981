"""Rows, maps and knockouts in the delta nets. Layers 0 and 2 are such, with 6 heads; the others have 4."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from tests.support.cases import texture, user
from workbench.inspect.attention.answer_maps import answer_maps
from workbench.layers.recurrent.delta_trace import DeltaTrace

PICTURE, QUESTION = texture(300, 200), "Where is the red stone?"
SHORT = {"max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def result(hybrid):
    return hybrid.ask(PICTURE, QUESTION, **SHORT)


@pytest.fixture(scope="module")
def chunked(hybrid_folder):
    with wb.LLM(hybrid_folder, device="cpu", max_num_batched_tokens=23) as llm:
        yield llm


def test_a_row_times_the_values_is_the_heads_output(result, chunked):
    for run in result, chunked.ask(PICTURE, QUESTION, **SHORT):
        for layer in range(4):
            rows, values, out = (run.activations(site, layer) for site in ("pattern", "v", "head_out"))
            values = values.repeat_interleave(rows.shape[1] // values.shape[1], 1)
            torch.testing.assert_close(torch.einsum("thk,khd->thd", rows, values), out, atol=1e-5, rtol=0)


def test_weights_are_signed_and_padded_with_zeros(hybrid, result):
    query, weights = len(result.prompt_token_ids) + 1, result.attention(2).weights
    assert weights.shape == (4, 6, query + 1)
    assert (weights[::2] < 0).any() and not weights[1::2, 4:].any()
    torch.testing.assert_close(weights, result.activations("pattern")[:, query, :, : query + 1])
    assert result.attention(2, layers=[1]).weights.shape[:2] == (1, 4)
    captures = [wb.capture("pattern", tokens="answer"), wb.capture("v")]
    live = hybrid.ask(PICTURE, QUESTION, capture=captures, **SHORT).captured
    torch.testing.assert_close(live["pattern"][:, 1, :, : query + 1], weights, atol=1e-5, rtol=0)
    torch.testing.assert_close(live["v"][0, :, :, :16], result.activations("v", 0), atol=1e-4, rtol=0)
    assert live["v"].shape[2:] == (6, 64) and not live["v"][0, :, :, 16:].any()


def test_maps_count_magnitudes_and_leave_out_the_padding(result):
    raw, [span] = result.attention(2, method="raw"), result._run.prompt.spans
    heads = torch.cat([raw.weights[layer, : 4 if layer % 2 else 6] for layer in range(4)]).abs()
    shares = (heads / heads.sum(-1, keepdim=True))[:, span.indices]
    torch.testing.assert_close(raw.grid.flatten(), shares.mean(0))
    assert "signed" in repr(raw) and "signed" not in repr(result.attention(2, layers=[1, 3]))
    assert repr(result.attention(2, layers=[0, 1], heads=[5], method="heads")).count("heads 0.5;") == 1
    browsed = answer_maps(result._run, [2])
    torch.testing.assert_close(browsed.heads[0, 0].flatten(1), shares[:6], atol=1e-5, rtol=0)
    torch.testing.assert_close(browsed.contrast[0], result.attention(2).grid, atol=1e-4, rtol=0)


def test_what_a_map_holds_is_linear_in_the_prompt(chunked, monkeypatch):
    follow, held = DeltaTrace.follow, []

    def measured(trace, *args):
        follow(trace, *args)
        kept = [x for branch in trace._branches.values() for chunk in branch._history for x in chunk]
        held.append(sum(x.untyped_storage().nbytes() for x in kept))

    monkeypatch.setattr(DeltaTrace, "follow", measured)
    chunked.generate({"prompt_token_ids": [5] * 231}, wb.SamplingParams(max_tokens=1))[0].attention(0)
    assert held[::2] == [23 * chunk * 4 * (2 * 32 + 2 * 6) for chunk in (*range(1, 11), 0)]


def test_hiding_the_picture_in_every_layer_leaves_nothing_of_it(hybrid, result):
    other = hybrid.ask(texture(300, 200, seed=1), QUESTION, **SHORT)
    hidden = [run.but(wb.knockout("picture")).activations("logits")[-5:] for run in (result, other)]
    torch.testing.assert_close(*hidden, atol=1e-4, rtol=0)
    partly = [
        run.but(wb.knockout("picture", layers=[1, 3])).activations("logits")[-5] for run in (result, other)
    ]
    assert (partly[0] - partly[1]).abs().max() > 1e-2


def step_by_step(net, x, query, head, hidden):
    """One head's result and row in float64, from transformers' weights, with the hidden tokens left out."""
    mixed, a, b = (
        F.linear(x, part.weight.double()) for part in (net.in_proj_qkv, net.in_proj_a, net.in_proj_b)
    )
    decay = (-net.A_log.double().exp() * F.softplus(a + net.dt_bias)).exp()[:, head]
    seen = [token for token in range(query + 1) if token == query or token not in hidden]
    state = torch.zeros(32, 16 + query + 1, dtype=torch.float64)
    for token in seen:
        taps = [
            mixed[token - back] * net.conv1d.weight[:, 0, 3 - back]
            for back in range(4)
            if token - back in seen
        ]
        q, k, v = F.silu(sum(taps)).split([64, 64, 96])
        q, k = (y / (y @ y + 1e-6).sqrt() for y in (q.view(2, 32)[head // 3], k.view(2, 32)[head // 3]))
        value = torch.cat([v.view(6, 16)[head], torch.eye(query + 1)[token]])
        state = state * decay[token]
        state = state + torch.outer(k, b[token, head].sigmoid() * (value - k @ state))
    return (q @ state / 32**0.5).float().split([16, query + 1])


@torch.no_grad()
def test_overlapping_knockouts_skip_their_tokens_for_their_queries_and_heads(chunked, hybrid_oracle):
    [plain] = chunked.chat(
        [user("the red stone is under the old tree near the blue house " * 3)], wb.SamplingParams(**SHORT)
    )
    first, second, length = [5, 6, 7, 20, 22], [7, 23, 24], len(plain.prompt_token_ids)
    edited = plain.but(
        wb.knockout(tokens=first, heads=[1, 4, 5]),
        wb.knockout(tokens=second, heads=[3, 4], queries=slice(24, 27)),
    )
    layer = hybrid_oracle.model.model.language_model.layers[0]
    x = layer.input_layernorm(edited.activations("embed")).double()
    out, rows = edited.activations("head_out", 0), edited.activations("pattern", 0)
    for query, head in np.ndindex(length + 2, 6):
        if query in (5, 6, 8, 22, 23, 24, 25, 27, length + 1) and head != 2:
            hidden = first * (head in (1, 4, 5)) + second * (head in (3, 4) and 24 <= query < 27)
            expected, row = step_by_step(layer.linear_attn, x, query, head, hidden)
            torch.testing.assert_close(out[query, head], expected, atol=1e-5, rtol=0)
            torch.testing.assert_close(rows[query, head, : query + 1], row, atol=1e-5, rtol=0)


def test_a_head_that_only_some_layers_have(result):
    ablated = result.but(wb.ablate(heads=[5])).activations("head_out")
    assert not ablated[:, :, 5].any() and ablated[::2, :, 4].any()
    for edit in wb.ablate(heads=[5], layers=[1]), wb.knockout("picture", heads=[5], layers=[1]):
        with pytest.raises(wb.InputError, match="5"):
            result.but(edit)


def test_patches_steering_scans_and_the_lens_cover_both_kinds_of_layer(hybrid, result):
    donor, last = hybrid.ask(texture(300, 200, seed=1), QUESTION, **SHORT), len(result.prompt_token_ids) - 1
    patched = result.but(wb.patch(donor, "head_out", where="picture"))
    [span] = result._run.prompt.spans
    ours, theirs = (run.activations("head_out")[:, span.indices] for run in (patched, donor))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    steered = result.but(wb.steer("v", torch.ones(6, 16), layer=0))
    torch.testing.assert_close(steered.activations("v", 0)[last], result.activations("v", 0)[last] + 1)
    scan = result.scan(lambda layer: wb.knockout("picture", layers=layer), layers=range(4))
    assert (scan.effect.abs() > 1e-4).all()
    lens = result.lens()
    assert lens.layers == [0, 1, 2, 3] and lens.top_ids[-1, :, 0].tolist() == result.outputs[0].token_ids
