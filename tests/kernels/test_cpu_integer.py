"""The CPU's products with 8-bit and 4-bit weights, against NumPy's integers."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from workbench_kernels.cpu.matmul.linear_integer import grouped_linear_integer, linear_integer
from workbench_kernels.cpu.target import IS_X86
from workbench_kernels.integer import IntegerMatrix, round_inputs
from workbench_kernels.samples import Samples

# By bits: the size of a group, and the largest rounded input.
FORMATS = {8: (64, 32512), 4: (32, 127)}
pytestmark = pytest.mark.parametrize("bits", FORMATS)


def samples():
    return Samples(torch.device("cpu"), torch.float32)


def matrix_of(bits, codes, steps, zeros, scales, inputs):
    shape = len(codes), inputs
    tensors = (torch.zeros(size, dtype=dtype) for dtype, size in IntegerMatrix.layout(bits, shape).values())
    matrix = IntegerMatrix(*tensors, bits, shape)
    for rows in slice(0, 5), slice(5, None):  # as fused projections are written
        matrix.write(rows.start, *(torch.from_numpy(part[rows]) for part in (codes, steps, zeros, scales)))
    return matrix


@pytest.mark.parametrize("tokens", [1, 2, 3, 9, 530])
def test_the_product_is_that_of_the_rounded_inputs(bits, tokens):
    (size, limit), rng, outputs, inputs = FORMATS[bits], np.random.default_rng(tokens), 83, 203
    count = -(-inputs // size)
    codes = rng.integers(2**bits, size=(outputs, count * size), dtype=np.uint8)
    steps, zeros = rng.integers(256, size=(2, outputs, count), dtype=np.uint8)
    scales, bias = rng.normal(size=(2, outputs)).astype(np.float32)
    x = (rng.normal(size=(tokens, inputs)) * rng.lognormal(size=inputs)).astype(np.float32)

    groups = np.pad(x, ((0, 0), (0, count * size - inputs))).reshape(tokens, count, size)
    unit = np.abs(groups).max(2, keepdims=True) / np.float32(limit)
    rounded = (np.rint(groups * (1 / unit)) * unit.astype(float)).reshape(tokens, -1)
    weight = (codes - zeros.repeat(size, 1) * (2**bits / 256)) * steps.repeat(size, 1) * scales[:, None]
    expected = rounded @ weight.T + bias

    matrix = matrix_of(bits, codes, steps, zeros, scales, inputs)
    got = linear_integer(torch.from_numpy(x), matrix, torch.from_numpy(bias))
    np.testing.assert_allclose(got, expected, atol=2e-6 * np.abs(expected).max())
    np.testing.assert_allclose(matrix.dequantize(), weight[:, :inputs], rtol=1e-6)
    np.testing.assert_allclose(round_inputs(torch.from_numpy(x), bits), rounded[:, :inputs], rtol=1e-6)


def test_the_largest_codes_and_inputs_overflow_nothing(bits):
    top, groups = 2**bits - 1, np.ones((6, 128 // FORMATS[bits][0]), np.uint8)
    matrix = matrix_of(
        bits, np.full((6, 128), top, np.uint8), groups, 0 * groups, np.ones(6, np.float32), 128
    )
    x = torch.tensor([[1.0], [-1.0], [0.0]]).repeat(1, 128)
    torch.testing.assert_close(linear_integer(x, matrix, None), x[:, :6] * 128 * top)


def test_an_input_that_is_not_finite_spoils_its_own_row_and_no_other(bits):
    x, weight, bias = samples().linear_integer(bits, 4, 20, 100)
    clean = linear_integer(x, weight, bias)
    x[1, 99], x[2, 0] = torch.nan, -torch.inf
    got = linear_integer(x, weight, bias)
    assert not got[1:3].isfinite().any() and torch.equal(got[[0, 3]], clean[[0, 3]])


def test_a_row_has_the_same_bits_alone_in_a_batch_and_as_an_expert(bits):
    s = samples()
    x, experts = s.normal(23, 520), s.integer(bits, 2, 700, 520)
    together = linear_integer(x, experts[1], None)
    assert torch.equal(torch.cat([linear_integer(row, experts[1], None) for row in x.split(1)]), together)
    assert torch.equal(grouped_linear_integer(x, experts, torch.ones(23, 1, dtype=torch.int32)), together)


def test_wrong_arguments_are_refused(bits):
    s = samples()
    experts = s.integer(bits, 2, 20, 64)
    with pytest.raises(ValueError, match=r"with shape \(3, 64\)"):
        linear_integer(s.normal(3, 96), experts[0], None)
    with pytest.raises(ValueError, match="axis of experts"):
        linear_integer(s.normal(3, 64), experts, None)
    with pytest.raises(IndexError, match="outside 0 to 1"):
        grouped_linear_integer(s.normal(1, 64), experts, torch.tensor([[2]], dtype=torch.int32))


ASSEMBLY = """
import sys, numba
from workbench_kernels.cpu.matmul.integer_tiles import integer_tiles
tiles = integer_tiles(int(sys.argv[1]))
function = numba.njit("void(UniTuple(int64, 13))")(lambda a: tiles(*a))
print(*function.inspect_asm().values())
"""


@pytest.mark.skipif(not IS_X86, reason="compiles for x86")
def test_vnni_is_used_where_the_processor_has_it(bits):
    """One width for each kind of VNNI. The code is compiled, and not run."""
    cpu, features, wanted = {
        4: ("alderlake", "+avx,+avx2,+fma,+f16c,+avxvnni", "vpdpbusd"),
        8: ("cascadelake", "+avx,+avx2,+fma,+f16c,+avx512f,+avx512bw,+avx512vnni", "vpdpwssd"),
    }[bits]
    env = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    assert wanted in subprocess.check_output([sys.executable, "-c", ASSEMBLY, str(bits)], env=env, text=True)
