"""The CPU kernels for delta nets, experts and FP8."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.hybrid_cases import HYBRID_CASES
from tests.kernels.triton_cases import assert_matches
from workbench_kernels import select_ops
from workbench_kernels.cpu.tape import Tape
from workbench_kernels.samples import Samples

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def ops():
    return select_ops(CPU, torch.float32, self_check=False)


@pytest.fixture
def s():
    return Samples(CPU, torch.float32, 4, 2, 40)


@pytest.mark.parametrize("name", HYBRID_CASES)
def test_against_the_reference(ops, name):
    (build, geometry), op = HYBRID_CASES[name], name.split("-")[0]
    assert ops.choices[op].backend == "cpu"
    assert_matches(ops, op, build(Samples(CPU, torch.float32, *geometry)))


@pytest.mark.parametrize("name", [name for name in HYBRID_CASES if "linear" in name])
def test_products_in_half_precision(name):
    ops, op = select_ops(CPU, torch.bfloat16, self_check=False), name.split("-")[0]
    assert ops.choices[op].backend == "cpu"
    assert_matches(ops, op, HYBRID_CASES[name][0](Samples(CPU, torch.bfloat16)))


def test_the_delta_rule_gives_the_same_bits_wherever_a_prompt_is_cut(ops, s):
    *inputs, a_log, dt_bias, state, slots, batch = s.delta_rule([(150, 150)])
    whole, after = ops.delta_rule(*inputs, a_log, dt_bias, state, slots, batch), state.clone()
    for start, stop in [(0, 70), (70, 71), (71, 150)]:
        part = replace(
            batch, query_starts=torch.tensor([0, stop - start]).int(), context_lens=torch.tensor([stop]).int()
        )
        out = ops.delta_rule(*(x[start:stop] for x in inputs), a_log, dt_bias, state, slots, part)
        assert torch.equal(out, whole[start:stop])
    assert torch.equal(state, after)


def test_a_delta_row_times_the_values_is_the_output(ops, s):
    q, k, v, *gates = (arguments := s.delta_rule([(150, 150)]))[:7]
    indices = torch.arange(0, 150, 7, dtype=torch.int32)
    mixed = torch.einsum("rhn,nhv->rhv", ops.delta_rows(q[indices], k, *gates, indices), v)
    torch.testing.assert_close(mixed, ops.delta_rule(*arguments)[indices], rtol=0, atol=1e-6)


@torch.inference_mode()
def test_a_step_replays_with_new_slots_and_experts(ops, s):
    x, taps, kept, slots, batch = s.causal_conv([(1, 9), (1, 5)], 320)
    *_, a_log, dt_bias, memory, _, _ = s.delta_rule([(1, 9), (1, 5)])
    gain, router, up, down = s.normal(40), s.fp8(7, 160), s.normal(6, 64, 160), s.fp8(6, 160, 32)

    def step():
        q, k, v = ops.causal_conv(x, taps, kept, slots, batch).view(2, 8, 40).split([2, 2, 4], 1)
        out = ops.delta_rule(q, k, v, x[:, :4], x[:, 4:8], a_log, dt_bias, memory, slots, batch)
        hidden = ops.sigmoid_mul(ops.gated_rms_norm(out, v, gain, 1e-6), v).view(2, 160)
        logits, gate = ops.linear_fp8(hidden, router, None).split([6, 1], 1)
        weights, chosen = ops.route(logits, 2)
        inner = ops.silu_and_mul(ops.grouped_linear(hidden, up, chosen))
        return ops.sum_experts(ops.grouped_linear_fp8(inner, down, chosen), weights, hidden, gate)

    tape = Tape(step)
    x.neg_(), slots.add_(1).remainder_(3), batch.context_lens[:1].fill_(1)
    before = kept.clone(), memory.clone()
    replayed = tape.replay().clone()
    kept.copy_(before[0]), memory.copy_(before[1])
    assert torch.equal(replayed, step())


def test_indices_out_of_range_are_refused(ops, s):
    for op, arguments in [
        (ops.causal_conv, s.causal_conv([(2, 5)], 8)),
        (ops.delta_rule, s.delta_rule([(2, 5)])),
    ]:
        arguments[-2][0] = 2
        with pytest.raises(IndexError, match="slot outside the state"):
            op(*arguments)
    with pytest.raises(IndexError, match="there are 9 keys"):
        ops.delta_rows(*s.delta_rows([9], 9))
    for tokens in 1, 9:
        x, weight, chosen = s.grouped_linear(s.normal(4, 8, 8), tokens, 2, False)
        chosen[-1, -1] = 4
        with pytest.raises(IndexError, match="outside 0 to 3"):
            ops.grouped_linear(x, weight, chosen)
    with pytest.raises(ValueError, match="from 1 to 4, not 5"):
        ops.route(s.normal(2, 4), 5)
