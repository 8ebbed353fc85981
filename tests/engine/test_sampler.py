"""The sampler against transformers' logits processors, the frequencies that they imply, and its release."""

from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.engine import released_sampler
from workbench import SamplingParams
from workbench.engine import sampler as sampler_module
from workbench.engine.request import Request, Scored
from workbench.engine.sampler import Sampler, summarise
from workbench.prompt import Prompt
from workbench_kernels import Draws, reference_sampling, select_ops

CPU = torch.device("cpu")
PROMPT = Prompt((3, 5, 5), np.zeros((3, 3), np.int64), 3)
MIXED = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.5, "logit_bias": {4: 3.0}},
    {},
    {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},
    {"top_k": 300, "min_p": 0.05, "frequency_penalty": -1.0},
    {"top_k": 1, "logit_bias": {1: 100.0}, "min_tokens": 7},
    {"logit_bias": {1: 100.0}, "min_tokens": 3},
]


@pytest.fixture(params=["reference", "auto"])
def ops(request):
    return select_ops(CPU, torch.float32, request.param, self_check=False)


def job(seed=0, answered=(), **settings):
    """All that the sampler may read of a job."""
    request = Request(PROMPT, SamplingParams(**settings), 10, frozenset({1}), seed, sample=seed % 3)
    made = SimpleNamespace(
        request=request, token_ids=[3, 5, 5], num_given=3, sampled=[], bad_words=(), constraint=None
    )
    for token in answered:
        append(made, token)
    return made


def append(job, token):
    job.token_ids.append(token)
    job.sampled.append(Scored(token, 0.0, 1))


def admitted(ops, vocabulary, jobs, device=CPU):
    sampler = Sampler(ops, vocabulary, device)
    for slot, job in enumerate(jobs):
        sampler.admit(slot, job)
    return sampler


def sample(ops, logits, jobs):
    return admitted(ops, logits.shape[1], jobs).sample(logits, np.arange(len(jobs)))


def logits(rows, vocabulary, spread=2.0, seed=0):
    return spread * torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(seed))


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
def test_draws_follow_the_truncated_distribution(ops, settings, warpers):
    row, draws = logits(1, 12, 1.0), 4000
    expected = hf.LogitsProcessorList(warpers)(None, row.clone()).softmax(-1)[0]
    chosen = sample(ops, row.repeat(draws, 1), [job(seed, **settings) for seed in range(draws)])
    seen = chosen.bincount(minlength=12) / draws
    assert not seen[expected == 0].any()
    assert ((seen - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


@pytest.mark.parametrize("spread", [0.5, 6.0])
def test_top_p_keeps_the_same_tokens_in_a_large_vocabulary(spread):
    rows, ks, ps = logits(4, 20_000, spread), [20_000, 20_000, 700, 20_000], [0.5, 0.001, 0.9, 1.0]
    table = np.array([(1, 0, k, p) for k, p in zip(ks, ps)], np.float32)
    kept = reference_sampling.kept_probabilities(rows, Draws(torch.from_numpy(table), table)) > 0
    for row, mask, k, p in zip(rows, kept, ks, ps):
        warped = hf.TopPLogitsWarper(p)(None, hf.TopKLogitsWarper(k)(None, row[None].double()))
        assert torch.equal(mask, warped[0].isfinite())


def test_penalties_and_bias(ops):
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
    watched = mock.Mock(wraps=ops)
    sample(watched, rows, jobs)
    torch.testing.assert_close(watched.draw.call_args.args[0], expected)
    assert torch.equal(rows, logits(3, 12))


@pytest.mark.parametrize(("vocabulary", "steps"), [(13, 150), (1301, 60), (151_936, 2)])
def test_seeded_tokens_are_those_of_the_release(ops, vocabulary, steps):
    """Jobs sit out steps, move to other slots as after a preemption, and give way to new ones."""
    jobs = [job(seed - 2**40, **settings) for seed, settings in enumerate(MIXED)]
    sampler, slots, rng = admitted(ops, vocabulary, jobs), np.arange(8), np.random.default_rng(0)
    for step in range(steps):
        if step % 10 == 9:
            first, second, third = rng.permutation(8)[:3].tolist()
            jobs[first], jobs[second] = jobs[second], jobs[first]
            jobs[third] = job(step, **MIXED[rng.integers(8)])
            for slot in first, second, third:
                sampler.admit(slot, jobs[slot])
        if step % 7 == 6:
            slots = rng.permutation(8)[: rng.integers(3, 9)]
        rows, running = logits(len(slots), vocabulary, seed=step), [jobs[slot] for slot in slots]
        expected = released_sampler.sample(rows, running).tolist()
        assert sampler.sample(rows, slots).tolist() == expected
        for each, token in zip(running, expected):
            append(each, token)


def test_a_draw_does_not_depend_on_its_neighbours(ops):
    rows, jobs = logits(8, 5000, 1.0), [job(seed, **settings) for seed, settings in enumerate(MIXED)]
    alone = [int(sample(ops, rows[i : i + 1], [jobs[i]])) for i in range(8)]
    assert sample(ops, rows, jobs).tolist() == alone
    assert alone[0] == rows[0].argmax()


def test_a_card_s_seeds_go_on_across_batches_and_preemption():
    seeds = []
    ops = SimpleNamespace(draw=lambda logits, draws, given: seeds.append(given.tolist()))
    with mock.patch.object(sampler_module, "upload", lambda values, *_: torch.tensor(values)):
        sampler = admitted(ops, 12, [job(1), job(2)], torch.device("meta"))
        for slots in [0, 1], [0, 1], [1]:
            sampler.sample(None, np.array(slots))
        sampler.admit(2, job(1, answered=[4, 4]))
        sampler.sample(None, np.array([1, 2]))
    a, b = seeds[0]
    assert seeds == [[a, b], [a + 1, b + 1], [b + 2], [b + 3, a + 2]] and abs(a - b) > 2**32


def test_nan_logits_give_a_valid_id_and_a_nan_logprob(ops):
    rows = logits(8, 40)
    rows[::2], rows[1::2, 9] = torch.nan, torch.nan
    for order in MIXED, MIXED[::-1]:
        summary = summarise(rows, sample(ops, rows, [job(**settings) for settings in order]), 0, ops)
        assert ((summary[:, 0] >= 0) & (summary[:, 0] < 40)).all() and summary[:, 1].isnan().all()


@pytest.mark.parametrize("device", ["cuda", "meta"])
def test_a_device_is_never_read_and_a_steady_batch_uploads_nothing(device):
    ops, device = select_ops(CPU, torch.float32, "reference"), torch.device(device)
    jobs = [job(answered=[2], **settings) for settings in MIXED]
    fake = FakeTensorMode(allow_non_fake_inputs=True) if device.type == "cuda" else nullcontext()
    with fake, mock.patch("torch.cuda.is_initialized", return_value=False):
        sampler, rows = admitted(ops, 1001, jobs, device), torch.empty(8, 1001, device=device)
        sampler.sample(rows, np.arange(8))
        with mock.patch.object(sampler_module, "upload", side_effect=AssertionError):
            chosen = sampler.sample(rows, np.arange(8))
    assert (chosen.device.type, chosen.shape, chosen.dtype) == (device.type, (8,), torch.int64)
