"""Edits against the same edits made with hooks and masks in transformers."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import workbench as wb
from tests.support.scenes import find_task

BOX = (30, 30, 80, 55)
QUESTION = "What is here?"
SETTINGS = {"max_tokens": 4, "ignore_eos": True, "logprobs": 0}


def noise(seed, width=140, height=112):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def clip(frames=4):
    return wb.Video([noise(seed, 112, 84) for seed in range(frames)], fps=2)


def logprobs(result):
    [output] = result.outputs
    return torch.tensor([step[token].logprob for step, token in zip(output.logprobs, output.token_ids)])


def pixels(result, media=0):
    return result._run.prompt.spans[media].visual.pixels


@pytest.fixture(scope="module")
def base(qwen):
    return qwen.ask(noise(0), QUESTION, **SETTINGS)


@pytest.fixture
def expected(qwen_oracle):
    """transformers' logprobs for a result's answer, under PyTorch hooks or a mask."""

    @torch.no_grad()
    def compute(result, *hooks, picture=None, hidden=None):
        parts = [{"type": "image", "image": picture or noise(0)}, {"type": "text", "text": QUESTION}]
        batch = dict(qwen_oracle.inputs([{"role": "user", "content": parts}]))
        answer = torch.tensor([result.outputs[0].token_ids])
        ids = batch["input_ids"] = torch.cat([batch["input_ids"], answer], 1)
        batch["mm_token_type_ids"] = torch.cat([batch["mm_token_type_ids"], 0 * answer], 1)
        del batch["attention_mask"]
        if hidden is not None:
            batch["position_ids"], _ = qwen_oracle.model.model.get_rope_index(**batch)
            allowed = torch.ones(ids.shape[1], ids.shape[1]).tril().bool()
            allowed[hidden] = False
            batch["attention_mask"] = allowed.fill_diagonal_(True)[None, None]
        try:
            logits = qwen_oracle.model(**batch).logits[0, -answer.shape[1] - 1 : -1]
        finally:
            for handle in hooks:
                handle.remove()
        return logits.log_softmax(-1).gather(1, answer.T)[:, 0]

    return compute


@pytest.fixture
def layers(qwen_oracle):
    return qwen_oracle.model.model.language_model.layers


def check(edited, base, reference):
    torch.testing.assert_close(logprobs(edited), reference, atol=1e-4, rtol=0)
    assert (logprobs(edited) - logprobs(base)).abs().max() > 1e-3


@pytest.mark.parametrize("queries", [None, "answer"])
def test_knockout_is_an_attention_mask(base, expected, queries):
    edited = base.but(wb.knockout(BOX, queries=queries))
    rows = slice(len(base.prompt_token_ids) if queries else 0, None)
    check(edited, base, expected(edited, hidden=(rows, base.layout.tokens(BOX))))


@pytest.mark.parametrize("edit", [wb.ablate([1, 2], layers=1), wb.ablate([(1, 1), (-1, 2)])], ids=repr)
def test_ablate_zeroes_heads(base, expected, layers, edit):
    attention, last = layers[1].self_attn, len(layers) - 1
    pairs = [(1, 1), (last, 2)] if "-1" in repr(edit) else [(1, 1), (1, 2)]

    def zero(head):
        channels = torch.arange(attention.head_dim) + head * attention.head_dim
        return lambda _, args: args[0].index_fill(-1, channels, 0)

    edited = base.but(edit)
    hooks = [layers[layer].self_attn.o_proj.register_forward_pre_hook(zero(head)) for layer, head in pairs]
    check(edited, base, expected(edited, *hooks))


def test_patch_takes_the_donors_rows(qwen, base, expected, layers):
    donor, rows, seen = qwen.ask(noise(1), QUESTION, **SETTINGS), torch.tensor(base.layout.tokens(BOX)), []
    expected(donor, layers[0].register_forward_hook(lambda *call: seen.append(call[2])), picture=noise(1))
    edited = base.but(wb.patch(donor, "resid_post", layer=0, where=BOX))
    hook = layers[0].register_forward_hook(lambda *call: call[2].index_copy(1, rows, seen[0][:, rows]))
    check(edited, base, expected(edited, hook))


@pytest.mark.parametrize(
    ("site", "options"),
    [
        ("vision.block", {"layer": -1}),
        ("vision.out", {}),
        ("embed", {"where": "picture"}),
        ("embed", {}),
    ],
)
def test_patching_a_whole_picture_gives_the_donors_answer(qwen, base, site, options):
    donor = qwen.ask(noise(1), QUESTION, **SETTINGS)
    edited = base.but(wb.patch(donor, site, **options))
    torch.testing.assert_close(logprobs(edited), logprobs(donor), atol=1e-4, rtol=0)


def test_patch_follows_a_region_that_stands_elsewhere_in_the_donors_prompt(qwen, base):
    donor = qwen.ask(noise(1), QUESTION, system="A longer opening than the usual one.", **SETTINGS)
    edited = base.but(wb.patch(donor, "resid_post", layer=0, where=BOX))
    assert donor.layout.tokens(BOX) != base.layout.tokens(BOX)
    ours, theirs = (
        r.activations("resid_post", layer=0, tokens=r.layout.tokens(BOX)) for r in (edited, donor)
    )
    torch.testing.assert_close(ours, theirs)


def test_patching_the_answer_stops_where_the_donors_ends(qwen, base):
    donor = qwen.ask(noise(1), "A longer question than the other.", **SETTINGS | {"max_tokens": 2})
    edited = base.but(wb.patch(donor, "embed", where="answer"))
    ours, theirs = (result.activations("embed", tokens="answer") for result in (edited, donor))
    assert len(ours) == 4 and torch.equal(ours[:2], theirs)


def test_steer_and_hook_chain_in_order(base, expected, layers):
    vector = torch.randn(layers[0].hidden_size, generator=torch.Generator().manual_seed(0))
    edited = base.but(wb.steer("resid_post", vector, layer=0, scale=0.5))
    edited = edited.but(wb.hook("resid_post", torch.tanh, layer=0))
    hook = layers[0].register_forward_hook(lambda *call: (call[2] + 0.5 * vector).tanh())
    check(edited, base, expected(edited, hook))


@pytest.mark.parametrize(
    ("site", "place", "rows"),
    [
        ("mlp_out", {"where": "last"}, lambda r, n: [n - 1]),
        ("mlp_out", {"tokens": slice(-2, -1)}, lambda r, n: [n - 2]),
        ("mlp_out", {"tokens": [-1, 3]}, lambda r, n: [3, n - 1]),
        ("mlp_out", {"where": "answer"}, lambda r, n: [n, n + 1, n + 2]),
        ("vision.out", {"where": BOX}, lambda r, n: [6, 7]),
        # The box covers patch rows 2 and 3 and columns 2 to 5: all four patches of tokens 6 and 7.
        ("vision.block", {"where": BOX}, lambda r, n: list(range(24, 32))),
        ("vision.block", {"where": (30, 30, 40, 55)}, lambda r, n: [24, 26]),
    ],
)
def test_a_hook_sees_the_rows_that_it_names(base, site, place, rows):
    seen = []
    base.but(wb.hook(site, lambda x, layer, tokens: seen.extend(tokens.tolist()), layer=0, **place))
    assert seen == rows(base, len(base.prompt_token_ids))


def test_an_edit_does_not_reach_later_requests(qwen, base):
    for site in "vision.block", "vision.out", "embed", "k", "resid_post":
        qwen.reset_prefix_cache()
        edited = base.but(wb.hook(site, lambda x: x.mul_(-1)))
        assert (logprobs(edited) - logprobs(base)).abs().max() > 1e-3
        torch.testing.assert_close(logprobs(base.but()), logprobs(base), atol=1e-5, rtol=0)


def test_occlude_equals_asking_about_a_painted_copy(qwen):
    picture, painted = noise(0, 300, 200), noise(0, 300, 200)
    ImageDraw.Draw(painted).rectangle((30, 30, 80, 54), "red")
    edited = qwen.ask(picture, QUESTION, **SETTINGS).but(wb.occlude((30, 30.5, 80.5, 55), "red"))
    for settings in {}, {"max_pixels": 12 * 28 * 28}:
        direct = qwen.ask(painted, QUESTION, **SETTINGS, **settings)
        assert np.array_equal(pixels(edited.but(**settings)), pixels(direct))
    assert picture == noise(0, 300, 200)


def test_occlude_paints_a_videos_time_steps_in_original_pixels(qwen):
    video = clip()
    clean = qwen.ask(video, QUESTION, resized_width=56, resized_height=56, **SETTINGS)
    wanted = pixels(clean).copy()
    wanted[2:, 28:56, 14:28] = 0
    assert np.array_equal(pixels(clean.but(wb.occlude((28, 42, 56, 84), "black", frames=1))), wanted)
    assert np.array_equal(video.frames, clip().frames)
    assert np.array_equal(pixels(clean.but()), pixels(clean))


def test_media_is_counted_in_the_prompts_order(qwen):
    prompt = "<|vision_start|><|video_pad|><|vision_end|><|vision_start|><|image_pad|><|vision_end|>"
    request = {"prompt": prompt, "multi_modal_data": {"image": noise(0), "video": clip()}}
    [clean] = qwen.generate(request, wb.SamplingParams(max_tokens=1))
    edited = clean.but(wb.occlude(wb.Box("", BOX, media=1), "black"))
    assert np.array_equal(pixels(edited, 0), pixels(clean, 0))
    assert not pixels(edited, 1)[0, 30:55, 30:80].any()


def test_a_result_shows_the_edits_that_made_it(base):
    edited = base.but(wb.occlude(BOX), wb.hook("embed", lambda x: x), max_tokens=1)
    assert "edits=[occlude(where=(30, 30, 80, 55)), hook('embed', <lambda>)]" in repr(edited)
    card = edited._repr_html_()
    assert "occlude(where=(30, 30, 80, 55))" in card and "&lt;lambda&gt;" in card
    assert "edits" not in repr(base) and "<dt>Edit" not in base._repr_html_()


def test_the_control_is_the_same_edit_elsewhere(base):
    control = base.but(wb.occlude(BOX, "black")).control
    rows, cols = np.nonzero(~pixels(control)[0].any(-1))
    moved = (cols.min(), rows.min(), cols.max() + 1, rows.max() + 1)
    assert (moved[2] - moved[0], moved[3] - moved[1]) == (50, 25)
    assert wb.iou(moved, BOX) == 0
    assert np.array_equal(pixels(control)[0, 30:55, 30:80], pixels(base)[0, 30:55, 30:80])

    [knocked] = base.but(wb.knockout(BOX)).control._run.taps
    assert knocked.keys.tolist() == base.layout.tokens(moved)
    assert len(knocked.keys) == len(base.layout.tokens(BOX))


def test_but_keeps_the_seed_that_was_drawn(qwen):
    sampled = qwen.ask(noise(0), QUESTION, temperature=5, max_tokens=8, ignore_eos=True)
    assert sampled.but(logprobs=1).tokens == sampled.tokens
    assert sampled.but(seed=sampled.settings["seed"] + 1).tokens != sampled.tokens


def test_but_takes_another_prompt_or_other_media(qwen, base):
    for media, prompt in (noise(1), "And now?"), ([noise(2), clip()], QUESTION), (None, "Hello"):
        changed, direct = base.but(media=media, prompt=prompt), qwen.ask(media, prompt, **SETTINGS)
        assert changed.prompt_token_ids == direct.prompt_token_ids
        torch.testing.assert_close(logprobs(changed), logprobs(direct), atol=1e-5, rtol=0)
    assert not pixels(base.but(wb.occlude(BOX, "black")).but(media=noise(1)))[0, 30:55, 30:80].any()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda r: r.but(0.7), "not an edit"),
        (lambda r: r.but(temprature=1), "Did you mean 'temperature'"),
        (lambda r: r.but(wb.occlude((500, 500, 600, 600))), "outside the picture of 140x112"),
        (lambda r: r.but(wb.occlude(BOX, media=1)), "media=1"),
        (lambda r: r.but(wb.occlude(BOX, frames=1)), "frames=1"),
        (lambda r: wb.occlude((9, 9, 3, 3)), "reversed"),
        (lambda r: wb.occlude(BOX, "plaid"), "fill='plaid'"),
        (lambda r: wb.knockout(), "something to hide"),
        (lambda r: wb.knockout(r.layout.tokens((30, 30, 80, 80))), "four tokens"),
        (lambda r: r.but(wb.knockout(BOX, layers=99)), "layers=99"),
        (lambda r: r.but(wb.knockout(BOX, queries=0)), "never see it"),
        (lambda r: r.but(wb.knockout("giraffe")), "not in the prompt"),
        (lambda r: r.but(wb.ablate(99)), "heads=99"),
        (lambda r: wb.patch("text", "embed"), "give a Result"),
        (lambda r: r.but(wb.patch(r.but(max_pixels=3136), "embed", where="picture")), "the donor has"),
        (lambda r: r.but(wb.patch(r, "embed", tokens=[900, 3])), "no token 900"),
        (lambda r: r.but(wb.steer("embed", torch.ones(3))), r"The vector is \[3\]"),
        (lambda r: wb.hook("pattern", abs), "wb.knockout"),
        (lambda r: wb.hook("embed", lambda x, hook: x), "parameter of a hook 'hook'"),
        (lambda r: r.but(wb.hook("embed", lambda x: x[0])), "return a tensor of shape"),
        (lambda r: r.control, "No region was edited"),
        (lambda r: r.but(wb.occlude((0, 0, 100, 100))).control, "does not fit"),
        (lambda r: wb.occlude((0.1, 0.1, 0.5, 0.5)), "not fractions"),
        (lambda r: r.scan(wb.ablate, layers=[0, 1]), "not a layer"),
        (lambda r: r.scan(wb.occlude), "one thing to vary"),
        (lambda r: r.scan(wb.occlude(BOX), grid=2), "takes a function"),
    ],
)
def test_refusals(base, act, message):
    with pytest.raises(wb.InputError, match=message):
        act(base)


def test_a_scan_over_layers_scores_the_same_answer_under_each_edit(base, expected, layers):
    scan = base.scan(lambda layer: wb.hook("mlp_out", torch.zeros_like, layer=layer), layers=slice(None))
    zeroed = [
        expected(base, one.mlp.register_forward_hook(lambda *call: 0 * call[2])).sum() for one in layers
    ]
    torch.testing.assert_close(scan.logprobs, torch.stack(zeroed), atol=1e-3, rtol=0)
    assert scan.baseline == pytest.approx(base.outputs[0].cumulative_logprob, abs=1e-4)
    assert "<img" in scan._repr_html_()


def test_an_occlusion_scan_finds_the_object(shapes):
    picture, prompt, shape = find_task(1, 224, 224)
    scan = shapes.ask(picture, prompt).scan(wb.occlude, grid=(3, 4))
    assert scan.logprobs.shape == (3, 4)
    assert wb.iou(scan.places[scan.effect.argmin()], shape.xyxy(224, 224)) > 0.1
    assert scan.draw().size == picture.size


@pytest.mark.hub
def test_on_smolvlm_the_circle_carries_its_colour(smolvlm):
    question, circle = "What color is the circle? Answer with one word.", (64, 64, 192, 192)
    red, green = (
        smolvlm.ask(wb.samples.photo(f"shapes_{color}"), question, do_image_splitting=False, max_tokens=1)
        for color in ("red", "green")
    )
    occluded = red.but(wb.occlude(circle))
    assert red.text.strip() == occluded.control.text.strip() == "Red"
    assert occluded.text.strip() != "Red"
    assert red.but(wb.patch(green, "resid_post", layer=8, where=circle)).text.strip() == "Green"
