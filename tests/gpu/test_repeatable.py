"""`batch_invariant` on a card: the same bits in any mix, with graphs and without."""

import pytest

from tests.repeatable.mixes import count_changed
from tests.support.families import BUILDERS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("qwen2_vl", "float32"),
        ("qwen3_vl", "bfloat16"),
        ("qwen2_5_vl", "float16"),
        ("qwen3_5_moe", "float16"),
    ],
)
def test_random_mixes_give_the_same_bits(name, dtype, tmp_path):
    """A rehearsal may lack the CPU kernels, so this takes no `device`. tests/repeatable runs on a CPU."""
    assert count_changed(BUILDERS[name](tmp_path), device="cuda", dtype=dtype, batch_invariant=True) == 0
