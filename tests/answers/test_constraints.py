"""Constrained answers are judged by re and pydantic, and their tokens by transformers."""

import re
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

import workbench as wb
from tests.support.families import BUILDERS
from workbench.engine.constraint import Constraint, ConstraintState
from workbench.engine.runner import Runner
from workbench.grammar import grammar_of


class Thing(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    name: str = Field(max_length=6)
    colour: Literal["red", "grün"]
    box: list[int] = Field(max_length=0)
    count: int = Field(ge=0, le=20)


CHOICES = ["yes", "yes, it is", "no", "猫", "e\u0301", 'a"b\\', "<|im_end|>", "a.*"]
PATTERN = r"[a-z ]{3,8}-[0-9]{2}"
ASKED = [{"role": "user", "content": "What is it?"}]


def batch(**more):
    forms = {"choice": CHOICES}, {"regex": PATTERN}, {"json": Thing}, None
    settings = {"temperature": 2, "seed": 3, "n": 6, "max_tokens": 120} | more
    return [wb.SamplingParams(structured_outputs=form, **settings) for form in forms]


def texts(llm, params):
    return [[one.text for one in r.outputs] for r in llm.chat([ASKED] * len(params), params)]


@pytest.mark.parametrize("family", BUILDERS)
def test_every_answer_is_valid_in_every_family_and_neighbours_are_free(family, tmp_path):
    with wb.LLM(BUILDERS[family](tmp_path), device="cpu") as llm:
        chosen, matched, things, free = texts(llm, batch())
        assert [free] == texts(llm, batch()[3:])
        for choice in CHOICES:
            assert llm.ask(None, "a", choices=[choice]).text == choice
    assert set(chosen) <= set(CHOICES) and len(set(chosen)) > 1
    assert all(re.fullmatch(PATTERN, text) for text in matched)
    assert all(Thing.model_validate_json(text) for text in things)


def test_overlap_preemption_and_a_fault_change_nothing(qwen, qwen_folder, monkeypatch):
    expected, choose, calls = texts(qwen, batch(n=3)), Runner.choose, iter(range(10**6))

    def failing(*args):
        summaries = choose(*args)
        if next(calls) == 5:
            raise RuntimeError("out of memory")
        return summaries

    monkeypatch.setattr(Runner, "choose", failing)
    with wb.LLM(qwen_folder, device="cpu", max_model_len=256, kv_cache_memory_bytes=400_000) as llm:
        llm._runtime.engine.call(lambda runner: setattr(runner, "overlaps", True))
        assert texts(llm, batch(n=3)) == expected
        assert llm._runtime.engine.stats().preemptions


def test_logprobs_are_raw_and_verify_agrees(qwen, picture):
    r = qwen.ask(picture, "What?", regex=PATTERN, max_pixels=56 * 56, logprobs=0)
    free = r.but(regex=None, max_tokens=1, logprobs=-1)
    first = r.outputs[0].token_ids[0]
    assert first != free.outputs[0].token_ids[0]
    assert r.outputs[0].logprobs[0][first].logprob == pytest.approx(
        free.outputs[0].logprobs[0][first].logprob, abs=1e-4
    )
    assert r.verify().ok
    assert r.but(choices=["b"]).text == "b"


def test_a_stream_gives_the_same_text(qwen):
    params = batch(n=1)[2]
    assert [["".join(qwen.stream(ASKED, params))]] == texts(qwen, [params])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"choices": "yes"}, "list of non-empty strings"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": r"[^\s\S]"}, "cannot follow"),
        ({"json_schema": {"type": "thing"}}, "Invalid type"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"name": "string"}}, 'no "type"'),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"regex": "a", "choices": ["a"]}, "give one"),
        ({"regex": "a", "stop": "a"}, "could break"),
        ({"structured_outputs": {"choices": ["a"]}}, "choice"),
        ({"thinking": False}, "no enable_thinking switch"),
    ],
)
def test_a_bad_setting_is_refused_before_any_compute(qwen, settings, message):
    steps = qwen._runtime.engine.stats().steps
    with pytest.raises(wb.InputError, match=message):
        qwen.ask(None, "a", **settings)
    assert qwen._runtime.engine.stats().steps == steps


def test_the_constraint_begins_after_the_reasoning(thinker, closing):
    for seed in range(4):
        r = thinker.ask(None, "a", choices=CHOICES, **closing | {"seed": seed})
        assert r.final_text in CHOICES and r.text.split("</think>")[1].lstrip("\n") == r.final_text
    assert r.reasoning and r.verify().ok
    assert r.but(thinking=False).text in CHOICES


def test_a_tag_of_several_tokens_ends_the_reasoning(qwen):
    runtime = qwen._runtime
    state = ConstraintState(Constraint.compile(grammar_of({"choice": ["q"]}), runtime.vocabulary, True))
    for token in runtime.tokenizer.encode("so</think>\n\n"):
        assert not state.forbidden()[token] and state.forbidden()[runtime.vocabulary.stops].all()
        state.advance(token)
    assert (~state.forbidden()).nonzero()[0].tolist() == runtime.tokenizer.encode("q")
