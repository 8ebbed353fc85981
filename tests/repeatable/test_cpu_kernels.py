"""One order of summing in the CPU kernels, at sizes that the tiny models do not reach."""

import pytest
import torch

from tests.repeatable import op_cases
from workbench_kernels import select_ops
from workbench_kernels.samples import Samples

pytestmark = pytest.mark.usefixtures("restore_threads")
CPU = torch.device("cpu")
# Each side of every count of tokens at which a product changes its kernel or its plan.
SIZES = [1, 2, 3, 4, 5, 7, 15, 16, 23, 24, 47, 48, 73, 361]


@pytest.fixture(scope="module")
def ops():
    return select_ops(CPU, torch.float32, self_check=False, batch_invariant=True)


def on_changing_threads(function):
    def call(x):
        torch.set_num_threads(1 + len(x) % 3)
        return function(x)

    return call


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [
        *(("bfloat16", inputs) for inputs in (24, 588, 1176, 1536, 3424)),
        *((kind, 3328) for kind in ("float32", "float16", "fp8", "awq-32", "awq-128")),
    ],
)
def test_products(ops, kind, inputs):
    s = Samples(CPU, torch.float32)
    if kind == "fp8":
        product, weight = ops.linear_fp8, s.fp8(131, inputs)
    elif kind.startswith("awq"):
        product, weight = ops.linear_int4, s.linear_int4(1, 131, inputs, int(kind[4:]))[1]
    else:
        product, weight = ops.linear, s.normal(131, inputs).to(getattr(torch, kind))
    x, bias = s.normal(400, inputs), s.normal(131)
    op_cases.assert_rows_ignore_their_batch(on_changing_threads(lambda x: product(x, weight, bias)), x, SIZES)


@pytest.mark.parametrize("geometry", [(12, 2, 128), (9, 3, 64), (20, 1, 36), (2, 1, 256)])
def test_a_token_is_attended_alike_in_a_prompt_a_chunk_and_a_decode(ops, geometry):
    cuts = [0, 1, 2, 15, 16, 17, 127, 128, 129, 130, 255, 256, 300, 301]
    op_cases.assert_attention_ignores_chunks(ops, Samples(CPU, torch.float32, *geometry), cuts)


def test_a_long_decode_whose_tasks_hold_several_blocks(ops):
    op_cases.assert_attention_ignores_chunks(ops, Samples(CPU, torch.float32, 2, 1, 32), [0, 2299, 2300])


def test_vision_attention_and_the_delta_rule(ops):
    s = Samples(CPU, torch.float32, 4, 4, 80)
    op_cases.assert_segments_ignore_each_other(ops, s, [36, 36, 1, 131, 300])
    op_cases.assert_delta_rule_ignores_chunks(ops, s, [0, 1, 20, 21, 70])


def test_what_is_left_to_torch_rounds_a_value_alike_wherever_it_lies(ops):
    x = 30 * Samples(CPU, torch.float32).normal(400, 1031)
    for function in ops.log_softmax, torch.cos, torch.sin, torch.exp:
        op_cases.assert_rows_ignore_their_batch(on_changing_threads(function), x, SIZES)
    for function in torch.log, torch.log1p, torch.rsqrt:
        op_cases.assert_rows_ignore_their_batch(on_changing_threads(function), x.abs(), SIZES)


@pytest.mark.parametrize("tanh", [False, True])
def test_gelu_errs_no_more_than_twice_what_torchs_does(ops, tanh):
    x = torch.cat([torch.linspace(-12, 12, 100_001), torch.tensor([-1e4, -300, 0, 1e-20, 300, 1e4])])[None]
    exact, theirs = (
        torch.nn.functional.gelu(x.to(dtype), approximate="tanh" if tanh else "none")
        for dtype in (torch.float64, torch.float32)
    )
    ours, theirs = (((y - exact).abs() / exact.abs().clamp_min(1)).max() for y in (ops.gelu(x, tanh), theirs))
    assert ours <= 2 * theirs
