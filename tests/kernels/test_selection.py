"""Which back end serves each op, and the self-check that can overrule it."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from workbench_kernels import Choice, reference, select_ops, selection
from workbench_kernels.contract import OP_NAMES
from workbench_kernels.selfcheck import check_ops

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
TRITON_OPS = set(OP_NAMES) - {"linear", "varlen_attention", "penalise", "draw"}


def served_by(ops, backend):
    return {name for name, choice in ops.choices.items() if choice.backend == backend}


def failing(ops, dtype=torch.float32):
    checks = check_ops(ops, CPU, dtype, heads=4, kv_heads=2, head_dim=32)
    assert tuple(checks) == OP_NAMES
    return {name: check for name, check in checks.items() if not check.ok}


@pytest.mark.parametrize("device", [CPU, CUDA])
def test_reference_serves_everything_when_asked(device):
    ops = select_ops(device, torch.float32, "reference")
    assert all(getattr(ops, name) is getattr(reference, name) for name in OP_NAMES)
    assert served_by(ops, "reference") == set(OP_NAMES)


def test_an_unknown_set_is_refused():
    with pytest.raises(ValueError, match=r"'fast'.*auto, reference, triton"):
        select_ops(CPU, torch.float32, "fast")


def test_cuda_choices_need_no_card():
    pytest.importorskip("triton")
    from tests.kernels.triton_launches import recorded_launches

    ops = select_ops(CUDA, torch.bfloat16, self_check=False)
    assert served_by(ops, "triton") == TRITON_OPS
    assert "cuBLAS" in ops.choices["linear"].reason
    with FakeTensorMode(), recorded_launches() as launches:
        out = ops.silu_and_mul(torch.empty(3, 64, dtype=torch.bfloat16, device=CUDA))
    assert out.is_cuda and out.shape == (3, 32) and len(launches) == 1


def test_triton_on_a_cpu_needs_the_interpreter():
    pytest.importorskip("triton")
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        select_ops(CPU, torch.float32, "triton")


def test_a_cpu_takes_what_the_cpu_kernels_offer(monkeypatch):
    offered = {"linear": (print, Choice("cpu", "because"))}
    monkeypatch.setitem(sys.modules, "workbench_kernels.cpu", SimpleNamespace(offer=lambda *_: offered))
    ops = select_ops(CPU, torch.float32)
    assert ops.linear is print and served_by(ops, "reference") == set(OP_NAMES) - {"linear"}


@pytest.mark.parametrize(
    ("device", "backend", "package"), [(CPU, "cpu", "numba"), (CUDA, "triton", "triton")]
)
def test_a_missing_compiler_is_reported(monkeypatch, device, backend, package):
    for name in [name for name in sys.modules if name.startswith(f"workbench_kernels.{backend}")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.warns(RuntimeWarning, match=f"install {package}"):
        ops = select_ops(device, torch.float32)
    assert served_by(ops, "reference") == set(OP_NAMES)
    assert f"install {package}" in ops.choices["rotary"].reason


def test_a_card_swaps_out_only_the_op_that_fails(monkeypatch):
    offered = {
        "rotary": (lambda q, k, cos, sin: reference.rotary(q, k, cos, -sin), Choice("triton", "wrong")),
        "quick_gelu": (lambda x: reference.quick_gelu(x), Choice("triton", "right")),
    }
    monkeypatch.setitem(sys.modules, "workbench_kernels.triton", SimpleNamespace(offer=lambda *_: offered))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        selection, "check_ops", lambda ops, _, dtype, **rest: check_ops(ops, CPU, dtype, **rest)
    )
    with pytest.warns(RuntimeWarning, match="triton kernel for rotary failed its self-check"):
        ops = select_ops(CUDA, torch.float32)
    assert ops.rotary is reference.rotary and "self-check" in ops.choices["rotary"].reason
    assert served_by(ops, "triton") == {"quick_gelu"}
    assert served_by(select_ops(CUDA, torch.float32, self_check=False), "triton") == set(offered)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_alone_passes_the_self_check(dtype):
    assert failing(select_ops(CPU, dtype, "reference"), dtype) == {}


def shifted_pages(q, k_cache, v_cache, batch, scale):
    shifted = replace(batch, block_table=batch.block_table.roll(1, 1))
    return reference.paged_attention(q, k_cache, v_cache, shifted, scale)


FAULTS = {
    "paged_attention": shifted_pages,
    "write_kv": lambda *_: None,
    "quick_gelu": lambda x: x * torch.nan,
    "rms_norm": lambda x, weight, eps: reference.rms_norm(x, weight, eps)[None],
    # float16 keeps as many digits as TF32.
    "linear": lambda x, weight, bias: reference.linear(x.half().float(), weight, bias),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_self_check_finds_a_fault(name):
    ops = replace(select_ops(CPU, torch.float32, "reference"), **{name: FAULTS[name]})
    assert set(failing(ops)) == {name}


def test_the_self_check_reports_an_exception():
    ops = replace(select_ops(CPU, torch.float32, "reference"), rotary=lambda *_: 1 / 0)
    assert str(failing(ops)["rotary"]) == "ZeroDivisionError: division by zero"
