"""Whole answers on a card: pictures, graphs, sampling, stops and taps, against plain torch on the CPU."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests.support.agreement import GREEDY
from tests.support.cases import texture
from tests.support.scenes import find_task
from workbench import LLM, SamplingParams

pytestmark = pytest.mark.gpu

PICTURE, QUESTION, SHORT = texture(300, 200), "What is this?", {"max_tokens": 6, "ignore_eos": True}
PROMPTS = [{"prompt_token_ids": list(range(start, start + 5 + 3 * start))} for start in range(9)]


@pytest.fixture(scope="module")
def card(qwen_folder, device):
    with LLM(qwen_folder, device=device, dtype="float32") as llm:
        yield llm


def answers(llm, prompts, params):
    return [list(result.outputs[0].token_ids) for result in llm.generate(prompts, params, use_tqdm=False)]


def assert_same_answer(got, wanted):
    got, wanted = got.outputs[0], wanted.outputs[0]
    assert (got.token_ids, got.finish_reason) == (wanted.token_ids, wanted.finish_reason)
    assert got.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-3)


def test_an_answer_about_a_picture_and_its_map_equal_the_cpus(card, qwen):
    got, wanted = (llm.ask(PICTURE, QUESTION, **SHORT) for llm in (card, qwen))
    assert_same_answer(got, wanted)
    torch.testing.assert_close(got.attention(2).weights, wanted.attention(2).weights, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_gives_the_same_box_with_graphs_and_without(device, dtype):
    picture, prompt, shape = find_task(3)
    boxes = []
    for eager in False, True:
        with LLM("shapes", device=device, dtype=dtype, enforce_eager=eager) as llm:
            boxes += llm.ask(picture, prompt).boxes
            assert eager or device == "cpu" or "CUDA graphs: on" in llm.explain()
    replayed, stepped = boxes
    assert wb.iou(replayed, shape.xyxy(*picture.size)) > 0.8
    assert wb.iou(replayed, stepped) > 0.95


def test_a_batch_of_unequal_answers_equals_the_cpus(card, qwen):
    params = [replace(GREEDY, max_tokens=1 + 4 * row) for row in range(len(PROMPTS))]
    for got, wanted in zip(card.generate(PROMPTS, params), qwen.generate(PROMPTS, params), strict=True):
        assert_same_answer(got, wanted)


def test_pictures_of_several_sizes_in_one_step_equal_the_cpus(card, qwen):
    text = "<|vision_start|><|image_pad|><|vision_end|>"
    pictures = [texture(84 + 56 * seed, 196 - 28 * seed, seed) for seed in range(4)]
    prompts = [{"prompt": text, "multi_modal_data": {"image": picture}} for picture in pictures]
    for got, wanted in zip(card.generate(prompts, GREEDY), qwen.generate(prompts, GREEDY), strict=True):
        assert_same_answer(got, wanted)


def test_a_stop_token_ends_its_own_answer_exactly(card, qwen):
    long = replace(GREEDY, max_tokens=12)
    whole = answers(qwen, PROMPTS, long)
    stops = [tokens[row] for row, tokens in enumerate(whole)]
    got = answers(card, PROMPTS, [replace(long, stop_token_ids=[stop]) for stop in stops])
    assert got == [tokens[: tokens.index(stop) + 1] for tokens, stop in zip(whole, stops)]


def test_a_stop_string_cuts_the_text(device):
    picture, prompt, _ = find_task(3)
    with LLM("shapes", device=device) as llm:
        whole, cut = llm.ask(picture, prompt), llm.ask(picture, prompt, stop=",")
    assert "," in whole.text and cut.text == whole.text.partition(",")[0]
    assert cut.outputs[0].finish_reason == "stop"


def test_penalties_and_biases_equal_the_cpus(card, qwen):
    settings = [
        {"repetition_penalty": 1.5},
        {"presence_penalty": 1.0, "frequency_penalty": 0.5},
        {"logit_bias": {7: 100}},
        {},
    ]
    params = [replace(GREEDY, max_tokens=16, **setting) for setting in settings]
    assert answers(card, PROMPTS[:4], params) == answers(qwen, PROMPTS[:4], params)


def test_a_seeded_answer_does_not_depend_on_its_neighbours(card):
    base = SamplingParams(temperature=1.5, top_p=0.9, repetition_penalty=1.1, max_tokens=10, ignore_eos=True)
    params = [replace(base, seed=row, top_k=20 * (row % 2)) for row in range(len(PROMPTS))]
    together = answers(card, PROMPTS, params)
    assert [answers(card, [prompt], one)[0] for prompt, one in zip(PROMPTS[:3], params)] == together[:3]
    assert answers(card, PROMPTS, [replace(one, seed=99) for one in params]) != together


@pytest.mark.parametrize("rule", ["top_p", "top_k", "min_p"])
def test_samples_follow_the_cpus_probabilities(card, qwen, rule):
    table = qwen.generate(PROMPTS[0], replace(GREEDY, max_tokens=1))[0].outputs[0].logprobs[0]
    tokens = sorted(table, key=lambda token: -table[token].logprob)[:5]
    chances = torch.tensor([table[token].logprob for token in tokens]).exp()
    # Each rule keeps the four likeliest tokens.
    limits = {
        "top_k": 4,
        "top_p": float(chances[:3].sum() + chances[3] / 2),
        "min_p": float(chances[3:].mean() / chances[0]),
    }
    draws = 512
    params = SamplingParams(n=draws, seed=0, max_tokens=1, ignore_eos=True, **{rule: limits[rule]})
    counts = Counter(output.token_ids[0] for output in card.generate(PROMPTS[0], params)[0].outputs)
    assert set(counts) <= set(tokens[:4])
    for token, chance in zip(tokens, (chances[:4] / chances[:4].sum()).tolist()):
        deviation = (draws * chance * (1 - chance)) ** 0.5
        assert abs(counts[token] - draws * chance) < 4.5 * deviation


@pytest.mark.parametrize("tokens", ["answer", "picture"])
def test_a_capture_equals_the_cpus_and_changes_nothing(card, qwen, tokens):
    capture = wb.capture("resid_post", 1, tokens, name="kept")
    got, wanted = (llm.ask(PICTURE, QUESTION, capture=capture, **SHORT) for llm in (card, qwen))
    torch.testing.assert_close(got.captured["kept"], wanted.captured["kept"], atol=1e-3, rtol=1e-3)
    assert_same_answer(got, card.ask(PICTURE, QUESTION, **SHORT))


def test_edits_have_the_cpus_effect(card, qwen):
    ours, theirs = (llm.ask(PICTURE, QUESTION, **SHORT) for llm in (card, qwen))
    for edit in wb.knockout("picture"), wb.ablate(0, 1), wb.hook("mlp_out", lambda x: -x, 0):
        edited = ours.but(edit)
        assert_same_answer(edited, theirs.but(edit))
        assert abs(edited.outputs[0].cumulative_logprob - ours.outputs[0].cumulative_logprob) > 1e-3
