"""The benchmark and the doctor run and report. No timing is asserted."""

import json
from contextlib import nullcontext
from dataclasses import replace

import pytest

from tests.support.quantized import quantize
from workbench import LLM
from workbench.bench import preprocessing, shapes
from workbench.cli import main
from workbench.doctor import kernels
from workbench.layers.slots import slots_of
from workbench.models.checkpoint import Checkpoint
from workbench.models.model import Model
from workbench.models.registry import family_of


def test_the_2b_shape_has_the_published_number_of_parameters(tmp_path):
    shapes.write_metadata("qwen2-vl-2b", tmp_path)
    family = family_of(Checkpoint.find(tmp_path))
    model = Model(family.spec, family.build_tower())
    assert sum(parameter.numel() for parameter in model.parameters()) == 2_208_985_600
    assert len(slots_of(model)) == 729


def test_generation_reports_both_sides(qwen_folder, capsys):
    options = ["--rounds", "1", "--steps", "2", "--against", "transformers-float32", "--json"]
    assert main(["bench", "--model", str(qwen_folder), *options]) == 0
    table = json.loads(capsys.readouterr().out)
    assert table["header"][1:3] == ["workbench", "transformers-float32"]
    work, ours, base, ratio, _ = table["rows"][0]
    assert (work, ratio) == ("Decode, batch 1 (tok/s)", f"{ours / base:.1f}x")


def test_a_packed_shape_loads_in_4_bits(tmp_path, monkeypatch):
    monkeypatch.setitem(shapes.SHAPES, "tiny", (256, 384, 2, 2, 1, 512, True))
    monkeypatch.setattr(shapes, "TOWER", {"depth": 1, "embed_dim": 32, "mlp_ratio": 2, "num_heads": 2})
    with LLM(shapes.write_checkpoint("tiny-awq", tmp_path), quantization="awq") as llm:
        assert len(llm.ask(None, "Hello", max_tokens=3, ignore_eos=True).tokens) == 3


def test_both_readers_give_the_same_pixels(tmp_path, monkeypatch):
    # Four fresh processes would each import torch, only to report their memory.
    class InProcess(nullcontext):
        def __init__(self, name, build, *arguments):
            super().__init__(self)
            subject = build(*arguments)
            self.call = lambda method, *arguments: getattr(subject, method)(*arguments)
            self.peak_bytes = lambda: 0

    monkeypatch.setattr(preprocessing, "Isolated", InProcess)
    shapes.write_metadata("qwen2-vl-2b", tmp_path)
    table = preprocessing.compare(tmp_path, tmp_path, rounds=1, seconds=1)
    assert [row[-1] for row in table.rows] == ["0 levels", "0 levels"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--model", "shapes", "--against", "vlm"], "Did you mean 'vllm'"), (["--rounds", "0"], "--rounds=0")],
)
def test_bad_flags_are_refused(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_doctor_verifies_a_checkpoint(qwen_folder, capsys):
    assert main(["doctor", "--verify", str(qwen_folder)]) == 0
    report = capsys.readouterr().out
    assert all(word in report for word in ("torch", "paged_attention", "logits"))


def test_the_doctor_verifies_four_bit_weights_against_a_copy(qwen_folder, tmp_path, capsys):
    folder, twin = quantize(qwen_folder, tmp_path / "awq", "awq", group=32)
    assert main(["doctor", "--reference", str(twin)]) == 2
    assert "add --verify" in capsys.readouterr().err
    assert main(["doctor", "--verify", str(folder), "--reference", str(twin)]) == 0
    assert "logits" in capsys.readouterr().out


def test_the_doctor_names_a_wrong_kernel(monkeypatch, capsys):
    select = kernels.select_ops
    monkeypatch.setattr(
        kernels, "select_ops", lambda *a, **k: replace(select(*a, **k), quick_gelu=lambda x: x)
    )
    assert main(["doctor"]) == 1
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines() if "FAILED" in line} == {
        "quick_gelu"
    }
