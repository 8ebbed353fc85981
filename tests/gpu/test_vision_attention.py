"""The kernels for vision attention against the reference."""

from types import SimpleNamespace

import pytest
import torch

from tests.kernels.triton_cases import TOWERS, assert_matches
from workbench_kernels import flash, reference
from workbench_kernels.selfcheck import Samples

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("geometry", [*TOWERS, (4, 4, 20)])
@pytest.mark.parametrize("function", [flash.with_flash_attn, flash.with_torch, flash.with_efficient])
def test_on_a_card(function, geometry, dtype):
    if function is flash.with_flash_attn:
        pytest.importorskip("flash_attn")
    if torch.cuda.get_device_capability() < (8, 0) and (function, dtype) != (
        flash.with_efficient,
        torch.float16,
    ):
        pytest.skip("flash attention needs compute capability 8.0")
    arguments = Samples(CUDA, dtype, *geometry).varlen_attention([64, 1, 531, 64])
    assert_matches(SimpleNamespace(varlen_attention=function), "varlen_attention", arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sdpa_on_a_card_never_holds_the_score_matrix(dtype):
    arguments = Samples(CUDA, dtype, 16, 16, 80).varlen_attention([8192])
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    out = reference.varlen_attention(*arguments)
    assert torch.cuda.max_memory_allocated() - held < 10 * out.nbytes
