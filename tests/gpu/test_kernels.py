"""Every Triton kernel against the reference."""

import pytest
import torch

from tests.kernels.triton_cases import CASES, run_case, wants_invariance
from workbench_kernels import select_ops
from workbench_kernels.contract import EXTRA_OPS, OP_NAMES

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")
DTYPES = ["bfloat16", "float16", "float32"]
TRITON_OPS = set(OP_NAMES) - {"linear", "varlen_attention", "gelu", "log_softmax"}


def served_by(ops, backend):
    return {name for name, choice in ops.choices.items() if choice.backend == backend}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_kernel_survives_the_self_check_on_a_card(dtype):
    from workbench_kernels.triton import offer

    assert (
        served_by(select_ops(CUDA, dtype, extra_ops=EXTRA_OPS), "triton")
        == offer(CUDA, dtype).keys()
        >= TRITON_OPS
    )


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", DTYPES)
def test_on_a_card(dtype, name, device):
    # With no self-check, the reference cannot stand in for a faulty kernel.
    device, dtype = torch.device(device), getattr(torch, dtype)
    kernels = "triton" if device.type == "cuda" else "reference"
    ops = select_ops(device, dtype, kernels, self_check=False, batch_invariant=wants_invariance(name))
    run_case(name, ops, device, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_on_a_card_that_is_not_the_current_one(dtype):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    device, dtype = torch.device("cuda", 1), getattr(torch, dtype)
    run_case("self_check_passes", select_ops(device, dtype, "triton", self_check=False), device, dtype)
    assert torch.cuda.current_device() == 0
