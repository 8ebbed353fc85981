"""The sampling ops on a card: Triton's, and the reference that would stand in for them."""

import pytest
import torch

from tests.kernels.sampling_cases import CASES, compare, normal
from workbench_kernels import reference_sampling, select_ops

pytestmark = pytest.mark.gpu
CARD = torch.device("cuda", 0)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("kernels", ["triton", "reference"])
def test_sampling(kernels, name):
    ops = select_ops(CARD, torch.float16, kernels, self_check=False)
    assert ops.choices["draw"].backend == kernels
    CASES[name](ops, CARD, reference_sampling.philox_noise)


def test_a_batch_at_a_real_vocabulary():
    ops, size = select_ops(CARD, torch.float16, "triton", self_check=False), 151_936
    settings = [(0, 0, size, 1), (1, 0, size, 1), (0.7, 0, size, 0.9), (0.7, 0, 20, 0.8)] * 16
    compare(ops, CARD, reference_sampling.philox_noise, 3 * normal(64, size), settings)
