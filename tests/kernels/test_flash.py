"""Choosing and calling the kernels for vision attention. Off a card, stand-ins take their place."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch
import torch.nn.attention.varlen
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
    """torch's own wrapper runs, down to the op that needs a card."""

    calls = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is not torch.ops.torch_attn._varlen_attn.default:
            return function(*args, **kwargs or {})
        given = dict(zip((argument.name for argument in function._schema.arguments), args)) | (kwargs or {})
        assert given["query"].shape[-1] % 8 == 0 and given.get("window_size") in (None, [-1, -1])
        self.calls += 1
        out = stand_in(*args[:7], softmax_scale=given["scale"], causal=given.get("is_causal", False))
        return out, torch.empty(0), torch.empty(0)


@pytest.mark.parametrize("head_dim", [80, 20])
def test_the_call_to_torch(head_dim):
    *arguments, _ = Samples(torch.device("cpu"), torch.float16, 4, 4, head_dim).varlen_attention([9, 31, 4])
    with TorchKernel() as kernel:
        ops = SimpleNamespace(varlen_attention=flash.with_torch)
        assert_matches(ops, "varlen_attention", (*arguments, 0.3))
    assert kernel.calls == 1


def test_float32_takes_sdpa(installed):
    function, choice = flash.offer(CUDA, torch.float32)["varlen_attention"]
    assert function is reference.varlen_attention and "only float16 and bfloat16" in choice.reason


def test_an_old_card_takes_sdpa(installed, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    function, choice = flash.offer(CUDA, torch.float16)["varlen_attention"]
    assert function is reference.varlen_attention and "capability 8.0" in choice.reason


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
