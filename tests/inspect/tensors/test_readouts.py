"""The logit lens, forced scores and confidence, against transformers on the shapes model."""

import json
import pickle

import pytest
import torch
from PIL import Image

from tests.support.cases import user
from tests.support.eager import eager_oracle, eager_pass
from tests.support.scenes import find_task
from workbench import InputError, samples

PICTURE, PROMPT, SHAPE = find_task(2)


@pytest.fixture(scope="module")
def oracle():
    return eager_oracle(samples.shapes_model())


@pytest.fixture(scope="module")
def result(shapes):
    return shapes.ask(PICTURE, PROMPT)


def forward(oracle, answer_ids, picture=PICTURE, prompt=PROMPT):
    messages = [user({"type": "image", "image": picture, "max_pixels": 50176}, prompt)]
    return eager_pass(oracle, messages, answer_ids)


@torch.no_grad()
def test_the_lens_reads_a_layer_through_the_final_norm_and_head(result, oracle):
    ids, start = result.outputs[0].token_ids, len(result.prompt_token_ids)
    output, batch = forward(oracle, ids)
    norm, tokenizer = oracle.model.model.language_model.norm, oracle.processor.tokenizer
    logprobs = oracle.model.lm_head(norm(output.hidden_states[-2][0])).log_softmax(-1)

    text = result.lens()
    best = logprobs[start - 1 : -1].topk(5)
    torch.testing.assert_close(text.top_logprobs[-2], best.values, atol=1e-3, rtol=0)
    assert torch.equal(text.top_ids[-2], best.indices)
    assert text.words[-1] == result.tokens
    assert text.logprobs[-1].sum() == pytest.approx(result.outputs[0].cumulative_logprob, abs=1e-3)
    assert "&lt;|box_start|&gt;" in text._repr_html_()

    cells = logprobs[batch["mm_token_type_ids"][0] == 1].exp().view(1, 6, 9, -1)
    spellings = [one for one in map(tokenizer.encode, ["red", " red", "Red", " Red"]) if len(one) == 1]
    of_word, of_top = result.lens(layer=-2, word="red"), result.lens(layer=-2)
    torch.testing.assert_close(of_word.grid, cells[..., spellings].sum((-1, -2)), atol=1e-4, rtol=0)
    torch.testing.assert_close(of_top.grid, cells.amax(-1), atol=1e-4, rtol=0)
    assert of_word.draw().size == PICTURE.size and "<img" in of_top._repr_html_()
    assert result.lens(0, [-1]).logprobs.isnan().all()
    with pytest.raises(InputError, match="tokens='picture'"):
        text.draw()


def test_scores_and_their_blank_baseline(shapes, oracle):
    prompt = f"What color is the {SHAPE.kind}?"
    result = shapes.ask(PICTURE, prompt)
    scores = result.score(["red", "green", "blue", "black", "<|box_start|>(1,2)"])
    assert max(scores, key=scores.get) == SHAPE.color
    for table, picture in (scores, PICTURE), (scores.blank, Image.new("RGB", PICTURE.size, "white")):
        for answer in "blue", "<|box_start|>(1,2)":
            ids = oracle.processor.tokenizer.encode(answer)
            logprobs = forward(oracle, ids, picture, prompt)[0].logits[0, -len(ids) - 1 : -1].log_softmax(-1)
            assert table[answer] == pytest.approx(float(logprobs[range(len(ids)), ids].sum()), abs=2e-3)
    assert json.loads(json.dumps(scores)) == pickle.loads(pickle.dumps(scores)) == scores
    assert "blank picture" in scores._repr_html_()


@pytest.mark.parametrize("answers", [[], [""], [3], None, ["red " * 40_000]])
def test_what_cannot_be_scored_is_refused(result, answers):
    with pytest.raises(InputError):
        result.score(answers)


def test_confidence_gives_the_runner_up_at_each_digit(result, oracle):
    ids = result.outputs[0].token_ids
    best = forward(oracle, ids)[0].logits[0, -len(ids) - 1 : -1].softmax(-1).topk(2)
    sure = result.confidence()
    torch.testing.assert_close(sure.logprobs.exp(), best.values[:, 0], atol=1e-4, rtol=0)
    [box] = sure.boxes
    assert [digit.text for digit in box.digits] == [token for token in result.tokens if token.isdigit()]
    for digit in box.digits:
        assert digit.runner_up == oracle.processor.tokenizer.decode(best.indices[digit.index, 1])
        assert digit.runner_up_probability == pytest.approx(float(best.values[digit.index, 1]), abs=1e-4)
    assert "Runner-up" in sure._repr_html_()


def test_a_sampled_tokens_runner_up_may_be_the_favourite(shapes):
    tokens = shapes.ask(PICTURE, PROMPT, temperature=20, seed=0, max_tokens=4).confidence().tokens
    assert any(choice.runner_up_probability > choice.probability for choice in tokens)
