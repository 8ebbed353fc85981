"""The estimate that comes before loading, and its advice."""

import re
from dataclasses import replace

import pytest
import torch

from tests.support.checkpoints import build_qwen2_vl
from tests.support.families import BUILDERS
from tests.support.quantized import SIZES, edit_config, quantize
from workbench import LLM, InputError
from workbench.bench.shapes import write_metadata
from workbench.engine.memory.estimate import LoadPlan, check_fit
from workbench.engine.settings import EngineConfig
from workbench.layers.quantized.int4_formats import Scheme
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.registry import family_of

GIB = 2**30
CPU, CARD = torch.device("cpu"), torch.device("cuda", 0)


def load_of(folder, size, device=CARD, scheme=None, dtype=None, **settings):
    write_metadata(f"qwen2-vl-{size}", folder)
    return LoadPlan(family_of(Checkpoint.find(folder)), EngineConfig(**settings), scheme, dtype, device)


def advice(load, gib):
    with pytest.raises(InputError) as refusal:
        check_fit(load, gib * GIB, gib * GIB)
    return str(refusal.value)


def pretend_memory(monkeypatch, size):
    for module in "runtime.core", "engine.memory.capacity":
        monkeypatch.setattr(f"workbench.{module}.free_memory", lambda _: (size, size))


@pytest.mark.parametrize(("method", "dtype"), [(None, "auto"), (None, "float32"), ("awq", "auto")])
def test_the_estimate_of_the_weights_is_what_loading_takes(tmp_path, method, dtype):
    folder = build_qwen2_vl(tmp_path / "model", tied=False, **SIZES)
    folder = quantize(folder, tmp_path / "packed", method)[0] if method else folder
    with LLM(folder, device="cpu", dtype=dtype) as llm:
        runtime = llm._runtime
        load = LoadPlan(runtime.family, runtime.config, runtime.scheme, getattr(torch, dtype, None), CPU)
        assert load.need.weights == runtime.weight_bytes


def test_the_published_sizes(tmp_path):
    # The 2B's two weight files hold 4,417,971,200 bytes of tensors.
    assert load_of(tmp_path, "2b").need.weights == 4_417_971_200
    assert load_of(tmp_path, "2b", CPU, tensor_parallel_size=2).need.weights == pytest.approx(
        4.42e9, rel=1e-3
    )


def test_the_72b_on_one_card_is_told_of_four_bits_and_more_ranks(tmp_path):
    load = load_of(tmp_path, "72b")
    text = advice(load, 80)
    assert re.search(r"needs about 13\d\.\d GiB on a card .* but 72\.0 GiB is available", text)
    assert re.search(r"tensor_parallel_size=2, at 7\d\.\d GiB on each card", text)
    assert re.search(r"a 4-bit release \(GPTQ-Int4 or AWQ\), at 4\d\.\d GiB", text)
    assert "max_model_len" not in text
    check_fit(replace(load, scheme=Scheme("awq", 128)), 80 * GIB, 80 * GIB)
    check_fit(replace(load, config=EngineConfig(tensor_parallel_size=2)), 80 * GIB, 80 * GIB)
    assert "AWQ) with tensor_parallel_size=4" in advice(load, 24)


def test_advice_names_only_what_helps(tmp_path):
    on_cpu = advice(load_of(tmp_path, "7b", CPU), 12)
    assert "4-bit" in on_cpu and "tensor_parallel_size" not in on_cpu and "dtype" not in on_cpu
    assert "dtype='auto'" in advice(load_of(tmp_path, "7b", dtype=torch.float32), 24)
    assert "gpu_memory_utilization=0.66" in advice(load_of(tmp_path, "7b", gpu_memory_utilization=0.5), 24)
    hopeless = advice(load_of(tmp_path, "72b", CPU, Scheme("gptq", 128)), 16)
    assert "smaller model" in hopeless and "4-bit" not in hopeless


def test_four_bits_are_not_advised_for_a_family_that_refuses_them(tmp_path):
    folder = BUILDERS["qwen"](tmp_path)
    edit_config(folder, hidden_size=4096, intermediate_size=22016, num_hidden_layers=32)
    text = advice(LoadPlan(family_of(Checkpoint.find(folder)), EngineConfig(), None, None, CARD), 8)
    assert "tensor_parallel_size=2" in text and "4-bit" not in text


def test_the_context_that_is_advised_does_load(qwen_folder, monkeypatch):
    pretend_memory(monkeypatch, 20 * 2**20)
    with pytest.raises(InputError, match="to run 32,768 tokens") as refusal:
        LLM(qwen_folder, device="cpu", max_model_len=32768)
    context = int(re.search(r"fit: max_model_len=(\d+)", str(refusal.value))[1])
    with LLM(qwen_folder, device="cpu", max_model_len=context) as llm:
        assert llm.ask(None, "Hello", max_tokens=1).settings["max_model_len"] == context
    with pytest.raises(InputError, match=f"max_model_len={context}"):
        LLM(qwen_folder, device="cpu", max_model_len=2 * context)


def test_the_refusal_comes_before_any_weight_is_fetched(tmp_path, monkeypatch):
    write_metadata("qwen2-vl-72b", tmp_path)
    pretend_memory(monkeypatch, 64 * GIB)
    monkeypatch.setattr(Checkpoint, "fetch_weights", lambda _: pytest.fail("fetched"))
    for ranks in 1, 2:
        with pytest.raises(InputError, match=r"GiB of memory.*would fit: .*a 4-bit release"):
            LLM(tmp_path, device="cpu", tensor_parallel_size=ranks)
