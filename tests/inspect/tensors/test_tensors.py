"""Activations and attention rows against transformers' eager pass, however the engine came by them."""

import numpy as np
import pytest
import torch
from transformers.models.qwen2_vl.modeling_qwen2_vl import apply_rotary_pos_emb_vision

from tests.support.agreement import GREEDY, stats
from tests.support.cases import one_picture, several_turns, texture, user
from tests.support.eager import eager_oracle, eager_pass, pattern_of
from workbench import LLM, Box, InputError, capture
from workbench.inspect import sites
from workbench.taps import SITES


def assert_near(ours, theirs, tolerance=1e-3):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def eager(qwen_folder):
    return eager_oracle(qwen_folder)


@pytest.fixture(scope="module")
def messages(tmp_path_factory):
    return one_picture(tmp_path_factory.mktemp("tensors"))


@pytest.fixture(scope="module")
def result(qwen, messages):
    return qwen.chat(messages, GREEDY)[0]


@pytest.fixture(scope="module")
def expected(eager, messages, result):
    """Every site at layer 1, from hooks."""
    model, seen = eager.model.model, {}
    layer, block = model.language_model.layers[1], model.visual.blocks[1]
    outputs = {
        "vision.block": block,
        "vision.out": model.visual.merger,
        "vision.qkv": block.attn.qkv,
        "vision.angles": block.attn,
        "attn_out": layer.self_attn.o_proj,
        "mlp_out": layer.mlp,
        "resid_post": layer,
    }
    inputs = {
        "embed": model.language_model.layers[0].input_layernorm,
        "head_out": layer.self_attn.o_proj,
        "resid_mid": layer.post_attention_layernorm,
        "mlp_act": layer.mlp.down_proj,
    }

    def keep(name, pick):
        return lambda _, args, kwargs, output: seen.update({name: pick(args, kwargs, output)})

    picks = dict.fromkeys(outputs, lambda _, __, output: output.squeeze(0))
    picks |= dict.fromkeys(inputs, lambda args, *_: args[0][0])
    picks["vision.angles"] = lambda _, kwargs, __: kwargs["position_embeddings"]
    hooks = [
        m.register_forward_hook(keep(n, picks[n]), with_kwargs=True) for n, m in (outputs | inputs).items()
    ]
    output, seen["batch"] = eager_pass(eager, messages, result.outputs[0].token_ids)
    for hook in hooks:
        hook.remove()
    cache = output.past_key_values.layers[1]
    q, k, _ = seen["vision.qkv"].unflatten(1, (3, block.attn.num_heads, -1)).unbind(1)
    q, k = apply_rotary_pos_emb_vision(q, k, *seen["vision.angles"])
    return seen | {
        "k": cache.keys[0].transpose(0, 1),
        "v": cache.values[0].transpose(0, 1),
        "head_out": seen["head_out"].unflatten(1, (layer.self_attn.num_heads, -1)),
        "pattern": pattern_of(output)[1].transpose(0, 1),
        "vision.pattern": (torch.einsum("qhd,khd->qhk", q, k) * q.shape[-1] ** -0.5).softmax(-1),
        "logits": output.logits[0],
    }


@pytest.mark.parametrize("site", sorted(SITES.keys() - {"q", "router"}))
def test_each_site_equals_transformers(result, expected, site):
    ours = result.activations(site, None if site in ("embed", "logits", "vision.out") else 1)
    assert ours.dtype == torch.float32
    assert_near(ours, expected[site], 1e-4 if site.endswith("pattern") else 1e-3)


def test_the_rotated_queries_give_transformers_attention(result, expected):
    q = result.activations("q", 1, tokens=[-1])[0]
    keys = expected["k"].repeat_interleave(len(q) // expected["k"].shape[1], 1)
    scores = torch.einsum("hd,khd->hk", q, keys) * q.shape[-1] ** -0.5
    assert_near(scores.softmax(-1), expected["pattern"][-1], 1e-4)


def test_pixels_and_positions_are_those_that_transformers_is_given(result, expected, eager):
    batch = expected["batch"]
    positions, _ = eager.model.model.get_rope_index(
        batch["input_ids"],
        mm_token_type_ids=batch["mm_token_type_ids"],
        image_grid_thw=batch["image_grid_thw"],
    )
    assert torch.equal(result.positions, positions[:, 0])
    again = eager.processor.image_processor(result.pixels()[0].numpy(), do_resize=False, return_tensors="pt")
    assert torch.equal(again["pixel_values"], batch["pixel_values"])


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_num_batched_tokens": 23}, {"enable_prefix_caching": False}],
    ids=["cached", "chunked", "uncached"],
)
def test_rows_and_activations_do_not_depend_on_scheduling(qwen_folder, eager, messages, tmp_path, settings):
    turns = several_turns(tmp_path)
    declared = [capture("resid_post", 0), capture("pattern", tokens="answer")]
    with LLM(qwen_folder, device="cpu", **settings) as llm:
        plain = llm.chat([messages, turns], GREEDY)[1]
        batched = llm.chat([messages, turns], GREEDY, capture=declared)[1]
        assert batched.outputs[0].token_ids == plain.outputs[0].token_ids
        output, _ = eager_pass(eager, turns, plain.outputs[0].token_ids)
        pattern, start = pattern_of(output), len(plain.prompt_token_ids)
        assert_near(batched.captured["resid_post"], output.hidden_states[1][0])
        assert_near(batched.captured["pattern"], pattern[:, :, start:].transpose(1, 2), 1e-4)

        before = stats(llm)
        assert_near(plain.attention(5).weights, pattern[:, :, start + 4, : start + 5], 1e-4)
        assert_near(plain.activations("resid_post", 0, "answer"), output.hidden_states[1][0, start:])
        after = stats(llm)
        assert after.visuals_encoded == before.visuals_encoded
        assert (after.tokens_computed - before.tokens_computed < start) == settings.get(
            "enable_prefix_caching", True
        )

        several = pattern[:, :, start + 1 : start + 4, : start + 4].mean(2)
        assert_near(plain.attention(slice(2, 5)).weights, several, 1e-4)
        assert_near(
            plain.attention(40, [1, 0], [2], of="prompt").weights, pattern[[1, 0], 2:3, 40, :41], 1e-4
        )


def test_tokens_and_layers_select_as_indexing_would(result, expected):
    whole, start = expected["resid_post"], len(result.prompt_token_ids)
    picture = expected["batch"]["mm_token_type_ids"][0] == 1
    cell = Box("", result.layout.box(40))
    for tokens, rows in [
        ([9, 3, 9, -1], [9, 3, 9, -1]),
        (torch.tensor([4, 2]), [4, 2]),
        (np.int64(7), [7]),
        (slice(-3, None), slice(-3, None)),
        ("picture", picture),
        ("last", [start - 1]),
        (cell, [40]),
    ]:
        assert_near(result.activations("resid_post", 1, tokens), whole[rows])
    assert_near(result.activations("resid_post", [1, 0, 1])[::2], whole.expand(2, -1, -1))
    assert_near(result.activations("resid_post")[1], whole)


def test_spatial_order_puts_each_row_where_its_pixels_are(qwen, result, expected):
    picture = expected["batch"]["mm_token_type_ids"][0] == 1
    grid = result.activations("resid_post", 1, spatial=True)
    assert_near(grid, expected["resid_post"][picture].view(7, 11, -1))

    # One changed patch moves its own row of the first block far more than any other.
    plain = texture(168, 112)
    changed = plain.copy()
    changed.paste("white", (5 * 14, 2 * 14, 6 * 14, 3 * 14))
    a, b = (
        qwen.ask(p, "?", max_tokens=1).activations("vision.block", 0, spatial=True) for p in (plain, changed)
    )
    assert a.shape[:2] == (8, 12)
    assert divmod(int((a - b).norm(dim=-1).argmax()), 12) == (2, 5)


def test_a_patchs_attention_is_its_row_in_the_tower(result, expected):
    width, height = 300 / 22, 200 / 14
    looked = result.patch_attention((5.5 * width, 2.5 * height), layers=1)
    # Patches go by token, four at a time: this is the second of the token in row 1, column 2.
    row = expected["vision.pattern"][(1 * 11 + 2) * 4 + 1]
    assert_near(looked.weights[0], row, 1e-4)
    assert_near(looked.grid, row.mean(0).view(7, 11, 2, 2).transpose(1, 2).reshape(14, 22), 1e-4)
    with pytest.raises(InputError, match="outside the 300x200 picture"):
        result.patch_attention((400, 10))


def test_tiles_agree_with_transformers_and_are_stitched(idefics_folder):
    picture, question = texture(300, 140), "What is this?"
    with LLM(idefics_folder, device="cpu") as llm:
        result = llm.ask(picture, question, max_tokens=2, ignore_eos=True)
        messages = [user({"type": "image", "image": picture}, question)]
        output, _ = eager_pass(eager_oracle(idefics_folder), messages, result.outputs[0].token_ids)
        looked, start = result.attention(1, method="raw"), len(result.prompt_token_ids)
        assert_near(looked.weights, pattern_of(output)[:, :, start, : start + 1], 1e-4)

        (rows, cols), mean = looked.grid.shape, looked.weights.mean((0, 1))
        spatial, hidden = result.activations("resid_post", 0, spatial=True), output.hidden_states[1][0]
        tiles = len(result.pixels()) - 1
        assert tiles > 1
        for row, col in np.ndindex(rows, cols):
            x, y = (col + 0.5) * 300 / cols, (row + 0.5) * 140 / rows
            in_tile, in_overview = result.layout.tokens((x, y, x, y))
            assert_near(spatial[row, col], hidden[in_tile])
            assert_near(looked.grid[row, col], mean[in_tile] + mean[in_overview] / tiles, 1e-6)


def test_what_would_not_fit_is_refused_with_its_size_before_any_work(qwen, result, monkeypatch):
    size = result.activations("mlp_act").nbytes
    monkeypatch.setattr(sites, "room", lambda: size - 1)
    before = stats(qwen).tokens_computed
    with pytest.raises(InputError, match=rf"would take {size / 1e6:.1f} MB.*fewer layers"):
        result.activations("mlp_act")
    monkeypatch.setattr(sites, "room", lambda: 1000)
    with pytest.raises(InputError, match="map would take"):
        result.attention(0)
    assert stats(qwen).tokens_computed == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"site": "resid_pots"}, "Did you mean 'resid_post'"),
        ({"site": "embed", "layer": 3}, "occurs once"),
        ({"site": "q", "layer": 99}, "layer=99"),
        ({"site": "q", "tokens": [10**6]}, "tokens=1000000"),
        ({"site": "q", "tokens": []}, "tokens is empty"),
        ({"site": "q", "tokens": "zebra"}, "neither the answer nor the prompt"),
        ({"site": "q", "tokens": np.arange(3), "spatial": True}, "whole picture"),
        ({"site": "q", "media": 1}, "media=1"),
        ({"site": "vision.block", "tokens": "answer"}, "one picture's own rows"),
    ],
)
def test_bad_requests_name_their_fault(result, arguments, message):
    with pytest.raises(InputError, match=message):
        result.activations(**arguments)
