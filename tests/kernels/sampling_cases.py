"""Cases for any back end's sampling ops. As a script, it runs Triton's in the interpreter, under watch."""

import json
import traceback
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from workbench_kernels import Draws, reference, reference_sampling
from workbench_kernels.selfcheck import Samples, on_cpu

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def drawn(ops, device, logits, settings):
    """Row n has seed 7 * 2**40 + n, which fills both words of a key."""
    table = np.array(settings, np.float32)
    seeds = 7 * 2**40 + torch.arange(len(table))
    draws = Draws(torch.from_numpy(table), table)
    chosen = ops.draw(logits.to(device), replace(draws, settings=draws.settings.to(device)), seeds.to(device))
    return chosen.cpu(), draws, seeds


def compare(ops, device, noise, logits, settings):
    chosen, draws, seeds = drawn(ops, device, logits, settings)
    assert chosen.tolist() == reference_sampling.race(logits, draws, noise(seeds, logits.shape[1])).tolist()


def normal(rows, vocabulary):
    return torch.randn(rows, vocabulary, generator=torch.Generator().manual_seed(0))


@case
def penalties(ops, device, noise):
    for vocabulary in 5, 2051:
        arguments = Samples(device, torch.float32).penalise(vocabulary)
        got = ops.penalise(*arguments)
        torch.testing.assert_close(
            got.cpu(), reference.penalise(*(on_cpu(a, torch.float32) for a in arguments))
        )
        assert torch.equal(got[1], arguments[0][1])  # the row with no penalty


@case
def every_setting_at_odd_sizes(ops, device, noise):
    for vocabulary in 7, 1031:
        logits, draws, _ = Samples(torch.device("cpu"), torch.float32).draw(vocabulary)
        compare(ops, device, noise, logits, draws.host_settings)


@case
def a_real_vocabulary(ops, device, noise):
    compare(ops, device, noise, 3 * normal(1, 151_936), [(0.7, 0, 20, 0.8)])


@case
def the_likeliest_tokens_share_a_lane(ops, device, noise):
    logits = normal(4, 9000)
    logits[:, 5::4096] += 6
    logits[:, 9::4096] += 6
    compare(
        ops, device, noise, logits, [(50, 0, 4, 1), (50, 0, 5, 0.5), (50, 0, 8999, 0.01), (1, 0, 5000, 1)]
    )


@case
def ties_stay_together_but_only_k_count_towards_top_p(ops, device, noise):
    logits = torch.tensor([0.0, 1, 0, 0, -1, 0, 0]).repeat(8, 1)
    chosen, _, _ = drawn(ops, device, logits, [(1, 0, 2, 0.7)] * 8)  # e / (e + 1) is 0.73
    assert chosen.tolist() == [1] * 8
    compare(ops, device, noise, logits, [(1, 0, 2, 0.75)] * 8)
    compare(ops, device, noise, torch.zeros(2, 50), [(0, 0, 50, 1), (1, 0, 3, 0.1)])


@case
def fewer_tokens_are_left_than_k(ops, device, noise):
    logits = normal(4, 300)
    logits[:2, 3:] = -torch.inf
    settings = [(1, 0, 9, 1), (1, 0, 9, 0.9), (1, 0.7, 200, 0.9), (1e-5, 0, 9, 1e-45)]
    compare(ops, device, noise, logits, settings)


@case
def logits_that_are_not_finite_give_an_id_in_the_vocabulary(ops, device, noise):
    logits = normal(4, 37)
    logits[0], logits[1, 20], logits[2], logits[3, 30] = torch.nan, torch.nan, -torch.inf, torch.inf
    for settings in (0, 0, 37, 1), (1, 0, 37, 0.5), (1, 0.1, 3, 0.5):
        chosen, _, _ = drawn(ops, device, logits, [settings] * 4)
        assert ((chosen >= 0) & (chosen < 37)).all()


def main():
    from tests.kernels.triton_interpreter import watched_run
    from workbench_kernels.triton import launch, sampling

    failures = dict.fromkeys(CASES)
    for name, function in CASES.items():
        try:
            with mock.patch.object(launch, "run", watched_run):
                function(sampling, torch.device("cpu"), reference_sampling.philox_noise)
        except Exception:
            failures[name] = traceback.format_exc()
    print(json.dumps(failures))


if __name__ == "__main__":
    main()
