"""Which back end serves each op, and the self-check that can overrule it."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from workbench_kernels import Choice, cpu, reference, select_ops, selection, selfcheck
from workbench_kernels.contract import EXTRA_OPS, OP_NAMES
from workbench_kernels.cpu import target
from workbench_kernels.cpu.tape import Tape
from workbench_kernels.selfcheck import check_ops

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
TRITON_OPS = set(OP_NAMES) - {"linear", "varlen_attention", "gelu", "log_softmax"}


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
    ops = select_ops(CPU, torch.float32, self_check=False)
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


@pytest.fixture
def checks(monkeypatch, tmp_path):
    """The self-checks that are run, on a machine that has recorded none."""
    monkeypatch.setattr(target, "cache_folder", lambda: tmp_path / "cache")
    (tmp_path / "cache").mkdir()
    monkeypatch.setattr(selection, "check_ops", Mock(wraps=check_ops))
    return selection.check_ops


def select_small(dtype=torch.float32, head_dim=32):
    return select_ops(CPU, dtype, heads=2, kv_heads=1, head_dim=head_dim)


@pytest.mark.filterwarnings("error")
def test_a_cpu_is_checked_once_for_each_build_dtype_and_head_size(checks, monkeypatch, tmp_path):
    assert served_by(select_small(), "cpu") == set(OP_NAMES) - {"attention_rows", "log_softmax"}
    [record] = (tmp_path / "cache").iterdir()
    record.write_bytes(b"\xff damaged")
    assert select_small() == select_small() and checks.call_count == 1
    select_small(head_dim=16)
    select_small(torch.bfloat16)
    monkeypatch.setattr(target, "BUILD", "another processor")
    select_small(torch.bfloat16)
    assert checks.call_count == 4


def test_only_the_extra_ops_that_a_model_names_are_checked(checks):
    select_small(torch.bfloat16)
    assert not set(checks.call_args.kwargs["names"]) & set(EXTRA_OPS)
    select_ops(CPU, torch.bfloat16, heads=2, kv_heads=1, head_dim=32, extra_ops=["linear_fp8"])
    assert set(checks.call_args.kwargs["names"]) & set(EXTRA_OPS) == {"linear_fp8"}
    with pytest.raises(ValueError, match=r"extra_ops has \['conv'\]: use only sigmoid_mul"):
        select_ops(CPU, torch.float32, extra_ops=["conv"])


def test_a_cpu_swaps_out_the_op_that_fails_at_every_start(checks, monkeypatch):
    offered = cpu.offer(CPU, torch.float32) | {"draw": (lambda x, *_: x.argmax(-1), Choice("cpu", "wrong"))}
    monkeypatch.setattr(cpu, "offer", lambda *_: offered)
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="cpu kernel for draw failed its self-check"):
            ops = select_small()
        assert ops.draw is reference.draw
        assert served_by(ops, "reference") == {"draw", "attention_rows", "log_softmax"}


@pytest.mark.parametrize("folder", [Mock(side_effect=RuntimeError("nowhere")), lambda: Path(__file__)])
def test_a_cache_that_cannot_be_written_does_not_stop_a_load(checks, monkeypatch, folder):
    monkeypatch.setattr(target, "cache_folder", folder)
    with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR"):
        assert select_small(torch.bfloat16).choices["linear"].backend == "cpu"
    assert checks.call_count == 1


@pytest.mark.parametrize("name", OP_NAMES)
def test_a_step_with_an_op_that_fell_back_is_not_replayed(name):
    arguments = selfcheck._calls(name, selfcheck.Samples(CPU, torch.float32, 2, 1, 32))[0]
    with torch.inference_mode():
        tape = Tape(lambda: getattr(reference, name)(*arguments))
    with pytest.raises(RuntimeError, match="cannot be replayed: torch computes"):
        tape.replay()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounding_alone_passes_the_self_check(dtype):
    assert failing(select_ops(CPU, dtype, "reference"), dtype) == {}


def shifted_pages(q, k_cache, v_cache, batch, scale):
    shifted = replace(batch, block_table=batch.block_table.roll(1, 1))
    return reference.paged_attention(q, k_cache, v_cache, shifted, scale)


FAULTS = {
    "paged_attention": shifted_pages,
    "delta_rule": lambda *a: reference.delta_rule(*a[:7], a[7].clone(), *a[8:]),  # keeps no state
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
