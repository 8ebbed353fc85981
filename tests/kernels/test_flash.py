"""Choosing and calling the kernels for vision attention. Off a card, stand-ins take their place."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.triton_cases import assert_matches
from workbench_kernels import flash, reference
from workbench_kernels.selfcheck import Samples

CUDA = torch.device("cuda")


def stand_in(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False,
):  # fmt: skip
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    for starts, longest in [(cu_seqlens_q, max_seqlen_q), (cu_seqlens_k, max_seqlen_k)]:
        assert starts.dtype == torch.int32 and starts.is_contiguous()
        assert type(longest) is int and longest == starts.diff().max()
    assert dropout_p == 0 and not causal
    out = torch.empty_like(q)
    for start, stop in pairwise(cu_seqlens_q.tolist()):
        queries, keys, values = (x[start:stop].float() for x in (q, k, v))
        weights = (torch.einsum("qhd,khd->hqk", queries, keys) * softmax_scale).softmax(-1)
        out[start:stop] = torch.einsum("hqk,khd->qhd", weights, values)
    return out


@pytest.fixture
def installed(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=stand_in))


def test_the_call(installed):
    function, choice = flash.offer(CUDA, torch.float16)["varlen_attention"]
    assert choice.backend == "flash-attn"
    *arguments, _ = Samples(torch.device("cpu"), torch.float16, 4, 4, 80).varlen_attention([9, 31, 4])
    assert_matches(SimpleNamespace(varlen_attention=function), "varlen_attention", (*arguments, 0.3))


class TorchKernel(TorchDispatchMode):
    """Stands in for the ops that need a card. torch has checked the call against their schemas by then."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "attention" not in function.__name__:
            return function(*args, **kwargs or {})
        self.calls.append(function.overloadpacket.__name__)
        assert all(stride % 8 == 0 for x in args[:3] for stride in x.stride()[:-1])
        assert set(kwargs) == {"scale"}
        if function is torch.ops.aten._flash_attention_forward.default:
            out = stand_in(*args[:8], softmax_scale=kwargs["scale"], causal=args[8])
        else:
            (q,), (k,), (v,), bias, *lengths, dropout, mask_type = args
            assert bias is None
            out = stand_in(q, k, v, *lengths, dropout, kwargs["scale"], mask_type)[None]
        rest = function._schema.returns[1:]
        return out, *(torch.empty(0) if str(one.type) == "Tensor" else 0 for one in rest)


@pytest.mark.parametrize("head_dim", [80, 20])
@pytest.mark.parametrize(
    ("capability", "kernel_name"),
    [((9, 0), "_flash_attention_forward"), ((7, 5), "_efficient_attention_forward")],
)
def test_torch_serves_all_segments_in_one_call_and_never_by_cudnn(
    monkeypatch, capability, kernel_name, head_dim
):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: True)
    function, _ = flash.offer(CUDA, torch.float16)["varlen_attention"]
    kernel = TorchKernel()

    def watched(*arguments):
        with kernel:
            return function(*arguments)

    *arguments, _ = Samples(torch.device("cpu"), torch.float16, 4, 4, head_dim).varlen_attention([9, 131, 4])
    assert_matches(SimpleNamespace(varlen_attention=watched), "varlen_attention", (*arguments, 0.3))
    assert kernel.calls == [kernel_name]


def test_float32_takes_sdpa(installed):
    function, choice = flash.offer(CUDA, torch.float32)["varlen_attention"]
    assert function is reference.varlen_attention and "only float16 and bfloat16" in choice.reason


def test_an_old_card_passes_over_flash_attn(installed, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    function, choice = flash.offer(CUDA, torch.float16)["varlen_attention"]
    assert function is flash.with_efficient and "capability 8.0" in choice.reason


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("built", "wanted"), [(True, flash.with_torch), (False, reference.varlen_attention)])
def test_absence_is_no_fault(monkeypatch, built, wanted):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: built)
    function, choice = flash.offer(CUDA, torch.bfloat16)["varlen_attention"]
    assert function is wanted and "not installed" in choice.reason


@pytest.mark.parametrize(
    ("source", "cause"),
    [("import its_binary", "its_binary"), ("raise OSError('undefined symbol')", "undefined symbol")],
)
def test_a_broken_install_is_reported(tmp_path, monkeypatch, source, cause):
    (tmp_path / "flash_attn.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flash_attn", raising=False)
    with pytest.warns(RuntimeWarning, match=f"{cause}.*Rebuild"):
        function, choice = flash.offer(CUDA, torch.bfloat16)["varlen_attention"]
    assert function is not flash.with_flash_attn and cause in choice.reason
