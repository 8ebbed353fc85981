"""Edits of heads, scans over two axes, their estimates, pruning and plots."""

import io
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

import workbench as wb
from tests.inspect.edits.test_edits import BOX, QUESTION, SETTINGS, logprobs, noise


@torch.no_grad()
def last_logprobs(oracle, seed, *hooks):
    parts = [{"type": "image", "image": noise(seed)}, {"type": "text", "text": QUESTION}]
    with ExitStack() as stack:
        for handle in hooks:
            stack.enter_context(handle)
        return (
            oracle.model(**oracle.inputs([{"role": "user", "content": parts}])).logits[0, -1].log_softmax(-1)
        )


def test_a_head_scan_equals_hooks_on_transformers(qwen, qwen_oracle, pair):
    base, donor = pair
    attentions = [layer.self_attn for layer in qwen_oracle.model.model.language_model.layers][:2]
    [a], [b] = (qwen._runtime.tokenizer.encode_text(text) for text in "ab")
    saved, expected = [], torch.zeros(2, 3)
    keep = (one.o_proj.register_forward_pre_hook(lambda _, args: saved.append(args[0])) for one in attentions)
    last_logprobs(qwen_oracle, 1, *keep)
    for layer, head in np.ndindex(2, 3):
        own = torch.arange(saved[0].shape[-1]) // attentions[layer].head_dim == head
        swap = attentions[layer].o_proj.register_forward_pre_hook(
            lambda _, args, own=own, layer=layer: torch.where(own, saved[layer], args[0])
        )
        found = last_logprobs(qwen_oracle, 0, swap)
        expected[layer, head] = found[a] - found[b]
    scan = base.scan(
        lambda layer, head: wb.patch(donor, "head_out", layer=layer, heads=head),
        layers=range(2), heads=range(3), answer="a", against="b",
    )  # fmt: skip
    torch.testing.assert_close(scan.logprobs, expected, atol=1e-4, rtol=0)
    assert scan.effect.abs().max() > 1e-2
    assert "layer" in repr(scan) and "head" in repr(scan) and "<img" in scan._repr_html_()


def test_hooks_and_steering_touch_only_their_heads(pair):
    base, _ = pair
    before = base.activations("head_out", 1, "last")
    vector = torch.randn(2, before.shape[-1])
    expected = before.clone()
    expected[:, [2, 0]] += vector
    for edit in (
        wb.steer("head_out", vector, 1, "last", heads=[2, 0]),
        wb.steer("head_out", expected - before + 5 * (expected == before), 1, "last", heads=[2, 0]),
        wb.hook("head_out", lambda x: x + vector, 1, "last", heads=[2, 0]),
    ):
        torch.testing.assert_close(
            base.but(edit).activations("head_out", 1, "last"), expected, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(("answer", "against"), [("a b", "a c"), ("a b c", "d e"), ("a", "a b")])
def test_a_scan_by_place_scores_both_answers(pair, answer, against):
    base, donor = pair

    def edit(layer, place):
        return wb.patch(donor, "resid_post", layer, place)

    scan = base.scan(edit, layers=[0, 1], places=[BOX, "here", "last"], answer=answer, against=against)
    for layer, column in (0, 0), (0, 1), (1, 2):
        scores = base.but(edit(layer, scan.places[column])).score([answer, against])
        assert scan.logprobs[layer, column] == pytest.approx(scores[answer] - scores[against], abs=1e-3)


def test_a_scan_computes_only_from_the_page_of_its_edit(qwen, pair):
    base, donor = pair
    computed = qwen._runtime.engine.stats().tokens_computed
    base.scan(
        lambda n, h: wb.patch(donor, "head_out", n, "last", heads=h), layers=[0, 1], heads=[0, 1], token=0
    )
    tail = (len(base.prompt_token_ids) - 1) % 16 + 1
    # The four cells and the baseline read one answer token as well. The donor is read once.
    assert qwen._runtime.engine.stats().tokens_computed - computed <= 5 * (tail + 1) + tail


@pytest.mark.parametrize("against", [None, "d e"])
def test_the_estimate_tends_to_the_exact_table_as_the_edit_shrinks(pair, against):
    def error(size):
        def edit(layer, head):
            return wb.hook("head_out", lambda x: (1 - size) * x, layer, heads=head)

        options = {"layers": [0, 1], "heads": [0, 3], "answer": "a b", "against": against}
        exact, estimate = (pair[0].scan(edit, approximate=flag, **options) for flag in (False, True))
        assert estimate.baseline == pytest.approx(exact.baseline, abs=1e-3)
        return (estimate.effect - exact.effect).norm() / exact.effect.norm()

    small = error(0.01)
    assert small < 0.03 and small < error(0.3) / 5


def test_estimates_of_an_occlusion_and_a_knockout(qwen, pair):
    picture = noise(0)
    picture.paste((120, 120, 120), BOX)
    weights = pair[0].activations("pattern", 1, "last")[0, 0]
    faint = int((weights - 0.002).abs().argmin())  # so that the edit is small
    flat = qwen.ask(picture, QUESTION, **SETTINGS)
    for result, edit in (
        (flat, lambda box: wb.occlude(box, (121, 120, 120))),
        (pair[0], lambda box: wb.knockout(faint, layers=1, heads=0, queries="last")),
    ):
        exact, estimate = (
            result.scan(edit, regions=[BOX], token=0, approximate=flag) for flag in (False, True)
        )
        assert exact.effect.abs() > 1e-4
        torch.testing.assert_close(estimate.effect, exact.effect, atol=0, rtol=0.2)


def test_prune_hides_what_the_last_token_attends_to_least(pair):
    base, _ = pair
    tokens = torch.tensor(base.layout.tokens((0, 0, 140, 112)))
    weights = base.activations("pattern", 0, "last")[0].mean(0)[tokens]
    hidden = tokens[weights.argsort()[: len(tokens) * 3 // 4]].tolist()
    pruned = logprobs(base.but(wb.prune(0.25, layer=1)))
    torch.testing.assert_close(pruned, logprobs(base.but(wb.knockout(tokens=hidden, layers=slice(1, None)))))
    assert (pruned - logprobs(base)).abs().max() > 1e-3
    torch.testing.assert_close(logprobs(base.but(wb.prune(1, 1))), logprobs(base), atol=1e-4, rtol=0)

    def seen(seed):
        row = base.but(wb.prune(0.25, 1, "random", seed=seed)).activations("pattern", 1, "last")[0]
        return tokens[row.sum(0)[tokens] > 0].tolist()

    assert len(seen(0)) == len(tokens) // 4 and seen(0) == seen(0) != seen(1)


def test_plots_have_real_units_and_truetype_fonts(pair):
    base, _ = pair
    scan = base.scan(lambda layer, head: wb.ablate(head, layer), layers=[0, 1], heads=[0, 1, 2])
    attention, lens, grid = base.attention(method="raw"), base.lens(), base.scan(wb.occlude, grid=(1, 2))
    for thing, values, signed in (
        (scan, scan.effect, True),
        (grid, grid.effect, True),
        (attention, attention.grid, False),
        (lens, lens.top_logprobs[..., 0].exp(), False),
    ):
        axes = Figure().add_subplot()
        assert thing.plot(ax=axes) is axes.figure
        [colours] = axes.collections
        np.testing.assert_allclose(colours.get_array().ravel(), values.ravel())
        assert colours.colorbar.ax.get_ylabel()
        assert colours.norm.vmin == (-float(values.abs().max()) if signed else 0)
    scan.plot().savefig(file := io.BytesIO(), format="pdf")
    assert b"/FontFile2" in file.getvalue() and b"/Type3" not in file.getvalue()
    assert b"/Subtype /Image" not in file.getvalue()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda r: wb.patch(r, "resid_post", heads=0), "has no heads"),
        (lambda r: r.but(wb.patch(r, "k", heads=99)), "heads at 'k'"),
        (lambda r: r.but(wb.steer("q", torch.ones(3), heads=0)), "for all the chosen heads"),
        (lambda r: r.but(wb.hook("q", lambda x: x[:, 0], heads=0)), "return a tensor of shape"),
        (lambda r: r.scan(lambda n: wb.ablate(0, n), layers=[0], heads=[0]), "lambda layer, head"),
        (lambda r: r.scan(wb.occlude, heads=[0], grid=2), "one thing to vary"),
        (lambda r: r.scan(lambda layer: None, layers=[0]), "not an edit"),
        (lambda r: r.scan(wb.knockout, heads=[0, 1]), "is not a head"),
        (lambda r: r.scan(wb.ablate, places=[0, 1]), "is not a place"),
        (lambda r: r.scan(wb.prune, layers=[0, 1]), "is not a layer"),
        (lambda r: r.scan(wb.knockout, places=["picture"], media=0), "give it to the edit"),
        (lambda r: wb.prune(25), "from 0 to 1"),
        (lambda r: wb.prune(seed=1), "no effect"),
    ],
)
def test_refusals(pair, act, message):
    with pytest.raises(wb.InputError, match=message):
        act(pair[0])
