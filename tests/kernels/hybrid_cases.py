"""Arguments for the ops of delta nets, experts, FP8 and integers, for the CPU's kernels and Triton's."""

import torch

from workbench_kernels import Fp8Matrix

# Each sequence is (queries, context length): decodes, a first token, whole prompts and later chunks.
MIXED = [(1, 9), (1, 1), (2, 2), (2, 7), (1, 4), (16, 16), (19, 50)]


def repeated_keys(s):
    """With one key, full writes and no decay, a chunk's triangular system is at its worst."""
    q, k, v, a, b, *rest = s.delta_rule([(35, 40)])
    k[:], a[:], b[:] = k[0].clone(), -30, 8
    return q, k, v, a, b, *rest


def extreme_gates(s):
    """Decays that underflow beside ones near 1, and tokens that write nothing."""
    q, k, v, a, b, *rest = s.delta_rule([(1, 5), (20, 25)])
    a[::3], a[1::3], b[::4] = 300, -12, -torch.inf
    return q, k, v, a, b, *rest


def every_code(s):
    codes = torch.arange(256, device=s.device, dtype=torch.uint8).view(8, 32)
    weight = Fp8Matrix(codes * (codes & 127 != 127), torch.ones(1, 1, device=s.device))
    return torch.eye(32, dtype=s.dtype, device=s.device), weight, None


def unread_experts(s):
    x, weight, chosen = s.grouped_linear(s.normal(6, 20, 48), 40, 2, False)
    weight[::2] = torch.nan
    return x, weight, chosen | 1


SMALL = (6, 2, 24)

# name-label -> (function of a Samples that makes the arguments, head geometry)
HYBRID_CASES = {
    "rms_norm-zero-centred": (lambda s: (s.qkv(5)[0], s.normal(24) / 100, 1e-6, True), SMALL),
    "add_rms_norm-zero-centred": (lambda s: (*s.normal(2, 3, 131), s.normal(131), 1e-6, True), SMALL),
    "rotary-64-of-256": (lambda s: s.rotary(3, 64), (8, 2, 256)),
    "rotary-6-of-24": (lambda s: s.rotary(3, 6), SMALL),
    "paged_attention-head-256": (lambda s: s.paged_attention([(1, 35), (13, 38)]), (6, 1, 256)),
    "sigmoid_mul-views": (lambda s: s.gated(13), SMALL),
    "gated_rms_norm-views": (lambda s: (*s.gated(13), s.normal(24), 1e-6), SMALL),
    "causal_conv-mixed": (lambda s: s.causal_conv(MIXED, 67), SMALL),
    "causal_conv-two-taps-wide": (lambda s: s.causal_conv([(3, 9)], 1030, taps=2), SMALL),
    "delta_rule-mixed": (lambda s: s.delta_rule(MIXED, value_dim=12), (2, 1, 24)),
    "delta_rule-grouped-heads": (lambda s: s.delta_rule([(1, 9), (3, 3)], value_dim=20), SMALL),
    "delta_rule-real-head": (lambda s: s.delta_rule([(1, 9), (5, 20)]), (1, 1, 128)),
    "delta_rule-repeated-keys": (repeated_keys, (1, 1, 16)),
    "delta_rule-extreme-gates": (extreme_gates, (2, 1, 16)),
    "delta_rows-grouped-heads": (lambda s: s.delta_rows([6, 0], 9), SMALL),
    "route-8-of-256": (lambda s: (s.normal(3, 257)[:, :256], 8), SMALL),
    "route-ties": (lambda s: (s.normal(4, 11).round(), 3), SMALL),
    "route-all": (lambda s: (40 * s.normal(2, 3), 3), SMALL),
    "grouped_linear-decode": (lambda s: s.grouped_linear(s.normal(9, 70, 75), 2, 3, False), SMALL),
    "grouped_linear-own-rows": (lambda s: s.grouped_linear(s.normal(3, 9, 32), 270, 2, True), SMALL),
    "grouped_linear-unread": (unread_experts, SMALL),
    "grouped_linear_fp8-cut-blocks": (
        lambda s: s.grouped_linear(s.fp8(4, 50, 75, block=(16, 32)), 9, 2, True), SMALL,
    ),
    "sum_experts-shared": (lambda s: s.sum_experts(3, 8, 1030, True), SMALL),
    "sum_experts-alone": (lambda s: s.sum_experts(3, 2, 24, False), SMALL),
    "linear_fp8-every-code": (every_code, SMALL),
    "linear_fp8-one-token": (lambda s: (s.normal(1, 300), s.fp8(131, 300), None, torch.float32), SMALL),
    "linear_fp8-many-tokens": (
        lambda s: (s.normal(70, 176)[:, :160], s.fp8(40, 160, block=(3, 64)), s.normal(40)), SMALL,
    ),
    "linear_fp8-empty": (lambda s: (s.normal(0, 32), s.fp8(8, 32), None), SMALL),
    "linear_integer-8-one-token": (lambda s: (*s.linear_integer(8, 1, 67, 200, False), torch.float32), SMALL),
    "linear_integer-4-many-tokens": (lambda s: s.linear_integer(4, 19, 21, 75), SMALL),
    "linear_integer-empty": (lambda s: s.linear_integer(4, 0, 8, 32), SMALL),
    "grouped_linear_integer-8-decode": (
        lambda s: s.on_grid(s.grouped_linear(s.integer(8, 9, 20, 75), 2, 3, False)), SMALL,
    ),
    "grouped_linear_integer-4-own-rows": (
        lambda s: s.on_grid(s.grouped_linear(s.integer(4, 3, 20, 64), 9, 2, True)), SMALL,
    ),
}  # fmt: skip
