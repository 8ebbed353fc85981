"""The reference ops against their definitions, written out in float64 with NumPy."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from workbench_kernels import PAGE_SIZE, reference, select_ops
from workbench_kernels.int4 import pack_codes
from workbench_kernels.selfcheck import Samples


@pytest.fixture
def s():
    return Samples(torch.device("cpu"), torch.float32, heads=6, kv_heads=2, head_dim=8)


def wide(tensor):
    return tensor.double().numpy()


def assert_close(got, want):
    np.testing.assert_allclose(wide(got), want, rtol=1e-5, atol=2e-6, equal_nan=False)


def probabilities(query, keys, scale):
    weights = np.exp(keys @ query * scale)
    return weights / weights.sum()


def cached(cache, pages, length):
    """[length, kv_heads, head_dim], fetched token by token."""
    cache = wide(cache)
    return np.stack([cache[int(pages[i // PAGE_SIZE]), :, i % PAGE_SIZE] for i in range(length)])


def test_norms(s):
    x, residual, weight, bias = s.normal(5, 131), s.normal(5, 131), s.normal(131), s.normal(131)

    def rms(rows):
        return rows / np.sqrt((rows**2).mean(1, keepdims=True) + 0.1) * wide(weight)

    assert_close(reference.rms_norm(x, weight, 0.1), rms(wide(x)))
    normed, total = reference.add_rms_norm(x, residual, weight, 0.1)
    assert_close(total, wide(x) + wide(residual))
    assert_close(normed, rms(wide(x) + wide(residual)))
    centred = wide(x) - wide(x).mean(1, keepdims=True)
    assert_close(reference.layer_norm(x, weight, bias, 0.1), rms(centred) + wide(bias))


def test_rms_norm_sums_half_precision_in_float32():
    x = torch.full((1, 64), 1000.0, dtype=torch.float16)
    assert reference.rms_norm(x, torch.ones(64, dtype=torch.float16), 1e-6).eq(1).all()


def test_activations(s):
    x = 3 * s.normal(5, 62)
    gate, up = wide(x)[:, :31], wide(x)[:, 31:]
    assert_close(reference.silu_and_mul(x), gate / (1 + np.exp(-gate)) * up)
    assert_close(reference.quick_gelu(x), wide(x) / (1 + np.exp(-1.702 * wide(x))))


def test_rotary_is_a_complex_product(s):
    q, k, cos, sin = s.rotary(7)
    for got, x in zip(reference.rotary(q, k, cos, sin), (wide(q), wide(k))):
        turned = (x[..., :4] + 1j * x[..., 4:]) * (wide(cos) + 1j * wide(sin))[:, None]
        assert_close(got, np.concatenate([turned.real, turned.imag], -1))


def test_write_kv_changes_its_slots_and_no_others(s):
    k, v, k_cache, v_cache, slots = s.write_kv(19)
    expected = np.stack([wide(k_cache), wide(v_cache)])
    for token, slot in enumerate(slots.tolist()):
        expected[:, slot // PAGE_SIZE, :, slot % PAGE_SIZE] = wide(k[token]), wide(v[token])
    reference.write_kv(k, v, k_cache, v_cache, slots)
    np.testing.assert_array_equal([wide(k_cache), wide(v_cache)], expected)


def test_paged_attention(s):
    sequences = [(1, 1), (1, 33), (19, 19), (5, 48), (530, 541)]
    q, k_cache, v_cache, batch, scale = s.paged_attention(sequences)
    queries, expected = iter(wide(q)), []
    for pages, (count, length) in zip(batch.block_table, sequences):
        keys, values = cached(k_cache, pages, length), cached(v_cache, pages, length)
        for seen in range(length - count + 1, length + 1):
            for head, query in enumerate(next(queries)):
                expected.append(
                    probabilities(query, keys[:seen, head // 3], scale) @ values[:seen, head // 3]
                )
    assert_close(reference.paged_attention(q, k_cache, v_cache, batch, scale), np.reshape(expected, q.shape))


@pytest.mark.parametrize("lengths", [[13], [4, 4, 9, 1, 4]])
def test_varlen_attention(s, lengths):
    *tensors, segments, _ = s.varlen_attention(lengths)
    q, k, v = map(wide, tensors)
    owner = np.repeat(np.arange(len(lengths)), lengths)
    expected = np.empty(q.shape)
    for token, head in np.ndindex(q.shape[:2]):
        mates = owner == owner[token]
        expected[token, head] = probabilities(q[token, head], k[mates, head], 0.3) @ v[mates, head]
    assert_close(reference.varlen_attention(*tensors, segments, 0.3), expected)


def test_attention_rows(s):
    q, k_cache, pages, indices, length, scale = arguments = s.attention_rows([20, 0, 36], 37)
    keys, expected = cached(k_cache, pages, length), np.zeros((3, 6, length))
    for row, head in np.ndindex(3, 6):
        seen = int(indices[row]) + 1
        expected[row, head, :seen] = probabilities(wide(q)[row, head], keys[:seen, head // 3], scale)
    assert_close(reference.attention_rows(*arguments), expected)


@pytest.mark.parametrize("group", [32, 64, 128])
def test_linear_int4(s, group, monkeypatch):
    monkeypatch.setattr(reference, "_PANEL_WEIGHTS", 3 * 384)
    x, weight, bias = s.linear_int4(5, 7, 384, group)
    k = np.arange(384)
    codes = weight.codes.numpy()[:, k // 32 * 16 + k % 16] >> 4 * (k // 16 % 2) & 15
    matrix = (codes - wide(weight.zeros)[:, k // group]) * wide(weight.scales)[:, k // group]
    assert_close(reference.linear_int4(x, weight, bias), wide(x) @ matrix.T + wide(bias))
    assert torch.equal(pack_codes(torch.from_numpy(codes).byte()), weight.codes)


def test_linear_widens_a_narrow_weight(s):
    x, weight, bias = s.normal(3, 16), s.normal(7, 16).bfloat16(), s.normal(7)
    assert_close(reference.linear(x, weight, bias), wide(x) @ wide(weight).T + wide(bias))
    assert_close(reference.linear(x, weight, None), wide(x) @ wide(weight).T)


@pytest.mark.parametrize("kernels", ["reference", "auto"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_float32_result_is_never_rounded_to_half_precision(monkeypatch, dtype, kernels):
    monkeypatch.setattr(reference, "_PANEL_WEIGHTS", 128 * 20)
    ops, samples = select_ops(torch.device("cpu"), dtype, kernels), Samples(torch.device("cpu"), dtype)
    x, packed, bias = samples.linear_int4(3, 50, 128, 32)
    packed = replace(packed, scales=torch.full_like(packed.scales, 1 / 64))  # exact in every dtype
    weight = packed.dequantize().to(dtype)
    expected = (x.double() @ weight.double().T + bias.double()).float()
    torch.testing.assert_close(ops.linear(x, weight, bias, torch.float32), expected)
    torch.testing.assert_close(ops.linear_int4(x, packed, bias, torch.float32), expected)


def test_a_float32_result_on_a_fake_card():
    with FakeTensorMode():
        x, weight = (torch.empty(rows, 64, dtype=torch.bfloat16, device="cuda") for rows in (3, 50))
        out = reference.linear(x, weight, None, torch.float32)
    assert (out.shape, out.dtype, out.device.type) == ((3, 50), torch.float32, "cuda")
