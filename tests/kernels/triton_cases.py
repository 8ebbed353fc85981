"""The checks on the Triton kernels' values. The interpreter and a real card run the same ones."""

from dataclasses import replace
from functools import partial
from unittest import mock

import torch

from tests.kernels.hybrid_cases import HYBRID_CASES
from tests.repeatable import op_cases
from workbench_kernels import PAGE_SIZE, PagedBatch, reference
from workbench_kernels.contract import EXTRA_OPS, OP_NAMES
from workbench_kernels.selfcheck import Samples, check_ops, on_cpu, outputs

DECODERS = [(4, 2, 32), (9, 3, 64), (12, 2, 128), (28, 4, 128), (64, 8, 128), (32, 32, 128)]
TOWERS = [(4, 4, 24), (12, 12, 64), (16, 16, 72), (16, 16, 80), (16, 16, 104)]

# name -> (function of the ops and a Samples, head geometry)
CASES = {}


def assert_matches(ops, name, arguments):
    """Half precision may err twice as much as the reference does in it, both measured against float32."""
    dtype, spec = arguments[0].dtype, getattr(reference, name)
    tensors = [value for value in arguments if isinstance(value, torch.Tensor)]
    if isinstance(arguments[-1], PagedBatch):  # A recurrent state is compared as a result.
        tensors = [tensor for tensor in tensors if tensor is not arguments[-3]]
    before = [tensor.clone() for tensor in tensors]
    exact = outputs(spec, [on_cpu(value, torch.float32) for value in arguments])
    rounded = outputs(spec, [on_cpu(v, v.dtype if isinstance(v, torch.Tensor) else dtype) for v in arguments])
    for got, want, baseline in zip(outputs(getattr(ops, name), arguments), exact, rounded, strict=True):
        assert (got.shape, got.dtype, got.device) == (want.shape, baseline.dtype, arguments[0].device)
        if want.numel():
            error = (got.cpu().float() - want).abs().max()
            limit = 2 * (baseline.float() - want).abs().max() + 5e-6 * want.abs().max()
            assert error <= limit, f"{name}: error {error:.2e}, limit {limit:.2e}"
    if name != "write_kv":
        torch.testing.assert_close(tensors, before, rtol=0, atol=0, equal_nan=True)


def compare(name, label, build, geometry=(4, 2, 32)):
    """Add a case in which op `name` must match the reference on the arguments that `build` makes."""
    CASES[f"{name}-{label}"] = (lambda ops, s: assert_matches(ops, name, build(s)), geometry)


def case(function):
    CASES[function.__name__] = (function, (4, 2, 32))
    return function


def run_case(name, ops, device, dtype):
    function, geometry = CASES[name]
    function(ops, Samples(device, dtype, *geometry))


def strided(s, rows, width):
    return 3 * s.normal(rows, width) if rows < 2 else (3 * s.normal(rows, width + 16))[:, :width]


def add_row_cases(rows, width):
    label, x = f"{rows}x{width}", partial(strided, rows=rows, width=width)
    compare("rms_norm", label, lambda s: (x(s), s.normal(width), 1e-6))
    compare("add_rms_norm", label, lambda s: (x(s), s.normal(rows, width), s.normal(width), 1e-6))
    compare("layer_norm", label, lambda s: (x(s), s.normal(width), s.normal(width), 1e-6))
    compare("silu_and_mul", label, lambda s: (strided(s, rows, 2 * width),))
    compare("quick_gelu", label, lambda s: (x(s),))


for rows, width in [(0, 96), (1, 1536), (131, 96), (7, 131), (3, 3584), (2, 8192)]:
    add_row_cases(rows, width)
compare("rms_norm", "vector", lambda s: (s.normal(96), s.normal(96), 1e-6))
compare("rms_norm", "four-axes", lambda s: (s.normal(3, 2, 5, 96).transpose(0, 1), s.normal(96), 1e-6))
compare("rms_norm", "squares-overflow-half", lambda s: (1000 * s.normal(3, 96), s.normal(96), 1e-6))
compare("rms_norm", "eps-matters", lambda s: (s.normal(3, 96) / 1000, s.normal(96), 1e-5))
compare("layer_norm", "eps-matters", lambda s: (s.normal(3, 96) / 1000, s.normal(96), s.normal(96), 1e-5))
compare("silu_and_mul", "saturated", lambda s: (40 * s.normal(3, 192),))
compare("quick_gelu", "saturated", lambda s: (400 * s.normal(3, 96),))

for geometry in DECODERS + TOWERS:
    compare("rotary", "-".join(map(str, geometry)), lambda s: s.rotary(13), geometry)
for geometry in DECODERS:
    label = "-".join(map(str, geometry))
    compare("rms_norm", label, lambda s: (s.qkv(5)[1], s.normal(s.head_dim), 1e-6), geometry)
    compare("write_kv", label, lambda s: s.write_kv(19), geometry)
    compare("attention_rows", label, lambda s: s.attention_rows([40, 0, 66], 67), geometry)
    compare("paged_attention", label, lambda s: s.paged_attention([(1, 35), (5, 38)]), geometry)
compare("rotary", "empty", lambda s: s.rotary(0))
compare("write_kv", "empty", lambda s: s.write_kv(0))
compare("attention_rows", "empty", lambda s: s.attention_rows([], 5))
compare("attention_rows", "many", lambda s: s.attention_rows(range(100, 131), 131))

# Each sequence is (queries, context length).
BATCHES = {
    "prefill": [(131, 131)],
    "chunk": [(45, 131)],
    "tile-edges": [(64, 64), (16, 32), (2, 33), (65, 96)],
    "decode-edges": [(1, length) for length in (1, 15, 16, 17, 32, 33, 63, 64, 65, 257, 513)],
    "mixed": [(1, 300), (1, 1), (3, 3), (1, 50), (1, 1), (37, 70), (2, 17), (1, 16)],
}
for label, sequences in BATCHES.items():
    compare("paged_attention", label, partial(Samples.paged_attention, sequences=sequences))
compare("paged_attention", "odd-group", lambda s: s.paged_attention([(40, 57), (19, 19)]), (7, 1, 32))
compare("paged_attention", "padded-head", lambda s: s.paged_attention([(1, 40), (9, 40)]), (2, 1, 80))
compare("paged_attention", "large-group", lambda s: s.paged_attention([(1, 40), (9, 40)]), (20, 1, 32))


# Tokens, outputs, inputs and group size. Up to 64 tokens take the fused kernel.
for sizes in [(0, 8, 32, 32), (1, 40, 1152, 128), (19, 131, 192, 64), (64, 33, 96, 32), (65, 40, 384, 128)]:
    compare("linear_int4", "-".join(map(str, sizes)), lambda s, sizes=sizes: s.linear_int4(*sizes))
compare("linear_int4", "no-bias", lambda s: s.linear_int4(2, 64, 256, 128, bias=False))


compare("linear_int4", "float32-fused", lambda s: (*s.linear_int4(3, 70, 256, 128), torch.float32))
compare("linear_int4", "float32-panels", lambda s: (*s.linear_int4(65, 40, 128, 128), torch.float32))

for label, (build, geometry) in HYBRID_CASES.items():
    compare(*label.split("-", 1), build, geometry)


@case
def int4_sums_reach_float32_unrounded(ops, s):
    """Whole inputs and scales of a sixteenth keep every sum exact in float32, with too many bits for half."""
    for tokens in 3, 65:
        x, weight, _ = s.linear_int4(tokens, 40, 256, 128)
        x, weight = (30 * x).round(), replace(weight, scales=torch.full_like(weight.scales, 1 / 16))
        exact = x.cpu().double() @ weight.dequantize().cpu().double().T
        assert torch.equal(ops.linear_int4(x, weight, None, torch.float32).cpu(), exact.float())


@case
def int4_in_several_panels(ops, s):
    with mock.patch("workbench_kernels.triton.linear_int4._PANEL_WEIGHTS", 32 * 96):
        assert_matches(ops, "linear_int4", s.linear_int4(70, 75, 96, 32))


@case
def int4_rows_ignore_their_neighbours(ops, s):
    x, weight, bias = s.linear_int4(40, 32, 384, 128)
    assert torch.equal(ops.linear_int4(x[17:18], weight, bias), ops.linear_int4(x, weight, bias)[17:18])


@case
def prefill_in_several_sdpa_blocks(ops, s):
    with mock.patch("workbench_kernels.triton.sdpa_prefill._QUERY_BLOCK", 16):
        assert_matches(ops, "paged_attention", s.paged_attention([(1, 9), (33, 50), (17, 17)]))


@case
def peaked_scores(ops, s):
    """Scores of over 100 overflow exp unless the running maximum is carried across tiles and spans."""
    q, k_cache, v_cache, batch, _ = s.paged_attention([(1, 600), (5, 100)])
    # Small whole numbers keep the scores exact, so that only the softmax is on trial.
    q, k_cache = q.round(), k_cache.round()
    q[..., 0], k_cache[..., 0] = 32, k_cache[..., 0] * 0 + 16
    assert_matches(ops, "paged_attention", (q, k_cache, v_cache, batch, 0.25))


@case
def decode_ignores_its_neighbours_and_the_table_width(ops, s):
    q, k_cache, v_cache, batch, scale = s.paged_attention([(1, 300), (1, 700), (4, 9)])
    table = batch.block_table[:1, :19]
    alone = PagedBatch(table, batch.query_starts[:2], batch.context_lens[:1], (0, 1), (300,), 1)
    together = ops.paged_attention(q, k_cache, v_cache, batch, scale)
    assert torch.equal(ops.paged_attention(q[:1], k_cache, v_cache, alone, scale), together[:1])


@case
def offsets_past_two_to_the_31(ops, s):
    # Only the pages in use are touched, so on a CPU the pool stays virtual.
    page = s.kv_heads * PAGE_SIZE * s.head_dim
    pool = torch.empty(2**31 + 2 * page, dtype=s.dtype, device=s.device)
    strides = (page, 2**30, PAGE_SIZE * s.head_dim, s.head_dim, 1)
    far = pool.as_strided((2, 3, s.kv_heads, PAGE_SIZE, s.head_dim), strides)
    near = s.normal(*far.shape)
    q, k, v = s.qkv(40)
    slots = torch.arange(40, device=s.device)
    ints = partial(torch.tensor, dtype=torch.int32, device=s.device)
    batch = PagedBatch(ints([[0, 1, 2]] * 2), ints([0, 1, 4]), ints([40, 40]), (0, 1, 4), (40, 40), 1)
    results = []
    for caches in (far, near):
        ops.write_kv(k, v, *caches, slots)
        rows = ops.attention_rows(q[:1], caches[0], batch.block_table[0], ints([39]), 40, 0.2)
        results.append((ops.paged_attention(q[:4], *caches, batch, 0.2), rows))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def capture(step, device):
    """A step's result and a function that repeats its launches: a CUDA graph, or a recording of them."""
    if device.type == "cuda":
        step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return step(), graph.replay
    from workbench_kernels.triton import launch

    with mock.patch.object(launch, "run") as run:
        result = step()
    return result, lambda: [launch.run(*call.args, **call.kwargs) for call in run.call_args_list]


@case
def graph_replays_at_any_length(ops, s):
    s = Samples(s.device, s.dtype, 2, 1, 32)
    q, k_cache, v_cache, batch, scale = s.paged_attention([(1, 8209), (1, 1)])
    # The second row is padding: one token on page 0.
    batch.block_table[1], k_cache[0, :, 0], v_cache[0, :, 0] = 0, 0.5, 0.5
    batch.context_lens[0] = 1
    stale = replace(batch, host_context_lens=(1, 1))
    out, replay = capture(lambda: ops.paged_attention(q, k_cache, v_cache, stale, scale), s.device)
    replayed = mock.Mock(paged_attention=lambda *_: (replay(), out)[1])
    for length in (8209, 16, 17, 257, 1100):
        batch.context_lens[0] = length
        current = replace(batch, host_context_lens=(length, 1))
        assert_matches(replayed, "paged_attention", (q, k_cache, v_cache, current, scale))


def replaying(ops, name, arguments, device):
    """Ops whose op `name` replays what it launched for these arguments."""
    out, replay = capture(lambda: getattr(ops, name)(*arguments), device)
    return mock.Mock(**{name: lambda *_: (replay(), out)[1]})


@case
def graph_replays_with_any_slots(ops, s):
    s, decodes = Samples(s.device, s.dtype, 2, 1, 16), [(1, 5), (1, 9)]
    for name, arguments in [
        ("causal_conv", s.causal_conv(decodes, 40)),
        ("delta_rule", s.delta_rule(decodes)),
    ]:
        *inputs, state, slots, batch = arguments
        replayed = replaying(ops, name, arguments, s.device)
        slots.add_(1).remainder_(3)
        batch.context_lens[1], state[int(slots[1])] = 1, torch.nan
        assert_matches(replayed, name, (*inputs, state, slots, replace(batch, host_context_lens=(5, 1))))


@case
def graph_replays_with_any_experts(ops, s):
    for name, weight in [("grouped_linear", s.normal(5, 8, 32)), ("grouped_linear_fp8", s.fp8(5, 8, 32))]:
        arguments = s.grouped_linear(weight, 3, 2, False)
        replayed = replaying(ops, name, arguments, s.device)
        arguments[2].add_(2).remainder_(5)
        assert_matches(replayed, name, arguments)


@case
def a_row_of_nan_chooses_experts_that_exist(ops, s):
    assert ops.route(s.normal(1, 5) * torch.nan, 3)[1].tolist() == [[0, 1, 2]]


@case
def self_check_passes(ops, s):
    # The interpreter would take minutes over the extra ops' samples, and has cases of its own for them.
    names = [name for name in OP_NAMES if s.device.type == "cuda" or name not in EXTRA_OPS]
    checks = check_ops(ops, s.device, s.dtype, heads=2, kv_heads=1, head_dim=64, names=names)
    assert {name: str(check) for name, check in checks.items() if not check.ok} == {}


def wants_invariance(name):
    """Whether a case is for the ops that `batch_invariant=True` chooses."""
    return name.startswith("one_order")


@case
def one_order_in_products(ops, s):
    x, packed, bias = s.linear_int4(70, 40, 192, 64)
    for name, weight in (
        ("linear", s.normal(40, 192)),
        ("linear_int4", packed),
        ("linear_fp8", s.fp8(40, 192)),
    ):
        with mock.patch("workbench_kernels.triton.linear_int4._TOKENS_AT_ONCE", 48):
            assert_matches(ops, name, (x, weight, bias))
            product = partial(getattr(ops, name), weight=weight, bias=bias, out_dtype=torch.float32)
            op_cases.assert_rows_ignore_their_batch(product, x, [1, 17])
    assert_matches(ops, "linear", (x.float()[:, :4], s.normal(40, 4).float(), None))  # as in a LoRA


@case
def one_order_in_attention(ops, s):
    s = Samples(s.device, s.dtype, 2, 1, 32)
    assert_matches(ops, "paged_attention", s.paged_attention([(1, 70), (1, 1), (19, 40)]))
    op_cases.assert_attention_ignores_chunks(ops, s, [0, 1, 31, 32, 33, 69, 70])
    out, replay = capture(
        partial(ops.paged_attention, *(given := s.paged_attention([(1, 70)] * 2))), s.device
    )
    given[3].context_lens[0] = 17
    replay()
    assert torch.equal(
        out, ops.paged_attention(*given[:3], replace(given[3], host_context_lens=(17, 70)), given[4])
    )


@case
def one_order_in_vision_attention(ops, s):
    s = Samples(s.device, s.dtype, 2, 2, 24)
    assert_matches(ops, "varlen_attention", s.varlen_attention([1, 131, 9]))
    op_cases.assert_segments_ignore_each_other(ops, s, [9, 40])


@case
def one_order_in_the_rest(ops, s):
    op_cases.assert_delta_rule_ignores_chunks(ops, s, [0, 3, 4, 9])
    for tanh in False, True:
        assert_matches(ops, "gelu", (torch.cat([3 * s.normal(5, 231), 100 * s.normal(1, 231)]), tanh))
    logits = 5 * s.normal(3, 4499).float()
    torch.testing.assert_close(ops.log_softmax(logits), logits.double().log_softmax(-1).float())
    op_cases.assert_rows_ignore_their_batch(ops.log_softmax, logits, [1, 2])
    logits[:, 1:] = -torch.inf
    assert torch.equal(ops.log_softmax(logits), logits.log_softmax(-1))


# The interpreter runs every case with an A100's tiles, and in float16 these with a T4's and an H100's too.
_ATTENTION = [
    f"paged_attention-{label}" for label in ("12-2-128", "tile-edges", "mixed", "odd-group", "padded-head")
] + ["peaked_scores"]
_T4_ONLY = ["attention_rows-12-2-128", "prefill_in_several_sdpa_blocks", *(n for n in CASES if "int4" in n)]
OTHER_CARDS = {75: [*_ATTENTION, *_T4_ONLY, "one_order_in_attention"], 90: _ATTENTION}


def interpreter_cases(dtype_name):
    """(compute capability, case name) pairs."""
    cards = {80: CASES} | (OTHER_CARDS if dtype_name == "float16" else {})
    return [(capability, name) for capability, names in cards.items() for name in names]
