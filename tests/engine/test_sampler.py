"""The sampler against transformers' logits processors, and against the frequencies that they imply."""

import numpy as np
import pytest
import torch
import transformers as hf

from workbench import SamplingParams
from workbench.engine.job import Job
from workbench.engine.request import Request
from workbench.engine.sampler import _least_kept, _penalise, sample
from workbench.prompt import Prompt

PROMPT = Prompt((3, 5, 5), np.zeros((3, 3), np.int64), 3)


def job(seed=0, answered=(), **settings):
    made = Job(Request(PROMPT, SamplingParams(**settings), 10, frozenset({1}), seed), tokenizer=None)
    made.counts.update(answered)
    made.sampled += answered
    return made


def logits(rows, vocabulary, spread=2.0):
    return spread * torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({"temperature": 1.0}, []),
        ({"temperature": 0.5}, [hf.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [hf.TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [hf.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.2}, [hf.MinPLogitsWarper(0.2)]),
        (
            {"temperature": 2.0, "top_k": 6, "top_p": 0.8},
            [hf.TemperatureLogitsWarper(2.0), hf.TopKLogitsWarper(6), hf.TopPLogitsWarper(0.8)],
        ),
    ],
)
def test_draws_follow_the_truncated_distribution(settings, warpers):
    row, draws = logits(1, 12, 1.0), 4000
    expected = hf.LogitsProcessorList(warpers)(None, row.clone()).softmax(-1)[0]
    chosen = sample(row.repeat(draws, 1), [job(seed, **settings) for seed in range(draws)])
    seen = chosen.bincount(minlength=12) / draws
    assert not seen[expected == 0].any()
    assert ((seen - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


@pytest.mark.parametrize("spread", [0.5, 6.0])
def test_top_p_keeps_the_same_tokens_in_a_large_vocabulary(spread):
    rows, ks, ps = logits(4, 20_000, spread), [20_000, 20_000, 700, 20_000], [0.5, 0.001, 0.9, 1.0]
    probs = rows.softmax(-1)
    kept = probs >= _least_kept(probs, torch.tensor(ks)[:, None], torch.tensor(ps)[:, None], 700)
    for row, mask, k, p in zip(rows, kept, ks, ps):
        warped = hf.TopPLogitsWarper(p)(None, hf.TopKLogitsWarper(k)(None, row[None].double()))
        assert torch.equal(mask, warped[0].isfinite())


def test_penalties_and_bias():
    rows = logits(3, 12)
    jobs = [
        job(answered=[7, 7, 2], repetition_penalty=1.3),
        job(answered=[7, 7, 2], frequency_penalty=0.5, presence_penalty=0.25),
        job(logit_bias={4: 2.0}, min_tokens=1),
    ]
    expected = rows.clone()
    expected[:1] = hf.RepetitionPenaltyLogitsProcessor(1.3)(
        torch.tensor([[3, 5, 5, 7, 7, 2]]), rows[:1].clone()
    )
    expected[1, 7] -= 1.25
    expected[1, 2] -= 0.75
    expected[2, 4] += 2
    expected[2, 1] = -torch.inf
    torch.testing.assert_close(_penalise(rows, jobs), expected)
    assert torch.equal(rows, logits(3, 12))


def test_a_draw_does_not_depend_on_its_neighbours():
    rows = logits(3, 5000, 1.0)
    jobs = [job(1, top_p=0.9), job(2, temperature=0), job(3, top_k=2000, min_p=0.01)]
    alone = [int(sample(rows[i : i + 1], [jobs[i]])) for i in range(3)]
    assert sample(rows, jobs).tolist() == alone
    assert alone[1] == rows[1].argmax()
