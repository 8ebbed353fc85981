"""Every spelling of tokens and layers, on every call that takes one."""

import pytest
import torch
from safetensors.torch import load_file

import workbench as wb
from tests.support.cases import texture
from tests.support.families import BUILDERS
from tests.support.scenes import find_task
from workbench.sweep.storage.provenance import describe_capture

PICTURE, _, SHAPE = find_task(1, 224, 224)
WORD = SHAPE.kind
PROMPT = f"Find the {SHAPE.color} {WORD}."
BOX = wb.Box("", (30, 30, 80, 55))


@pytest.fixture(scope="module")
def result(shapes):
    return shapes.ask(PICTURE, PROMPT, max_pixels=224 * 224)


def places_of_word(llm, ids):
    return [n for n, token in enumerate(ids) if llm._runtime.tokenizer.decode([token]).strip() == WORD]


def edited_rows(result, site="embed", **target):
    seen = []
    result.but(
        wb.hook(site, lambda x, tokens: seen.extend(tokens.tolist()), 0, **target),
        ignore_eos=True,
        max_tokens=len(result.tokens) + 1,
    )
    return seen


def captured(llm, *declared):
    return llm.ask(PICTURE, PROMPT, max_pixels=224 * 224, capture=declared).captured


def test_each_spelling_means_the_same_tokens_in_every_call(shapes, result):
    start, end = len(result.prompt_token_ids), len(result.prompt_token_ids) + len(result.tokens)
    [asked], [answered] = (
        places_of_word(shapes, ids) for ids in (result.prompt_token_ids, result.outputs[0].token_ids)
    )
    cases = [
        ([3, start + 1], None, [3, start + 1]),
        (slice(start - 2, start + 2), None, range(start - 2, start + 2)),
        (BOX, None, result.layout.tokens(BOX)),
        ("last", None, [start - 1]),
        ("last", "answer", [end - 1]),
        (WORD, "prompt", [asked]),
        (WORD, "answer", [start + answered]),
        (-1, "prompt", [start - 1]),
        ([0, -2], "answer", [start, end - 2]),
        (slice(-3, None), "prompt", range(start - 3, start)),
        (slice(-3, None), "answer", range(end - 3, end)),
        (None, "prompt", range(start)),
        (None, "answer", range(start, end)),
    ]
    whole = result.activations("resid_post", 0)
    declared = [
        wb.capture("resid_post", 0, tokens, of=of, pool=pool, name=f"{number} {pool}")
        for number, (tokens, of, _) in enumerate(cases)
        for pool in (None, "mean", "max")
    ]
    kept = captured(shapes, *declared)
    for number, (tokens, of, rows) in enumerate(cases):
        rows = list(rows)
        found = [result.activations("resid_post", 0, tokens, of=of)]
        found += [kept[f"{number} {pool}"] for pool in (None, "mean", "max")]
        expected = [whole[rows], whole[rows], whole[rows].mean(0), whole[rows].amax(0)]
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
        assert result.lens(0, tokens, of=of).tokens == rows
        assert edited_rows(result, tokens=tokens, of=of) == rows


def test_without_of_a_finished_run_prefers_its_answer_and_the_others_the_prompt(shapes, result):
    start, whole = len(result.prompt_token_ids), result.activations("resid_post", 0)
    [asked] = places_of_word(shapes, result.prompt_token_ids)
    [answered] = places_of_word(shapes, result.outputs[0].token_ids)
    for tokens, after, before in (-1, len(whole) - 1, start - 1), (WORD, start + answered, asked):
        assert result.lens(0, tokens).tokens == [after]
        found = [result.activations("resid_post", 0, tokens)]
        found += captured(shapes, wb.capture("resid_post", 0, tokens)).values()
        torch.testing.assert_close(found, [whole[[after]], whole[[before]]], atol=1e-3, rtol=0)
        assert edited_rows(result, where=tokens) == [before]


def test_a_repeated_word_is_the_prompts_last(shapes):
    twice = shapes.ask(PICTURE, f"{PROMPT} {PROMPT}", max_tokens=1)
    _, last = places_of_word(shapes, twice.prompt_token_ids)
    assert edited_rows(twice, where=WORD) == [last]


def test_an_edit_of_an_answers_word_stays_put_when_the_answer_changes(shapes, result):
    [answered] = places_of_word(shapes, result.outputs[0].token_ids)
    edited = result.but(wb.knockout(WORD, of="answer"), max_tokens=1).but(max_tokens=2)
    assert edited._run.taps[0].keys.tolist() == [len(result.prompt_token_ids) + answered]
    assert f"where={WORD!r}, of='answer'" in repr(edited)


@pytest.mark.parametrize("site", ["vision.block", "vision.out"])
def test_a_box_works_at_vision_sites(shapes, result, site):
    expected = result.activations(site, 0)[edited_rows(result, site, where=BOX)]
    found = [result.activations(site, 0, BOX), captured(shapes, wb.capture(site, 0, BOX))[site]]
    torch.testing.assert_close(found, [expected, expected], atol=1e-3, rtol=0)


def test_a_capture_finds_a_box_through_a_resampler(tmp_path):
    box = wb.Box("", (0, 0, 100, 112))
    with wb.LLM(BUILDERS["qwen"](tmp_path), device="cpu") as llm:
        result = llm.ask(texture(168, 112), "?", max_tokens=1, capture=wb.capture("embed", tokens=box))
        expected = result.activations("embed")[result.layout.tokens(box)]
        torch.testing.assert_close(result.captured["embed"], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("missing", [{"tokens": "zebra", "of": "answer"}, {"tokens": 900}])
def test_a_capture_that_the_answer_lacks_is_left_out_with_a_warning(shapes, tmp_path, missing):
    declared = [
        wb.capture("embed", out=tmp_path, **missing),
        wb.capture("q", 0, -1, of="answer", out=tmp_path),
    ]
    with pytest.warns(UserWarning, match="'embed' is left out.*(zebra|900)"):
        captured(shapes, *declared)
    [file] = tmp_path.iterdir()
    assert {name: len(tensor) for name, tensor in load_file(file).items()} == {"q": 1}


def test_a_saved_sweep_tells_captures_apart():
    spellings = [("all", None), (-1, None), (-1, "answer"), (WORD, None), (BOX, None), (slice(2), None)]
    saved = [describe_capture(wb.capture("q", 0, tokens, of=of))["tokens"] for tokens, of in spellings]
    assert saved == ["all", [-1], {"answer": [-1]}, WORD, {"box": [30, 30, 80, 55]}, "slice(None, 2, None)"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"of": "anwser"}, "Did you mean 'answer'"),
        ({"tokens": BOX, "of": "answer"}, "not part of the answer"),
        ({"tokens": "answer", "of": "prompt"}, "not part of the prompt"),
        ({"tokens": "Find", "of": "answer"}, "not in the answer"),
        ({"tokens": 200, "of": "prompt"}, "tokens=200"),
    ],
)
def test_reads_and_edits_refuse_alike(result, options, message):
    with pytest.raises(wb.InputError, match=message):
        result.activations("embed", **options)
    with pytest.raises(wb.InputError, match=message):
        edited_rows(result, **options)


def test_attention_takes_a_list_of_tokens(result):
    listed, sliced = (result.attention(tokens, method="raw") for tokens in ([2, 1], slice(1, 3)))
    torch.testing.assert_close(listed.weights, sliced.weights)


@pytest.mark.parametrize(
    "call",
    [
        lambda r, **layer: r.activations("resid_post", tokens=3, **layer).shape,
        lambda r, **layer: r.lens(tokens=3, **layer).layers,
        lambda r, **layer: r.attention(0, method="raw", **layer).weights.shape,
        lambda r, **layer: r.patch_attention((9, 9), **layer).weights.shape,
        lambda r, **layer: r.scan(lambda n: wb.ablate(0, n), token=0, **layer).places,
        lambda r, **layer: wb.capture("q", **layer),
        lambda r, **layer: repr(wb.knockout(BOX, **layer)),
        lambda r, **layer: repr(wb.ablate(0, **layer)),
        lambda r, **layer: repr(wb.patch(r, "q", **layer)),
        lambda r, **layer: repr(wb.steer("q", [1.0], **layer)),
        lambda r, **layer: repr(wb.hook("q", abs, **layer)),
    ],
)
def test_layer_and_layers_are_one_argument(result, call):
    assert call(result, layer=1) == call(result, layers=1) != call(result, layers=[0, 1])
    with pytest.raises(wb.InputError, match="both layer and layers"):
        call(result, layer=1, layers=1)


def test_a_layer_given_by_position_and_by_keyword_is_refused(result):
    with pytest.raises(wb.InputError, match="both layer and layers"):
        result.activations("q", 0, layers=1)


def test_a_capture_steps_back_from_the_end_of_the_answer(shapes):
    backwards = slice(None, None, -2)
    r = shapes.ask(None, "Hi", max_tokens=4, capture=wb.capture("embed", tokens=backwards))
    torch.testing.assert_close(r.captured["embed"], r.activations("embed", tokens=backwards).flip(0))


def test_a_capture_of_a_token_that_cannot_exist_is_refused(shapes):
    with pytest.raises(wb.InputError, match="500"):
        shapes.ask(None, "Hi", max_tokens=3, capture=wb.capture("embed", tokens=[0, 500]))
