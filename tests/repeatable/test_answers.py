"""Whole answers with `batch_invariant`, its default, and what it refuses."""

import pytest
import torch

import workbench as wb
from tests.repeatable.mixes import alone, answer, bits, count_changed, random_requests
from tests.support import qwen_moe
from tests.support.adapters import adapted
from tests.support.families import BUILDERS
from tests.support.quantized import quantize
from workbench.cli import main
from workbench.engine.in_flight import read_summaries
from workbench.engine.sampler import summarise
from workbench_kernels import select_ops
from workbench_kernels.cpu import target
from workbench_kernels.selfcheck import OpCheck


@pytest.fixture(scope="module")
def awq_folder(qwen_folder, tmp_path_factory):
    return quantize(qwen_folder, tmp_path_factory.mktemp("awq") / "model", "awq", group=32)[0]


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3_5_moe", "qwen", "idefics3"])
def test_a_cpu_gives_the_same_bits_by_default(name, tmp_path):
    assert count_changed(BUILDERS[name](tmp_path), device="cpu") == 0


def test_plain_torch_fails_the_same_check(qwen_folder):
    assert count_changed(qwen_folder, device="cpu", kernels="reference") > 8


def test_awq_with_a_lora_beside_it(awq_folder, qwen_oracle, tmp_path):
    adapted(qwen_oracle, tmp_path, target_modules=["q_proj", "down_proj"])
    assert count_changed(awq_folder, device="cpu", adapter=tmp_path, batch_invariant=True) == 0


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_weights_rounded_while_loading(qwen_folder, quantization):
    assert count_changed(qwen_folder, device="cpu", quantization=quantization) == 0


def test_fp8(tmp_path):
    source = BUILDERS["qwen3_5_moe"](tmp_path / "source")
    folder, _ = qwen_moe.to_fp8(
        source, tmp_path / "fp8", qwen_moe.one_by_one(qwen_moe.read(source)), (64, 128)
    )
    assert count_changed(folder, device="cpu") == 0


def test_two_ranks(qwen_folder):
    requests = random_requests(0, 4)
    with wb.LLM(qwen_folder, device="cpu", tensor_parallel_size=2, batch_invariant=True) as llm:
        assert list(map(bits, alone(llm, requests))) == list(map(bits, answer(llm, requests)))


def test_tied_alternatives_do_not_follow_a_neighbour_who_wants_more(qwen):
    logits, chosen = (
        torch.randint(3, (2, 640), generator=torch.Generator().manual_seed(0)).float(),
        torch.arange(2),
    )
    few, many = (
        read_summaries(summarise(logits, chosen, top, qwen._runtime.ops), [3, 3]) for top in (3, 300)
    )
    assert few == many
    assert [token for token, _ in few[0].top] == logits[0].argsort(descending=True, stable=True)[:3].tolist()


def test_a_result_says_whether_it_has_the_promise(qwen, qwen_folder, awq_folder):
    assert qwen.ask(None, "Hi", max_tokens=1).settings["batch_invariant"] is True
    assert "Batch invariance: on" in qwen.explain()
    for folder, settings in [
        (qwen_folder, {"batch_invariant": False}),
        (qwen_folder, {"dtype": "bfloat16"}),
        (qwen_folder, {"kernels": "reference"}),
        (awq_folder, {}),
    ]:
        with wb.LLM(folder, device="cpu", **settings) as llm:
            assert llm.ask(None, "Hi", max_tokens=1).settings["batch_invariant"] is False
            assert "Batch invariance: off" in llm.explain()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kernels": "reference"}, 'kernels="reference"'),
        ({"dtype": "bfloat16"}, "no fused kernel for bfloat16 on cpu"),
        ({"model_impl": "transformers"}, "our own families, but this model runs as"),
        ({"tensor_parallel_size": 4}, "two ranks.*tensor_parallel_size=4"),
        ({"batch_invariant": "yes"}, "True or False"),
    ],
)
def test_what_cannot_be_invariant_is_refused_by_name(qwen_folder, settings, cause):
    with pytest.raises(wb.InputError, match=f"batch_invariant.*{cause}"):
        wb.LLM(qwen_folder, **{"device": "cpu", "batch_invariant": True} | settings)


def test_a_kernel_that_fails_its_self_check_ends_the_promise(monkeypatch, tmp_path):
    monkeypatch.setattr(target, "cache_folder", lambda: tmp_path)
    failed = {"gelu": OpCheck(1.0, 0.0)}
    monkeypatch.setattr("workbench_kernels.selection.check_ops", lambda *_, **__: failed)
    with pytest.warns(RuntimeWarning, match="gelu"):
        assert not select_ops(torch.device("cpu"), torch.float32, batch_invariant=None).batch_invariant
        with pytest.raises(ValueError, match="gelu failed its self-check"):
            select_ops(torch.device("cpu"), torch.float32, batch_invariant=True)


def test_the_flag_reaches_the_engine(qwen_folder, capsys):
    flags = "--model", str(qwen_folder), "--kernels", "reference", "--batch-invariant"
    assert main(["ask", str(wb.samples.photo("chelsea")), "Hi", *flags]) == 2
    assert "batch_invariant=True needs our own kernels" in capsys.readouterr().err
