"""Which dtype a card gets, and the places where half precision is not enough."""

import shutil
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.support.agreement import logprob_error
from tests.support.cases import one_picture
from tests.support.checkpoints import build_qwen2_5_vl, build_qwen2_vl
from tests.support.oracle import Oracle
from tests.support.quantized import DECODER, edit_config, quantize
from workbench.bench.shapes import write_metadata
from workbench.engine.memory.estimate import LoadPlan, check_fit
from workbench.engine.settings import EngineConfig
from workbench.models.loading import loader
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.registry import family_of
from workbench.runtime import core
from workbench_kernels import select_ops

CPU, CARD = torch.device("cpu"), torch.device("cuda", 0)
T4, A100 = (7, 5), (8, 0)


class StoppedError(Exception):
    pass


@pytest.fixture
def cards(monkeypatch):
    """The compute capabilities of pretended cards of 15 GiB."""
    found = [T4]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(found))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: found[device.index])
    monkeypatch.setattr(core, "free_memory", lambda _: (15 * 2**30,) * 2)
    return found


def stop(*arguments):
    raise StoppedError(*arguments)


def test_a_t4_is_told_of_float16_before_the_download(cards, tmp_path, monkeypatch):
    write_metadata("qwen2-vl-2b", tmp_path)
    monkeypatch.setattr(Checkpoint, "fetch_weights", stop)
    with (
        pytest.warns(UserWarning, match="cuda:0 lacks.*runs in float16") as said,
        pytest.raises(StoppedError),
    ):
        wb.LLM(tmp_path)
    assert len(said) == 1
    with pytest.raises(wb.InputError, match=r"dtype='bfloat16' needs.*cuda:0 is older.*'float16'"):
        wb.LLM(tmp_path, dtype="bfloat16")


@pytest.mark.parametrize("stated", ["bfloat16", None])
def test_a_t4_loads_in_the_dtype_that_was_estimated(cards, qwen_folder, tmp_path, monkeypatch, stated):
    folder = shutil.copytree(qwen_folder, tmp_path / "copy")
    edit_config(folder, torch_dtype=stated, dtype=stated)
    family, allocate = family_of(Checkpoint.find(folder)), loader.allocate
    monkeypatch.setattr(loader, "allocate", lambda module, _, *dtypes: allocate(module, CPU, *dtypes))
    with pytest.warns(UserWarning, match="runs in float16"):
        model, precision = loader.load_model(family, None, CARD)
    assert {parameter.dtype for parameter in model.parameters()} == {precision.compute} == {torch.float16}
    assert loader.expected_precision(family.checkpoint, None, CARD) == precision


@pytest.mark.parametrize(("card", "asked"), [(A100, None), (A100, torch.bfloat16), (T4, torch.float32)])
def test_other_choices_stand_without_a_warning(cards, qwen_folder, card, asked):
    cards[0] = card
    with warnings.catch_warnings(action="error"):
        assert loader.settle_dtype(Checkpoint.find(qwen_folder), asked, [CARD]) == asked


def test_one_old_card_puts_every_rank_in_float16(cards, qwen_folder, monkeypatch):
    cards[:] = A100, T4
    monkeypatch.setattr(core, "check_backend", lambda _: None)
    monkeypatch.setattr(core, "load_model", stop)
    setups = []
    monkeypatch.setattr(core, "Workers", setups.extend)
    with pytest.warns(UserWarning, match="cuda:1 lacks"), pytest.raises(StoppedError) as stopped:
        wb.LLM(qwen_folder, tensor_parallel_size=2)
    assert [stopped.value.args[1], *(setup.dtype for setup in setups)] == [torch.float16] * 2


def test_a_t4_is_never_advised_bfloat16(cards, tmp_path):
    write_metadata("qwen2-vl-2b", tmp_path)
    edit_config(tmp_path, torch_dtype="float32", dtype="float32")
    load = LoadPlan(family_of(Checkpoint.find(tmp_path)), EngineConfig(), None, None, CARD)
    with pytest.raises(wb.InputError, match="dtype='float16'"):
        check_fit(load, 8 * 2**30, 8 * 2**30)


def test_qwen2_5s_tower_survives_values_past_float16(tmp_path):
    folder, messages = build_qwen2_5_vl(tmp_path / "model"), one_picture(tmp_path)
    for shard in folder.glob("*.safetensors"):
        weights = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        for name, tensor in weights.items():
            if name.startswith(("visual.blocks.2.mlp.up_proj", "visual.blocks.2.mlp.down_proj")):
                tensor *= 1024
        save_file(weights, shard, {"format": "pt"})
    oracle, blocks, merged = Oracle(folder), [], []
    oracle.model.model.visual.blocks[2].register_forward_hook(lambda *args: blocks.append(args[2]))
    oracle.model.model.visual.merger.register_forward_hook(lambda *args: merged.append(args[2]))
    exact = oracle.generate(messages, 1)
    assert blocks[0].abs().max() > 4 * 65504

    with wb.LLM(folder, device="cpu", dtype="float16") as llm:
        [result] = llm.chat(messages, wb.SamplingParams(temperature=0, max_tokens=1, logprobs=20))
        # The largest values do not depend on the order of rows, which transformers keeps by window.
        for ours, theirs in (("vision.block", 2), blocks[0]), (("vision.out",), merged[0]):
            largest = result.activations(*ours).abs().amax(0)
            torch.testing.assert_close(largest, theirs.abs().amax(0), atol=0, rtol=0.01)
        report = result.verify()
        assert report.ok, report
        patched = result.but(wb.patch(result, "vision.block", 2))
    assert patched.outputs[0].cumulative_logprob == pytest.approx(result.outputs[0].cumulative_logprob)

    # What float16 costs transformers, when its tower is spared and stays in float32.
    oracle.model.model.language_model.half()
    oracle.model.lm_head.half()
    theirs = (oracle.generate(messages, 1).logprobs - exact.logprobs).abs().max()
    assert logprob_error(result, exact) <= 2 * theirs


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("head", ["tied", "untied", "4-bit"])
def test_logits_are_not_rounded_to_half_precision(tmp_path, head, kernels):
    folder, dtype = (
        build_qwen2_vl(tmp_path / "model", tied=head == "tied", intermediate_size=256),
        torch.bfloat16,
    )
    twin = folder
    if head == "4-bit":
        folder, twin = quantize(folder, tmp_path / "packed", "gptq", which=f"{DECODER}|lm_head")
    stored = {name: t for file in twin.glob("*.safetensors") for name, t in load_file(file).items()}
    weight = stored["model.embed_tokens.weight" if head == "tied" else "lm_head.weight"]
    model, _ = loader.load_model(family_of(Checkpoint.find(folder)), dtype, CPU)
    hidden = (8 * torch.randn(3, 128, generator=torch.Generator().manual_seed(0))).to(dtype)
    logits = model.logits(hidden, select_ops(CPU, dtype, kernels))
    # A kernel may round each 4-bit weight to the compute dtype, or keep it exact.
    exact = [hidden.double() @ matrix.double().T for matrix in (weight, weight.to(dtype))]
    assert logits.dtype == torch.float32
    assert min((logits - sums).abs().max() / sums.abs().max() for sums in exact) < 1e-5


def test_an_odd_mlp_width_is_padded_with_zeros(tmp_path, monkeypatch):
    """The parity tests run at this width, and so show that no value changes."""
    folder, allocate = build_qwen2_5_vl(tmp_path), loader.allocate

    def dirty(module, *arguments):
        allocate(module, *arguments)
        for parameter in module.parameters():
            parameter.fill_(torch.nan)

    monkeypatch.setattr(loader, "allocate", dirty)
    model, _ = loader.load_model(family_of(Checkpoint.find(folder)), torch.bfloat16, CPU)
    mlp, stored = model.visual.blocks[0].mlp, {}
    for file in folder.glob("*.safetensors"):
        stored |= {name.removeprefix("visual.blocks.0.mlp."): t for name, t in load_file(file).items()}
    pad = torch.nn.functional.pad
    assert torch.equal(mlp.down_proj.weight, pad(stored["down_proj.weight"], (0, 4)))
    for name, padding in ("weight", (0, 0, 0, 4)), ("bias", (0, 4)):
        parts = [pad(stored[f"{part}_proj.{name}"], padding) for part in ("gate", "up")]
        assert torch.equal(getattr(mlp.gate_up_proj, name), torch.cat(parts))
