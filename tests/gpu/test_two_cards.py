"""Tensor parallelism over two cards."""

import pytest
import torch

from tests.engine.parallel_cases import check_dense_engines_live_side_by_side_and_close
from tests.support.checkpoints import build_qwen2_vl
from tests.support.quantized import SIZES

pytestmark = pytest.mark.gpu


def test_dense_engines_live_side_by_side_and_close(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    source = build_qwen2_vl(tmp_path / "source", **SIZES)
    check_dense_engines_live_side_by_side_and_close(source, tmp_path, "cuda")
