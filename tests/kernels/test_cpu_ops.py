"""The CPU kernels' values, against the reference and float64."""

from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from workbench_kernels import PAGE_SIZE, PagedBatch, Segments, cpu, reference
from workbench_kernels.int4 import Int4Matrix
from workbench_kernels.selfcheck import Samples

pytest.importorskip("numba")
CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
ops = SimpleNamespace(**{name: function for name, (function, _) in cpu.offer(CPU, torch.float32).items()})


@pytest.fixture(autouse=True)
def seeded_and_threaded(restore_threads):
    torch.manual_seed(0)
    torch.set_num_threads(2)


def agree(name, *arguments):
    expected = getattr(reference, name)(*arguments)
    assert_close(getattr(ops, name)(*arguments), expected, rtol=1e-5, atol=5e-6, equal_nan=True)


def fused_views(tokens, heads, kv_heads, dim):
    return torch.randn(tokens, heads + 2 * kv_heads, dim).split([heads, kv_heads, kv_heads], dim=1)


def paged(sequences, heads, kv_heads, dim):
    """Arguments for (queries, keys) pairs, on shuffled pages with NaN in every unused slot."""
    counts, lengths = zip(*sequences)
    width = -(-max(lengths) // PAGE_SIZE) + 1
    table = torch.randperm(len(lengths) * width, dtype=torch.int32).view(-1, width)
    k_cache, v_cache = torch.full((2, table.numel(), kv_heads, PAGE_SIZE, dim), torch.nan)
    for pages, length in zip(table, lengths):
        slots = (pages[:, None].long() * PAGE_SIZE + torch.arange(PAGE_SIZE)).flatten()[:length]
        reference.write_kv(*torch.randn(2, length, kv_heads, dim), k_cache, v_cache, slots)
    starts = (0, *accumulate(counts))
    decodes = next((i for i, count in enumerate(counts) if count > 1), len(counts))
    batch = PagedBatch(
        table, torch.tensor(starts).int(), torch.tensor(lengths).int(), starts, lengths, decodes
    )
    return fused_views(starts[-1], heads, kv_heads, dim)[0], k_cache, v_cache, batch, dim**-0.5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("outputs", "inputs"), [(1, 1), (7, 5), (131, 96), (50, 1176), (205, 3420), (960, 576)]
)
def test_linear_matches_float64(dtype, outputs, inputs):
    weight, bias = (torch.randn(outputs, inputs) * inputs**-0.5).to(dtype), torch.randn(outputs)
    for tokens in (0, 1, 2, 3, 4, 5, 6, 7, 8, 20, 73, 151):
        x = torch.randn(tokens, inputs + 3)[:, :inputs]
        exact = x.double() @ weight.double().T
        assert_close(ops.linear(x, weight, None).double(), exact, rtol=0, atol=4e-6)
        assert_close(ops.linear(x, weight, bias).double(), exact + bias, rtol=0, atol=4e-6)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_half_precision_weight_is_widened_exactly(dtype):
    weight = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    assert_close(ops.linear(torch.ones(1, 1), weight, None), weight.float().T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_half_precision_activations_are_rounded_once(dtype):
    # Sums of small integers are exact in float32, and too long for half precision.
    x, weight, bias = (torch.randint(-40, 40, shape).to(dtype) for shape in [(9, 200), (33, 200), (33,)])
    linear, _ = cpu.offer(CPU, dtype)["linear"]
    assert torch.equal(linear(x, weight, bias), (x.double() @ weight.double().T + bias).to(dtype))


@pytest.mark.parametrize(
    ("outputs", "inputs", "group"), [(1, 32, 32), (7, 192, 64), (131, 1152, 128), (530, 4480, 128)]
)
def test_linear_int4_matches_float64(outputs, inputs, group):
    samples = Samples(CPU, torch.float32)
    for tokens in (0, 1, 2, 3, 4, 5, 7, 20, 151):
        x, weight, bias = samples.linear_int4(tokens, outputs, inputs, group)
        x = x * inputs**-0.5 * 8
        exact = x.double() @ weight.dequantize().double().T
        assert_close(ops.linear_int4(x, weight, None).double(), exact, rtol=0, atol=4e-6)
        assert_close(ops.linear_int4(x, weight, bias).double(), exact + bias, rtol=0, atol=4e-6)


def test_every_4_bit_weight_is_widened_exactly():
    _, weight, _ = Samples(CPU, torch.float16).linear_int4(1, 64, 256, 128)
    assert torch.equal(ops.linear_int4(torch.eye(256), weight, None), weight.dequantize().T)
    half, _ = cpu.offer(CPU, torch.float16)["linear_int4"]
    assert torch.equal(half(torch.eye(256).half(), weight, None), weight.dequantize().T.half())


@pytest.mark.parametrize("group", [32, 64, 128])
def test_one_token_with_4_bit_weights_at_extreme_inputs(group):
    x, weight, _ = Samples(CPU, torch.float16).linear_int4(1, 9, 256, group)
    x, dense = x.float(), weight.dequantize()
    assert torch.equal(
        torch.cat([ops.linear_int4(row[None], weight, None) for row in torch.eye(256)]), dense.T
    )
    almost_two = torch.full_like(x, 2 - 2**-23)
    outlier = x.index_fill(1, torch.tensor([77]), 5000.0)
    for row in almost_two, -almost_two, x * 1e25, x * 1e-25, x * 0, outlier:
        error = ops.linear_int4(row, weight, None) - row.double() @ dense.double().T
        assert error.abs().max() <= 2e-6 * (row.abs().double() @ dense.abs().double().T).max()
    for wrong in torch.nan, torch.inf:
        assert not ops.linear_int4(x.index_fill(1, torch.tensor([200]), wrong), weight, None).isfinite().any()


@pytest.mark.parametrize("group", [64, 128])
def test_the_largest_codes_and_digits_overflow_no_sum(group):
    codes, zeros = torch.full((2, group // 2), 255).byte(), torch.tensor([[0], [16]]).byte()
    weight = Int4Matrix(codes, zeros, torch.ones(2, 1))
    # In units of 2^-21, these put each of the three digits at both ends of its range.
    for units in 2**22 - 0.25, 2**22 - 2**14, 2**22 - 2**14 - 1, 2**22 - 128, 2**22 - 129:
        for value in units / 2**21, -units / 2**21:
            found = ops.linear_int4(torch.full((1, group), value), weight, None)
            assert_close(found, torch.tensor([[15.0, -1.0]]) * value * group, rtol=1e-5, atol=0)


@pytest.mark.parametrize("tokens", [1, 4, 5])
def test_4_bit_products_do_not_depend_on_threads_slices_or_replay(tokens):
    from workbench_kernels.cpu.tape import Tape

    x, weight, bias = Samples(CPU, torch.float32).linear_int4(tokens, 4001, 2176, 128)
    x = x.contiguous()
    tape = Tape(lambda: ops.linear_int4(x, weight, bias))
    x.normal_()
    whole = tape.replay()
    for threads in 1, 2:
        torch.set_num_threads(threads)
        for part in slice(None), slice(1, None), slice(3, 6), slice(4000, None), slice(0):
            assert torch.equal(ops.linear_int4(x, weight[part], bias[part]), whole[:, part])


def test_linear_int4_refuses_parts_that_do_not_fit_together():
    x, weight, _ = Samples(CPU, torch.float32).linear_int4(1, 8, 256, 128)
    for name, wrong in (
        ("codes", weight.codes[:4]),
        ("zeros", weight.zeros.int()),
        ("scales", torch.ones(8, 1)),
    ):
        with pytest.raises(ValueError, match=name):
            ops.linear_int4(x, replace(weight, **{name: wrong}), None)


def test_other_devices_and_dtypes_get_no_offer():
    assert cpu.offer(torch.device("cuda"), torch.float32) == cpu.offer(CPU, torch.float64) == {}


@pytest.mark.parametrize(("tokens", "width"), [(0, 8), (1, 576), (3, 7), (131, 1283)])
def test_norms_and_activations(tokens, width):
    x, residual = torch.randn(2, tokens, width) * 3 + 1
    weight, bias = torch.randn(2, width)
    agree("rms_norm", x, weight, 1e-6)
    agree("rms_norm", torch.stack([x, residual]).transpose(0, 1), weight, 0.1)
    agree("add_rms_norm", x, residual, weight, 1e-6)
    agree("layer_norm", x, weight, bias, 1e-6)
    agree("quick_gelu", x)
    agree("silu_and_mul", torch.cat([x, residual], dim=1))


def test_exp_is_accurate_over_its_range():
    gate = torch.linspace(-85, 120, 20001)[None]
    found = ops.silu_and_mul(torch.cat([gate, torch.ones_like(gate)], dim=1))
    assert_close(found.double(), gate.double() * gate.double().sigmoid(), rtol=4e-7, atol=0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 1e4, -1e4])
def test_extreme_values_spread_as_in_the_reference(bad):
    x, weight = torch.randn(3, 38), torch.randn(38)
    x[1, 0] = bad
    agree("rms_norm", x, weight, 1e-6)
    agree("add_rms_norm", x, x, weight, 1e-6)
    agree("layer_norm", x, weight, weight, 1e-6)
    agree("quick_gelu", x)
    agree("silu_and_mul", x)
    agree("linear", x, torch.randn(5, 38).bfloat16(), None)


@pytest.mark.parametrize("shape", [(1, 9, 3, 64), (131, 16, 16, 80), (5, 2, 1, 6)])
def test_rotary_and_write_kv_on_views(shape):
    tokens, _, kv_heads, dim = shape
    q, k, v = fused_views(*shape)
    angles = torch.randn(tokens, dim // 2)
    agree("rotary", q, k, angles.cos(), angles.sin())
    slots = torch.randperm(10 * PAGE_SIZE)[:tokens]
    found, expected = torch.zeros(2, 2, 10, kv_heads, PAGE_SIZE, dim)
    ops.write_kv(k, v, *found, slots)
    reference.write_kv(k, v, *expected, slots)
    assert torch.equal(found, expected)


@pytest.mark.parametrize(
    "shape", [(12, 2, 128), (9, 3, 64), (28, 4, 16), (2, 2, 80), (11, 1, 6), (1, 1, 256)]
)
def test_paged_attention(shape):
    decodes = [(1, length) for length in (1, 15, 16, 17, 128, 129, 300, 2049)]
    agree("paged_attention", *paged([*decodes, (131, 131), (1, 40), (20, 300), (2, 17)], *shape))
    agree("paged_attention", *paged([(1, 5)], *shape))


def test_long_sharp_attention_matches_float64():
    q, k_cache, v_cache, batch, _ = paged([(1, 14001), (3, 14001)], 6, 1, 32)
    found = ops.paged_attention(q, k_cache, v_cache, batch, 1.0)
    for pages, row in zip(batch.block_table, (0, 3)):
        keys, values = (reference.gather_pages(c, pages, 14001)[0].double() for c in (k_cache, v_cache))
        assert_close(found[row].double(), (q[row].double() @ keys.T).softmax(-1) @ values, rtol=0, atol=2e-5)


@pytest.mark.parametrize("cache", [1, 2])
def test_a_written_nan_reaches_only_its_own_sequence(cache):
    arguments = paged([(1, 300), (1, 300), (5, 300), (5, 300)], 4, 2, 16)
    arguments[cache][arguments[3].block_table[::2, 9].long(), :, 3] = torch.nan
    found = ops.paged_attention(*arguments)
    assert found[[0, *range(2, 7)]].isnan().all()
    assert found[[1, *range(7, 12)]].isfinite().all()


@pytest.mark.parametrize(("heads", "dim"), [(3, 80), (2, 7)])
def test_varlen_attention(heads, dim):
    segments = Segments.of([64, 64, 1, 131, 17, 17], CPU)
    agree("varlen_attention", *fused_views(294, heads, heads, dim), segments, dim**-0.5)


def test_wrong_tensors_are_refused():
    x, weight, row = torch.randn(4, 8), torch.randn(6, 8), torch.randn(8)
    q, k_cache, v_cache, batch, _ = paged([(1, 20), (3, 20)], 4, 2, 8)
    k, slots = q[:, :2], torch.arange(4)
    for function, *arguments in [
        (ops.linear, x, weight[:, :7].contiguous(), None),
        (ops.linear, x, torch.randn(8, 6).T, None),
        (ops.linear, x, weight.double(), None),
        (ops.linear, x, weight.to("meta"), None),
        (ops.linear, x.half(), weight, None),
        (ops.linear, x, weight, row),
        (ops.rms_norm, x, row[:7], 1e-6),
        (ops.rms_norm, torch.randn(8, 4).T, row, 1e-6),
        (ops.add_rms_norm, x, x[:3], row, 1e-6),
        (ops.layer_norm, x, row, row.half(), 1e-6),
        (ops.silu_and_mul, x[:, :7]),
        (ops.rotary, q, k, x[:3, :4], x[:, :4]),
        (ops.rotary, q, k[:3], x[:, :4], x[:, :4]),
        (ops.write_kv, k, k, k_cache, v_cache[:1], slots),
        (ops.write_kv, k, k, k_cache, v_cache, slots.int()),
        (ops.paged_attention, q[:3], k_cache, v_cache, batch, 1.0),
        (ops.paged_attention, q[:, :3], k_cache, v_cache, batch, 1.0),
        (ops.paged_attention, q, k_cache.half(), v_cache, batch, 1.0),
        (ops.varlen_attention, q, q, q, Segments.of([5], CPU), 1.0),
    ]:
        with pytest.raises(ValueError, match=r"CPU kernel needs|not fit|not make up"):
            function(*arguments)


@pytest.mark.parametrize("queries", [1, 3])
def test_indices_outside_the_cache_are_refused(queries):
    q, k_cache, v_cache, batch, _ = paged([(queries, 20)], 2, 2, 8)
    for wrong in (
        replace(batch, block_table=batch.block_table + len(k_cache)),
        replace(batch, block_table=batch.block_table - len(k_cache)),
        replace(batch, context_lens=batch.context_lens * 9, host_context_lens=(180,)),
    ):
        with pytest.raises(IndexError):
            ops.paged_attention(q, k_cache, v_cache, wrong, 1.0)
    for slot in (-1, len(k_cache) * PAGE_SIZE):
        with pytest.raises(IndexError, match="Slots"):
            ops.write_kv(q, q, k_cache, v_cache, torch.full((queries,), slot))
