import pytest
import torch

import workbench as wb
from tests.support.scenes import find_task

PICTURE, PROMPT, SHAPE = find_task(1, 224, 168)


@pytest.fixture(scope="module")
def found(shapes):
    return shapes.ask(PICTURE, PROMPT, logprobs=50)


def test_a_repeat_does_not_differ(found):
    same = wb.diff(found, found.but())
    assert (same.settings, same.first_token, same.margin, same.first_layer) == ({}, None, None, None)
    assert [overlap for _, _, overlap in same.boxes] == [1]
    assert max(same.layers.values()) < 1e-5


def test_another_repetition_penalty_is_named(found):
    other = found.but(repetition_penalty=3)
    difference = wb.diff(found, other)
    assert difference.settings == {"repetition_penalty": (1, 3)}
    index, (a, b) = difference.first_token, (r.outputs[0].token_ids for r in (found, other))
    assert a[:index] == b[:index] and a[index] != b[index]
    step = found.outputs[0].logprobs[index]
    lead = step[a[index]].logprob - step[b[index]].logprob
    # The model is the same, and the penalty overruled it.
    assert difference.margin == pytest.approx((lead, -lead), abs=1e-4)
    assert difference.first_layer is None


def test_a_shorter_answer_parts_where_it_ends(found):
    difference = wb.diff(found, found.but(max_tokens=3))
    assert (difference.first_token, difference.margin) == (3, None)
    assert "the end" in repr(difference)


@pytest.mark.parametrize(
    ("site", "stage"), [("vision.block", "vision block 1"), ("mlp_act", "decoder layer 1")]
)
def test_an_edit_is_located(found, site, stage):
    edited = found.but(wb.hook(site, lambda x: 1.01 * x, layer=1), max_tokens=40)
    difference = wb.diff(found, edited)
    assert difference.first_layer == stage
    assert difference.settings["edits"] == ([], [f"hook('{site}', <lambda>, layer=1)"])


def test_edits_of_one_kind_are_told_apart(found):
    vector = torch.arange(128.0) / 128
    steers = (wb.steer("embed", v, scale=s) for v, s in ((vector, 1), (vector, -1), (vector.flip(0), 1)))
    hooks = wb.hook("embed", lambda x: 2 * x), wb.hook("embed", lambda x: 3 * x)
    ahead, back, aside, twice, thrice = (found.but(edit, max_tokens=1) for edit in (*steers, *hooks))
    assert wb.diff(ahead, back).settings.keys() == wb.diff(ahead, aside).settings.keys() == {"edits"}
    assert wb.diff(twice, thrice).settings.keys() == {"hooks"}
    assert wb.diff(twice, twice.but()).settings == {}


def test_layer_errors_are_those_of_the_activations(found):
    other = found.but(wb.occlude((0, 0, 30, 30)))
    difference = wb.diff(found, other)
    shared = len(found.prompt_token_ids) + (difference.first_token or len(found.tokens) - 1)
    a, b = (r.activations("resid_post", layer=2)[:shared] for r in (found, other))
    worst = (torch.linalg.vector_norm(a - b, dim=1) / torch.linalg.vector_norm(a, dim=1)).max()
    assert difference.layers["decoder layer 2"] == pytest.approx(float(worst), rel=1e-3)
    assert difference.settings.keys() == {"pixels", "edits"}


def test_boxes_at_two_sizes_are_paired(found):
    other = found.but(max_pixels=20 * 28 * 28)
    difference = wb.diff(found, other)
    assert difference.boxes == [(found.boxes[0], other.boxes[0], wb.iou(found.boxes[0], other.boxes[0]))]
    assert difference.settings["tokens"][0] == 48
    assert "decoder layer 0" in difference.layers and "vision block 0" not in difference.layers
    assert difference.draw().size == PICTURE.size


def test_across_dtypes_and_kernels_and_after_closing(found):
    with wb.LLM("shapes", device="cpu", dtype="bfloat16", kernels="reference") as llm:
        other = llm.ask(PICTURE, PROMPT, logprobs=50)
        difference = wb.diff(found, other)
        assert 1e-4 < difference.layers["logits"] < 0.1
        assert difference.first_layer is None
    assert difference.settings["dtype"] == ("float32", "bfloat16")
    assert "bfloat16" in wb.diff(found, other)._repr_html_()


def test_across_models_and_text_stays_text(found, qwen):
    difference = wb.diff(found, qwen.ask(None, "<script>", max_tokens=2))
    assert (difference.first_token, difference.layers) == (0, {})
    assert difference.boxes == [(found.boxes[0], None, 0)]
    assert "&lt;script&gt;" in difference._repr_html_()
    with pytest.raises(wb.InputError, match="second argument is a str"):
        wb.diff(found, "text")
