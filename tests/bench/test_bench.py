"""The benchmark and the doctor run and report. No timing is asserted."""

import json
import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from importlib.machinery import ModuleSpec
from itertools import count
from types import SimpleNamespace

import pytest
import torch

from tests.support import fake_vllm
from tests.support.quantized import quantize
from workbench import LLM
from workbench.bench import baselines, cases, generation, isolation, our_engine, preprocessing, rounds, shapes
from workbench.cli import main
from workbench.doctor import steps
from workbench.layers.weights.loading import weight_loaders_of
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.registry import family_of


class InProcess(nullcontext):
    """In place of `Isolated`, whose fresh processes would each import torch."""

    def __init__(self, name, build, *arguments):
        super().__init__(self)
        subject = build(*arguments)
        self.call = lambda method, *arguments: getattr(subject, method)(*arguments)
        self.peak_bytes = lambda: 0
        self.close = getattr(subject, "close", lambda: None)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return str(shapes.write_checkpoint("tiny", tmp_path_factory.mktemp("bench")))


@pytest.fixture
def bench(tiny, monkeypatch, capsys):
    """Runs the tiny shape in this process, beside a stand-in for vLLM. Gives the status, rows and notes."""
    monkeypatch.setattr(rounds, "Isolated", InProcess)
    monkeypatch.setattr(our_engine.OurEngine, "limits", lambda _: {"bandwidth": 1e10, "matmul": 1e11})
    monkeypatch.setattr(fake_vllm, "__spec__", ModuleSpec("vllm", None))
    monkeypatch.setattr(fake_vllm, "ENGINES", [])
    monkeypatch.setitem(sys.modules, "vllm", fake_vllm)

    def run(flags):
        status = main(["bench", "--model", tiny, "--device", "cpu", "--steps", "3", "--json", *flags.split()])
        table = json.loads(capsys.readouterr().out)
        return status, {work: cells for work, *cells in table["rows"]}, " ".join(table["notes"])

    return run


def test_the_2b_shape_has_the_published_number_of_parameters(tmp_path):
    shapes.write_metadata("qwen2-vl-2b", tmp_path)
    family = family_of(Checkpoint.find(tmp_path))
    model = family.build_model()
    assert sum(parameter.numel() for parameter in model.parameters()) == 2_208_985_600
    assert len(weight_loaders_of(model)) == 729


def test_generation_reports_both_sides(qwen_folder, capsys):
    options = ["--rounds", "1", "--steps", "2", "--against", "transformers-float32", "--json"]
    assert main(["bench", "--model", str(qwen_folder), *options]) == 0
    table = json.loads(capsys.readouterr().out)
    assert table["header"][1:3] == ["workbench", "transformers-float32"]
    work, ours, base, ratio, _ = table["rows"][0]
    assert (work, ratio) == ("Decode, batch 1 (tok/s)", f"{ours / base:.1f}x")
    assert [row[0] for row in table["rows"][1:5]] == [
        "Decode, batch 8 (tok/s)",
        "First token (s)",
        "Second question, first token (s)",
        "Peak memory, loading included (GiB)",
    ]


def test_every_case_gives_all_three_engines_the_same_work(bench, monkeypatch):
    import transformers

    calls, generate = [], transformers.GenerationMixin.generate

    def record(model, **inputs):
        calls.append((inputs, generate(model, **inputs)))

    monkeypatch.setattr(transformers.GenerationMixin, "generate", record)
    status, rows, _ = bench("--quick --batches 1 65 --against transformers-float32 vllm")
    assert status == 0
    for work, cells in rows.items():
        ours_alone = work.startswith(("Host time", "Attention map"))
        if not work.startswith("Peak"):
            assert [isinstance(cell, float) for cell in cells[:3]] == [True, not ours_alone, not ours_alone]
    assert rows.keys() >= {
        "Sampling, batch 65 (tok/s)",
        "Decode after 4,000 tokens (tok/s)",
        "Staggered pictures, first token, p95 (s)",
        "Host time per step: sampling, batch 65 (ms)",
        "Attention map, share of a 200-token answer's time (%)",
    }

    inputs, output = [call for call in calls if call[0].get("do_sample")][-1]
    settings = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05}
    assert inputs.items() >= {**settings, "top_k": 0}.items()
    assert output.shape == (65, 32 + 6)
    [engine] = fake_vllm.ENGINES
    sampled = [request for request in engine.seen if request.params.temperature][-65:]
    assert [request.prompt_token_ids for request in sampled] == inputs["input_ids"].tolist()
    assert vars(sampled[0].params).items() >= {**settings, "top_k": 0, "ignore_eos": True}.items()
    pictures = [request.picture.tobytes() for request in engine.seen if request.picture]
    assert len(set(pictures)) == len(pictures) == 3 + 17
    assert engine.stopped


def test_staggered_requests_share_no_cached_work(tiny):
    ours = our_engine.OurEngine(tiny, {"device": "cpu"})
    workload = cases.Workload(["staggered"], [], 1, 1, 1, requests=3, answer_tokens=2)
    [work] = workload.works(generation._photo(), 1)
    with ours.llm:
        read = ours.staggered(*work.arguments)["prompt_tokens"]
        stats = ours.runtime.engine.call(lambda _: ours.runtime.engine.stats())
    assert (stats.visuals_encoded, stats.tokens_computed) == (3, read + 3)


def test_only_steps_of_the_whole_batch_are_timed(tiny, monkeypatch):
    # The clocks count steps, and the batch takes several steps to prefill.
    ours = our_engine.OurEngine(tiny, {"device": "cpu", "max_num_batched_tokens": 32})
    monkeypatch.setattr(our_engine, "perf_counter", count().__next__)
    monkeypatch.setitem(sys.modules, "vllm", fake_vllm)
    with ours.llm:
        theirs = baselines.VLLM(ours.describe(), 100)
        monkeypatch.setattr(baselines, "perf_counter", lambda: theirs.engine.steps)
        for side in ours, theirs:
            assert side.decode(cases.random_prompts(4, 30), 5, cases.GREEDY)["step"] == 1
    assert not theirs.engine.has_unfinished_requests()


def test_what_does_not_fit_is_reported_and_the_rest_go_on(bench, monkeypatch):
    decode = baselines.Transformers.decode

    def small_memory(self, prompts, *arguments):
        if len(prompts) == 2:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return decode(self, prompts, *arguments)

    monkeypatch.setattr(baselines.Transformers, "decode", small_memory)
    status, rows, notes = bench(
        "--quick --cases decode --batches 2 3 5 --max-num-seqs 4 --against transformers-float32 vllm"
    )
    assert status == 0
    missing = [[cell == "does not fit" for cell in rows[f"Decode, batch {n} (tok/s)"][:3]] for n in (2, 3, 5)]
    assert missing == [[False, True, False], [False, False, False], [True, False, True]]
    assert "max_num_seqs is 4" in notes
    assert "transformers-float32, decode at batch 2: does not fit. It ran out of memory." in notes


def test_a_rival_that_cannot_start_fails_the_run_but_keeps_our_figures(bench, monkeypatch):
    monkeypatch.setattr(fake_vllm, "LLM", None)
    status, rows, notes = bench("--quick --cases decode --batches 1 --against vllm")
    ours, theirs, ratio, _ = rows["Decode, batch 1 (tok/s)"]
    assert (status, ours > 0, theirs, ratio) == (1, True, "failed", "")
    assert "vllm, loading: failed. TypeError" in notes


def test_on_a_card_only_one_engine_is_loaded_at_a_time(bench, monkeypatch):
    events = []

    class Watched(InProcess):
        def __init__(self, name, *arguments):
            super().__init__(name, *arguments)
            events.append(f"load {name}")
            self.close = lambda: events.append(f"close {name}")

    monkeypatch.setattr(rounds, "Isolated", Watched)
    monkeypatch.setattr(generation, "_on_card", lambda _: True)
    _, rows, _ = bench("--quick --cases decode --against vllm")
    assert events == ["load workbench", "close workbench", "load vllm", "close vllm"]
    assert all(cell > 0 for cell in rows["Decode, batch 256 (tok/s)"][:2])


def test_a_side_whose_process_is_killed_starts_again():
    side = rounds.Side("killed", False, partial(SimpleNamespace, exit=os._exit, absolute=abs))
    with rounds.closing_all([side]):
        assert side.run(cases.Work("too large", "exit", (9,))) is None
        assert side.run(cases.Work("small", "absolute", (-2,))) == 2
    assert side.figure("too large", "step") == "does not fit"


def test_peak_memory_on_windows_needs_no_resource_module(monkeypatch):
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(peak_wset=123))
    monkeypatch.setitem(sys.modules, "resource", None)
    monkeypatch.setattr(isolation, "sys", SimpleNamespace(platform="win32", modules={}))
    monkeypatch.setattr(isolation, "Path", lambda _: SimpleNamespace(exists=bool))
    monkeypatch.setattr(isolation, "psutil", SimpleNamespace(Process=lambda: process))
    assert isolation._peak_bytes() == 123


def test_the_quantization_suite_rounds_only_one_side(bench, monkeypatch):
    loaded, start = [], our_engine.OurEngine.__init__

    def record(self, *arguments):
        start(self, *arguments)
        loaded.append(self.llm.ask([], "Hello", max_tokens=1).settings["quantization"])

    monkeypatch.setattr(our_engine.OurEngine, "__init__", record)
    status, rows, _ = bench("quantization --quantization int8 --rounds 1 --cases decode --batches 2")
    assert status == 0 and loaded == ["int8", None]
    assert any("batch 2" in work for work in rows)


def test_llama_cpp_is_timed_at_every_width(capsys):
    pytest.importorskip("gguf"), pytest.importorskip("llama_cpp")
    assert main(["bench", "llama.cpp", "--shape", "tiny", "--rounds", "1", "--steps", "2", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row[1] for row in rows] == ["BF16"] * 3 + ["Q8_0"] * 3 + ["Q4_0"] * 3
    assert all(row[-1].endswith("x") for row in rows)


def test_a_packed_shape_loads_in_4_bits(tmp_path):
    with LLM(shapes.write_checkpoint("tiny-awq", tmp_path), quantization="awq") as llm:
        assert len(llm.ask(None, "Hello", max_tokens=3, ignore_eos=True).tokens) == 3


def test_both_readers_give_the_same_pixels(tmp_path, monkeypatch):
    monkeypatch.setattr(preprocessing, "Isolated", InProcess)
    shapes.write_metadata("qwen2-vl-2b", tmp_path)
    table = preprocessing.compare(tmp_path, tmp_path, rounds=1, seconds=1)
    assert [row[-1] for row in table.rows] == ["0 levels", "0 levels"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "shapes", "--against", "vlm"], "Did you mean 'vllm'"),
        (["--rounds", "0"], "--rounds=0"),
        (["--batches", "8", "0"], "--batches=0"),
        (["server", "--quick"], "leave it out for server"),
        (["--cases", "staggered", "--batches", "8"], "--batches applies to decode and sampling"),
        (["quantization", "--shape", "tiny"], "needs --quantization int8"),
        (["llama.cpp", "--model", "shapes"], "give --shape, not --model"),
        (["llama.cpp", "--shape", "tiny", "--quantization", "int8"], "leave out --quantization"),
        (["llama.cpp", "--shape", "qwen3.5-0.8b"], "give --shape one of"),
    ],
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
    select = steps.select_ops
    monkeypatch.setattr(steps, "select_ops", lambda *a, **k: replace(select(*a, **k), quick_gelu=lambda x: x))
    assert main(["doctor"]) == 1
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines() if "FAILED" in line} == {
        "quick_gelu"
    }
