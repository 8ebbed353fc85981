"""The reference for delta nets, experts and FP8, against their definitions in float64."""

import pytest
import torch
import torch.nn.functional as F

from workbench_kernels import Fp8Matrix, reference
from workbench_kernels.samples import Samples

SEQUENCES = [(1, 1), (1, 9), (2, 2), (2, 7), (131, 131), (70, 150)]


@pytest.fixture
def s():
    return Samples(torch.device("cpu"), torch.float32, 6, 2, 16)


def close(got, want, tolerance=1e-5):
    torch.testing.assert_close(got.double(), want.double(), rtol=0, atol=tolerance)


def by_sequence(state, slots, batch):
    for i, slot in enumerate(slots.tolist()):
        tokens = range(*batch.host_query_starts[i : i + 2])
        fresh = len(tokens) == batch.host_context_lens[i]
        yield tokens, slot, torch.zeros_like(state[slot]).double() if fresh else state[slot].double()


def token_by_token(q, k, v, a, b, a_log, dt_bias, state, slots, batch):
    q, k = (x.double() / (x.double().square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    key_head = torch.arange(v.shape[1]) // (v.shape[1] // k.shape[1])
    decay, out, after = (-a_log.exp() * F.softplus(a.double() + dt_bias)).exp(), [], state.double()
    for tokens, slot, memory in by_sequence(state, slots, batch):
        for t in tokens:
            memory = memory * decay[t, :, None, None]
            write = b[t, :, None].sigmoid() * (v[t] - torch.einsum("hk,hkv->hv", k[t, key_head], memory))
            memory = memory + k[t, key_head, :, None] * write[:, None]
            out.append(torch.einsum("hk,hkv->hv", q[t, key_head], memory) / q.shape[2] ** 0.5)
        after[slot] = memory
    return torch.stack(out), after


def test_the_convolution_continues_each_sequence(s):
    x, weight, state, slots, batch = s.causal_conv(SEQUENCES, 10)
    before = list(by_sequence(state, slots, batch))
    out = reference.causal_conv(x, weight, state, slots, batch)
    for tokens, slot, earlier in before:
        rows = torch.cat([earlier, x[tokens]])
        close(out[tokens], F.silu(F.conv1d(rows.T, weight.T[:, None].double(), groups=10)).T)
        close(state[slot], rows[-3:], 0)


def test_chunks_of_the_delta_rule_equal_its_definition(s):
    arguments = s.delta_rule(SEQUENCES, value_dim=24)
    out, state = token_by_token(*arguments)
    close(reference.delta_rule(*arguments), out)
    close(arguments[7], state)


def test_a_delta_row_times_the_values_is_the_output(s):
    q, k, v, *gates = (arguments := s.delta_rule([(150, 150)]))[:7]
    indices = torch.tensor([149, 0, 63, 64, 100], dtype=torch.int32)
    rows = reference.delta_rows(q[indices], k, *gates, indices)
    close(torch.einsum("rhn,nhv->rhv", rows, v), token_by_token(*arguments)[0][indices], 1e-6)
    assert not rows[2, :, 64:].any() and (rows < 0).any()


def test_gradients_pass_through_the_delta_rule(s):
    arguments = s.delta_rule([(70, 70), (3, 9)])
    inputs = [x.clone().requires_grad_() for x in arguments[:5]]
    want = torch.autograd.grad(token_by_token(*inputs, *arguments[5:])[0].square().sum(), inputs)
    got = torch.autograd.grad(reference.delta_rule(*inputs, *arguments[5:]).square().sum(), inputs)
    for pair in zip(got, want):
        close(*pair)


def test_gradients_pass_through_the_convolution(s):
    x, weight, *rest = s.causal_conv([(5, 5)], 4)
    x = x.clone().requires_grad_()
    plain = F.silu(F.conv1d(F.pad(x.T, (3, 0)), weight.T[:, None], groups=4))
    outs = reference.causal_conv(x, weight, *rest), plain
    close(*(torch.autograd.grad(out.sum(), x)[0] for out in outs))


def test_a_zero_centred_weight_is_not_rounded_away():
    x, weight = torch.linspace(-3, 3, 512).bfloat16(), torch.full((512,), 0.003).bfloat16()
    exact = x.double() / (x.double().square().mean() + 1e-6).sqrt() * (1 + weight.double())
    assert (1 + weight == 1).all()
    assert torch.equal(reference.rms_norm(x, weight, 1e-6, zero_centred=True), exact.bfloat16())


def test_gates(s):
    (x, gate), weight = s.gated(3), s.normal(16)
    close(reference.sigmoid_mul(x, gate), x / (1 + (-gate).exp()))
    close(reference.gated_rms_norm(x, gate, weight, 1e-6), F.rms_norm(x, [16], weight, 1e-6) * F.silu(gate))


def test_partial_rotary_turns_only_the_first_channels(s):
    q, k, cos, sin = s.rotary(3, rotated=4)
    for x, out in zip((q, k), reference.rotary(q, k, cos, sin)):
        turned = torch.complex(x[..., :2], x[..., 2:4]) * torch.complex(cos, sin)[:, None]
        close(out, torch.cat([turned.real, turned.imag, x[..., 4:]], -1))


def test_experts_equal_a_dense_mixture_and_have_its_gradient(s):
    x, router, up, down = (
        s.normal(7, 8).requires_grad_(),
        s.normal(5, 8),
        s.normal(5, 12, 8),
        s.normal(5, 8, 6),
    )
    shared, gate = s.normal(7, 8), s.normal(7, 1)
    weights, experts = reference.route(x @ router.T, 2)
    hidden = reference.silu_and_mul(reference.grouped_linear(x, up, experts))
    got = reference.sum_experts(reference.grouped_linear(hidden, down, experts), weights, shared, gate)

    shares = (x @ router.T).softmax(-1)
    shares = shares * (shares >= shares.topk(2).values[:, 1:])
    low, high = torch.einsum("ti,eoi->teo", x, up).chunk(2, -1)
    want = torch.einsum("te,tei,eoi->to", shares / shares.sum(-1, keepdim=True), F.silu(low) * high, down)
    want = want + gate.sigmoid() * shared
    close(got, want, 1e-4)
    close(*(torch.autograd.grad(out.sum(), x)[0] for out in (got, want)), 1e-4)


def test_fp8_weights_are_multiplied_by_their_block_scale(s):
    weight, x = s.fp8(2, 50, 80, block=(16, 32)), s.normal(3, 80)
    codes = weight.codes.long()
    power, fraction = codes >> 3 & 15, (codes & 7) / 8
    values = (1 - 2 * (codes >> 7)) * torch.where(
        power > 0, (1 + fraction) * 2.0 ** (power - 7), fraction / 64
    )
    dense = values * weight.scales[:, torch.arange(50)[:, None] // 16, torch.arange(80) // 32]
    close(reference.linear_fp8(x, weight[1], None), x @ dense[1].T)
    experts = torch.tensor([[1], [0], [1]], dtype=torch.int32)
    close(reference.grouped_linear_fp8(x, weight, experts), reference.grouped_linear(x, dense, experts))


def test_fp8_scales_must_fit_the_blocks(s):
    weight = s.fp8(256, 256)
    with pytest.raises(ValueError, match=r"need scales of shape \(4, 2\), not \(2, 2\)"):
        Fp8Matrix(weight.codes, weight.scales, (64, 128))
    with pytest.raises(ValueError, match="blocks of 128 x 48"):
        Fp8Matrix(weight.codes, weight.scales, (128, 48))
