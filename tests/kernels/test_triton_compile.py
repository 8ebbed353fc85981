"""Every kernel compiles, and fits the card, with the signatures that the real models launch."""

import importlib
import pkgutil
import re
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import pytest
import torch

triton = pytest.importorskip("triton")

import workbench_kernels.triton  # noqa: E402
from tests.kernels.triton_launches import card, loop_instructions, recorded_launches, resources  # noqa: E402
from workbench_kernels import PAGE_SIZE, Fp8Matrix, PagedBatch, Segments, select_ops  # noqa: E402
from workbench_kernels.contract import Draws  # noqa: E402
from workbench_kernels.int4 import Int4Matrix  # noqa: E402
from workbench_kernels.integer import IntegerMatrix  # noqa: E402

# The most shared memory that one block may ask for, by compute capability.
SHARED_LIMITS = {75: 64 * 1024, 80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
MATMUL_KERNELS = {"prefill_kernel", "decode_kernel", "scores_kernel", "int4_product_kernel"}
MATMUL_KERNELS |= {"delta_chunk_kernel", "grouped_product_kernel", "segment_kernel"}


@dataclass(frozen=True)
class Shape:
    heads: int
    kv_heads: int
    mlp: int
    head_dim: int = 128
    vision_heads: int = 16
    vision_head_dim: int = 80


QWEN_2B, QWEN_7B, QWEN_72B = Shape(12, 2, 8960), Shape(28, 4, 18944), Shape(64, 8, 29568)
SMOLVLM = Shape(9, 3, 1536, 64, 12, 64)
VOCABULARY = 151936


def step(shape, dtype, tokens=300, decodes=2, pages=2048, offset=0, capability=80):
    """The launches of a decoder layer, a vision block and the sampler. A new op needs one more call here."""
    with card(capability):
        ops = select_ops(torch.device("cuda"), dtype, self_check=False)

    def empty(*size, dtype=dtype):
        return torch.empty(size, dtype=dtype, device="meta")

    def ints(*size, dtype=torch.int32):
        return empty(offset + torch.Size(size).numel(), dtype=dtype)[offset:].view(size)

    def project(counts, head_dim):
        q, k, v = empty(tokens, sum(counts), head_dim).split(counts, dim=1)
        return *ops.rotary(q, k, *empty(2, tokens, head_dim // 2, dtype=torch.float32)), v

    def int4(rows, outputs, inputs, bias=None, out_dtype=None):
        group = 128 if inputs % 128 == 0 else 32
        codes, zeros = (empty(outputs, inputs // per, dtype=torch.uint8) for per in (2, group))
        ops.linear_int4(empty(rows, inputs), Int4Matrix(codes, zeros, zeros.float()), bias, out_dtype)

    sequences = decodes + (tokens > decodes)
    batch = PagedBatch(ints(sequences, pages), ints(sequences + 1), ints(sequences), (), (), decodes)
    caches = empty(2, 4096, shape.kv_heads, PAGE_SIZE, shape.head_dim)
    x = empty(tokens, shape.heads * shape.head_dim)
    patches = empty(tokens, shape.vision_heads * shape.vision_head_dim)
    with recorded_launches() as launches:
        ops.rms_norm(x, x[0], 1e-6)
        ops.add_rms_norm(x, x, x[0], 1e-6)
        q, k, v = project([shape.heads, shape.kv_heads, shape.kv_heads], shape.head_dim)
        ops.rms_norm(q, q[0, 0], 1e-6)
        ops.write_kv(k, v, *caches, ints(tokens, dtype=torch.int64))
        ops.paged_attention(q, *caches, batch, 0.1)
        ops.attention_rows(q, caches[0], ints(pages), ints(tokens), pages * PAGE_SIZE - offset, 0.1)
        ops.silu_and_mul(empty(tokens, 2 * shape.mlp))
        for rows in tokens, *(min(tokens, most) for most in (64, 32, 16, 1)):
            int4(rows, x.shape[1], x.shape[1], x[0])
            int4(rows, x.shape[1], shape.mlp)
        int4(1, x.shape[1], x.shape[1], out_dtype=torch.float32)
        ops.layer_norm(patches, patches[0], patches[0], 1e-6)
        project([shape.vision_heads] * 3, shape.vision_head_dim)
        ops.quick_gelu(empty(tokens, 4 * patches.shape[1]))
        logits, settings, penalties = (empty(sequences, n, dtype=torch.float32) for n in (VOCABULARY, 4, 3))
        slots = empty(sequences, dtype=torch.int64)
        ops.penalise(logits, empty(*logits.shape, dtype=torch.int32), slots, penalties)
        ops.draw(logits, Draws(settings, np.ones((sequences, 4), np.float32)), slots)
    return launches


def hybrid_step(dtype, tokens=4096, decodes=2, offset=0, capability=80, heads=16, kv_heads=2):
    """The launches that Qwen3.5-35B-A3B adds: a delta net, gated attention at head size 256, and experts."""
    with card(capability):
        ops = select_ops(torch.device("cuda"), dtype, self_check=False)

    def empty(*size, dtype=dtype):
        return torch.empty(size, dtype=dtype, device="meta")

    def ints(*size):
        return empty(offset + torch.Size(size).numel(), dtype=torch.int32)[offset:].view(size)

    def fp8(*size):
        return Fp8Matrix(empty(*size, dtype=torch.uint8), wide(*size[:-2], size[-2] // 128, size[-1] // 128))

    def integer(bits, *size):
        tensors = (empty(*shape, dtype=kind) for kind, shape in IntegerMatrix.layout(bits, size).values())
        return IntegerMatrix(*tensors, bits, size)

    wide, sequences = partial(empty, dtype=torch.float32), decodes + (tokens > decodes)
    batch = PagedBatch(ints(sequences, 64), ints(sequences + 1), ints(sequences), (), (), decodes)
    x, gates = empty(tokens, 2048), (*empty(tokens, 64).chunk(2, 1), wide(32), wide(32))
    with recorded_launches() as launches:
        mixed = ops.causal_conv(
            empty(tokens, 8192), empty(4, 8192), empty(9, 3, 8192), ints(sequences), batch
        )
        q, k, v = mixed.view(tokens, 64, 128).split([16, 16, 32], 1)
        out = ops.delta_rule(q, k, v, *gates, wide(9, 32, 128, 128), ints(sequences), batch)
        ops.delta_rows(q, k, *gates, ints(tokens))
        ops.gated_rms_norm(out, v, empty(128), 1e-6)
        q, gate = empty(tokens, heads, 512).chunk(2, 2)
        q, _ = ops.rotary(q, empty(tokens, kv_heads, 256), *wide(2, tokens, 32))
        caches = empty(2, 4096, kv_heads, PAGE_SIZE, 256)
        ops.sigmoid_mul(ops.paged_attention(q, *caches, batch, 0.1), gate)
        ops.attention_rows(q, caches[0], ints(64), ints(tokens), 1000, 0.1)
        weights, chosen = ops.route(empty(tokens, 256), 8)
        ops.grouped_linear(x[:1], empty(256, 1024, 2048), chosen[:1])
        ops.grouped_linear(x, empty(256, 1024, 2048), chosen)
        ops.linear_fp8(x[:1], fp8(8192, 2048), None)
        ops.linear_integer(x[:1], integer(4, 8192, 2048), None)
        ops.grouped_linear_integer(x, integer(8, 256, 1024, 2048), chosen)
        out = ops.grouped_linear_fp8(empty(tokens * 8, 512), fp8(256, 2048, 512), chosen)
        ops.sum_experts(out, weights, x, x[:, :1])
    return launches


def invariant_step(dtype, tokens=300, decodes=2, capability=80):
    """The launches that `batch_invariant=True` adds or changes, at Qwen2-VL-2B's shapes."""
    with card(capability):
        ops = select_ops(torch.device("cuda"), dtype, self_check=False, batch_invariant=True)
    empty = partial(torch.empty, dtype=dtype, device="meta")
    ints, sequences = partial(empty, dtype=torch.int32), decodes + (tokens > decodes)
    batch = PagedBatch(ints(sequences, 64), ints(sequences + 1), ints(sequences), (), (), decodes)
    x, zeros = empty(tokens, 1536), empty(1536, 12, dtype=torch.uint8)
    with recorded_launches() as launches:
        ops.linear(x, empty(2048, 1536), empty(2048))
        ops.linear_int4(x, Int4Matrix(empty(1536, 768, dtype=torch.uint8), zeros, zeros.float()), x[0])
        ops.paged_attention(empty(tokens, 12, 128), *empty(2, 4096, 2, PAGE_SIZE, 128), batch, 0.1)
        ops.varlen_attention(*empty(3, tokens, 16, 80), Segments(ints(2), (tokens,)), 0.1)
        ops.gelu(x, tokens > 1)
        ops.log_softmax(empty(sequences, VOCABULARY, dtype=torch.float32))
    return launches


@cache
def distinct_launches(capability):
    usual = torch.float16 if capability == 75 else torch.bfloat16
    on_card = partial(step, capability=capability)
    launches = [launch for shape in (QWEN_2B, QWEN_7B, QWEN_72B) for launch in on_card(shape, usual)]
    # Other dtypes and head sizes change the tiles of the matmul kernels, and little in the rest.
    for shape, dtype in [(QWEN_2B, torch.float32), (QWEN_2B, torch.float16), (SMOLVLM, usual)]:
        launches += [launch for launch in on_card(shape, dtype) if launch.kernel.__name__ in MATMUL_KERNELS]
    launches += hybrid_step(usual, capability=capability) + invariant_step(usual, capability=capability)
    if capability == 89:  # Of the cards that are likely to run these in float32, it has least shared memory.
        launches += [one for one in hybrid_step(torch.float32) if one.kernel.__name__ in MATMUL_KERNELS]
    return list({launch.signature(): launch for launch in launches}.values())


def kernel_names():
    package = workbench_kernels.triton
    modules = [
        importlib.import_module(f"{package.__name__}.{m.name}")
        for m in pkgutil.iter_modules(package.__path__)
    ]
    return sorted({name for module in modules for name in vars(module) if name.endswith("_kernel")})


@pytest.mark.parametrize("capability", SHARED_LIMITS)
@pytest.mark.parametrize("name", kernel_names())
def test_kernel_compiles_and_fits(name, capability):
    launches = [launch for launch in distinct_launches(capability) if launch.kernel.__name__ == name]
    unused_on_a_t4 = capability == 75 and name == "delta_chunk_kernel"
    assert launches or unused_on_a_t4, f"step() never launches {name}"
    for launch in launches:
        compiled = launch.compile(capability)
        dtype, used = launch.args[0].dtype, resources(compiled)
        where = f"{dtype} {launch.options} {used}"
        assert compiled.metadata.shared + used["SHARED"] <= SHARED_LIMITS[capability], where
        # These two are known to spill, which costs them speed. docs/internals/kernels.md says so.
        wide_head = launch.options.get("HEAD_DIM") == 256
        spills = name == "delta_chunk_kernel" or (name == "scores_kernel" and capability == 75 and wide_head)
        assert used["LOCAL"] == 0 and used["STACK"] <= (256 if spills else 0), where
        assert used["REG"] * 32 * compiled.metadata.num_warps <= 65536, where
        # In float32, a tensor-core instruction would mean TF32.
        tensor_cores = bool(re.search(r"\bmma\.sync|\bwgmma\.mma_async", compiled.asm["ptx"]))
        assert tensor_cores == (name in MATMUL_KERNELS and dtype != torch.float32 and capability > 75), where


def test_a_t4_keeps_triton_for_all_but_prefill_and_says_so():
    with card(75):
        t4 = select_ops(torch.device("cuda"), torch.float16, self_check=False).choices["paged_attention"]
    assert t4.backend == "triton" and "prefill by torch's float16 SDPA" in t4.reason
    old, new = ({one.kernel.__name__ for one in step(QWEN_2B, torch.float16, capability=c)} for c in (75, 80))
    assert new - old == {"prefill_kernel"}


@pytest.mark.parametrize(
    ("capability", "dtype", "cause"),
    [(70, torch.float16, "capability 7.5, above that of Card"), (75, torch.bfloat16, "Card has no bfloat16")],
)
def test_a_card_that_cannot_run_the_kernels_gets_a_warning(monkeypatch, capability, dtype, cause):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Card")
    with card(capability), pytest.warns(RuntimeWarning, match=cause):
        ops = select_ops(torch.device("cuda"), dtype, self_check=False)
    assert all(choice.backend != "triton" for choice in ops.choices.values())


def int4_product(capability, dtype, rows):
    """The launch for groups of 128 weights."""
    launches = step(QWEN_2B, dtype, rows, 1, capability=capability)
    return next(launch for launch in launches if launch.kernel.__name__ == "int4_product_kernel")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("capability", [80, 90])
def test_the_int4_loop_is_short(capability, dtype):
    def instructions_per_32_weights(rows):
        launch = int4_product(capability, dtype, rows)
        assert launch.grid[1] == 1, "a weight is widened more than once"
        compiled = launch.compile(capability)
        per_thread = launch.options["COLUMNS"] * launch.options["PIECE"] / (32 * compiled.metadata.num_warps)
        loop = loop_instructions(compiled)
        assert any("MMA" in text for text in loop) and not any("I2F" in text for text in loop)
        return 32 * len(loop) / per_thread

    assert instructions_per_32_weights(1) <= 147
    assert instructions_per_32_weights(64) <= 2 * 147


@pytest.mark.parametrize(("dtype", "base"), [(torch.bfloat16, 128), (torch.float16, 1024)])
def test_the_int4_assembly_widens_every_pair_of_bytes(dtype, base):
    """The interpreter skips the assembly, so its compiled text is run here, by the PTX manual's rules."""
    ptx = int4_product(80, dtype, 1).compile(80).asm["ptx"]
    block = re.search(r"\.reg \.b32 shifted;(.*?)}", ptx, re.DOTALL)[1]
    program = [line.replace(",", " ").split() for line in re.findall(r"^\s*(\w.*);", block, re.MULTILINE)]
    pairs = torch.cartesian_prod(torch.arange(256), torch.arange(256))
    registers = {program[0][2]: pairs[:, 0] | pairs[:, 1] << 16}
    for opcode, target, *sources in program:
        a, b, *rest = (registers[name] if name in registers else int(name, 16) for name in sources)
        if opcode == "shr.u32":
            registers[target] = a >> b
        else:
            assert opcode == "lop3.b32"
            c, table = rest
            rows = [row for row in range(8) if table >> row & 1]
            terms = [(a if r & 4 else ~a) & (b if r & 2 else ~b) & (c if r & 1 else ~c) for r in rows]
            registers[target] = sum(terms)
    low, high = (registers[line[1]].int().view(dtype).view(-1, 2) for line in (program[0], program[-1]))
    assert torch.equal(low.long(), base + pairs % 16) and torch.equal(high.long(), base + pairs // 16)


def test_no_length_or_alignment_causes_a_recompile():
    known = {launch.signature() for launch in step(QWEN_2B, torch.bfloat16)}
    for tokens, decodes, pages, offset in [(1, 1, 1, 1), (16, 16, 16, 0), (131, 0, 9, 3), (8192, 1, 625, 2)]:
        launches = step(QWEN_2B, torch.bfloat16, tokens, decodes, pages, offset)
        assert [launch.kernel.__name__ for launch in launches if launch.signature() not in known] == []


def test_no_length_or_head_count_recompiles_a_hybrid_model():
    known = {one.signature() for tokens in (3, 4096) for one in hybrid_step(torch.bfloat16, tokens)}
    for tokens, decodes, offset, heads in [(1, 1, 1, (8, 2)), (16, 16, 0, (16, 4)), (131, 0, 3, (24, 4))]:
        launches = hybrid_step(torch.bfloat16, tokens, decodes, offset, 80, *heads)
        assert [launch.kernel.__name__ for launch in launches if launch.signature() not in known] == []


def test_batch_invariance_runs_one_binary_for_any_number_of_tokens():
    """So only the place of a row in its tile is left to change, and the interpreter's cases cover that."""
    known = {launch.signature() for launch in invariant_step(torch.bfloat16)}
    assert len(known) == 7
    for tokens, decodes in (1, 1), (16, 16), (17, 0), (65, 1), (8192, 3):
        assert {launch.signature() for launch in invariant_step(torch.bfloat16, tokens, decodes)} == known


def test_grids_are_within_cuda_limits_at_the_largest_sizes():
    launches = step(replace(QWEN_72B, kv_heads=64), torch.bfloat16, 200_000, 1024, 16384)
    for launch in (
        launches + hybrid_step(torch.bfloat16, 200_000, 1024) + invariant_step(torch.bfloat16, 200_000)
    ):
        assert launch.grid[0] < 2**31 and all(side <= 65535 for side in launch.grid[1:])
