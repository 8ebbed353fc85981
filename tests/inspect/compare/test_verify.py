"""`verify` passes what is right, and names each planted fault."""

from dataclasses import replace

import numpy as np
import pytest
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file

import workbench as wb
from tests.support import checkpoints
from tests.support.families import BUILDERS
from tests.support.quantized import quantize
from tests.support.scenes import find_task
from workbench.engine import sampler
from workbench.inspect.compare import verify_layers
from workbench.media import fit
from workbench.runtime import prompting

PICTURE, PROMPT, _ = find_task(1, 200, 150)
CLIP = wb.Video(np.random.default_rng(0).integers(0, 256, (5, 140, 168, 3), dtype=np.uint8), fps=3)
SMALL = {"max_tokens": 6, "ignore_eos": True}


@pytest.fixture
def own(qwen):
    """To be damaged through monkeypatch, so nothing that it caches may be kept."""
    qwen.reset_prefix_cache()
    yield qwen
    qwen.reset_prefix_cache()


def model_of(llm):
    return llm._runtime.engine.call(lambda runner: runner.model)


def test_every_stage_is_reported_in_order(shapes):
    report = shapes.ask(PICTURE, PROMPT).verify()
    assert report.ok and report.first_divergence is None
    assert [stage.name for stage in report.stages] == [
        *("token ids", "pixels", "positions", "vision block 0", "vision block 1", "vision block 2"),
        *("vision output", "embeddings", "decoder layer 0", "decoder layer 1", "decoder layer 2"),
        *("logits", "logprobs", "answer"),
    ]
    assert report.shared == ("the decoded upright picture",)
    assert str(report).startswith("Agrees with transformers") and "<img" in report._repr_html_()


@pytest.mark.parametrize(
    ("media", "prompt", "settings"),
    [
        (None, "Only text.", {"repetition_penalty": 1.5, "presence_penalty": 1, "frequency_penalty": -1}),
        ([CLIP, PICTURE], "Both.", {"max_pixels": 20 * 28 * 28, "logit_bias": {7: 5}}),
        (PICTURE, "Say <|image_pad|>.", {"resized_width": 56, "resized_height": 84}),
        (
            Image.new("RGB", (600, 2), "red"),
            "Thin.",
            {"temperature": 2, "top_k": 5, "top_p": 0.8, "min_p": 0.1},
        ),
    ],
)
def test_right_answers_pass(qwen, media, prompt, settings):
    report = qwen.ask(media, prompt, **SMALL, **settings).verify()
    assert report.ok, report
    assert ("the token ids" in report.shared) == ("<|" in prompt)


def test_token_ids_as_the_prompt(qwen):
    ids = qwen.ask(PICTURE, PROMPT, max_tokens=1).prompt_token_ids
    request = {"prompt_token_ids": ids, "multi_modal_data": {"image": PICTURE}}
    assert qwen.generate(request, wb.SamplingParams(max_tokens=2))[0].verify().ok


def test_idefics3_with_tiles_and_video(idefics_folder):
    with wb.LLM(idefics_folder, device="cpu") as llm:
        for media, settings in ([PICTURE, CLIP], {}), (PICTURE, {"do_image_splitting": False}):
            report = llm.ask(media, PROMPT, **SMALL, **settings).verify()
            assert report.ok, report


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_passes_and_a_fault_in_it_does_not(dtype):
    with wb.LLM("shapes", device="cpu", dtype=dtype) as llm:
        result = llm.ask(PICTURE, PROMPT, **SMALL)
        assert result.verify().ok
        faulty = result.but(wb.hook("attn_out", lambda x: 2 * x, layer=1))
        assert faulty.verify().first_divergence == "decoder layer 1"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_layer_that_magnifies_rounding_gets_a_wider_limit(tmp_path, dtype):
    folder = checkpoints.build_qwen2_vl(tmp_path)
    for file in folder.glob("*.safetensors"):
        weights = {name: tensor.clone() for name, tensor in load_file(file).items()}
        for name in weights:
            if name.endswith(("layers.0.self_attn.q_proj.bias", "layers.0.self_attn.k_proj.bias")):
                weights[name] *= 30 / weights[name].std()
        save_file(weights, file, {"format": "pt"})
    with wb.LLM(folder, device="cpu", dtype=dtype) as llm:
        report = llm.ask(PICTURE, PROMPT, **SMALL).verify()
    stages = {stage.name: stage for stage in report.stages}
    assert report.ok, report
    assert stages["decoder layer 0"].error > stages["embeddings"].limit
    assert "magnifies rounding" in str(report)


def test_a_small_budget_gives_the_same_report_from_fewer_rows_at_once(qwen, monkeypatch):
    result, held = qwen.ask(CLIP, PROMPT, max_pixels=30 * 28 * 28, **SMALL), []
    whole = result.verify()

    class Watched(verify_layers.LayerReader):
        def read(self, layer=0):
            rows = super().read(layer)
            held.append((self.site, len(self._held), len(rows)))
            return rows

    monkeypatch.setattr(verify_layers, "LayerReader", Watched)
    parts = result.verify(max_bytes=1)
    assert parts.ok and [stage.name for stage in parts.stages] == [stage.name for stage in whole.stages]
    assert {(others, rows) for site, others, rows in held if site == "vision.block"} == {(0, 120)}


def test_a_wrong_activation_in_one_vision_block(own, monkeypatch):
    monkeypatch.setattr(model_of(own).visual.blocks[1].mlp, "activation", lambda x, ops: F.gelu(x))
    report = own.ask(PICTURE, PROMPT, **SMALL).verify()
    assert (report.ok, report.first_divergence) == (False, "vision block 1")
    # Later layers drift, but add nothing of their own.
    layers = [stage for stage in report.stages if stage.drift is not None]
    assert [stage.name for stage in layers if not stage.ok] == ["vision block 1"]
    assert layers[-1].drift > layers[-1].limit


def test_a_fault_at_one_token_of_many(qwen):
    edit = wb.hook("resid_post", lambda x: 1.001 * x, layer=1, tokens=20)
    report = qwen.ask(PICTURE, PROMPT, **SMALL).but(edit).verify()
    assert report.first_divergence == "decoder layer 1"
    assert "edited" in str(report)


@pytest.mark.parametrize("stage", ["positions", "token ids"])
def test_a_wrong_prompt(own, monkeypatch, stage):
    assemble = prompting._assemble

    def damaged(*args):
        prompt = assemble(*args)
        if stage == "positions":
            return replace(prompt, next_position=prompt.next_position + 1)
        return replace(prompt, token_ids=(*prompt.token_ids[:-1], 9))

    monkeypatch.setattr(prompting, "_assemble", damaged)
    result = own.ask(PICTURE, PROMPT, **SMALL)
    report = result.verify()
    assert report.first_divergence == stage
    assert f"token {len(result.prompt_token_ids) - (stage == 'token ids')}" in str(report)


def test_another_resampler(qwen, monkeypatch):
    monkeypatch.setattr(
        fit, "resize_image", lambda image, size, _: np.array(image.resize(size, Image.BILINEAR))
    )
    assert qwen.ask(PICTURE, PROMPT, **SMALL).verify().first_divergence == "pixels"


def test_another_size_stops_the_comparison(own, monkeypatch):
    family = own._runtime.family
    monkeypatch.setattr(family, "budget", replace(family.budget, max_pixels=12 * 28 * 28))
    report = own.ask(PICTURE, PROMPT, **SMALL).verify()
    assert [(stage.name, stage.ok) for stage in report.stages] == [("token ids", False), ("pixels", False)]
    assert "differ in size" in report._repr_html_()


def test_a_repetition_penalty_that_is_not_applied(shapes, monkeypatch):
    write = sampler.Sampler._write_history
    monkeypatch.setattr(sampler.Sampler, "_write_history", lambda *a: (write(*a), a[0]._history.zero_())[0])
    assert shapes.ask(PICTURE, PROMPT, repetition_penalty=3).verify().first_divergence == "answer"


def test_a_fault_in_decode_steps_alone(own, monkeypatch):
    model = model_of(own)
    logits = model.logits
    monkeypatch.setattr(model, "logits", lambda x, ops: logits(x, ops) * (1.01 if len(x) == 1 else 1))
    assert own.ask(PICTURE, PROMPT, **SMALL).verify().first_divergence == "logprobs"


def test_other_weights(qwen, idefics_folder, tmp_path):
    result = qwen.ask(PICTURE, PROMPT, **SMALL)
    other = checkpoints.build_qwen2_vl(tmp_path, seed=1)
    assert result.verify(reference=other).first_divergence == "vision block 0"
    with pytest.raises(wb.InputError, match="another architecture"):
        result.verify(reference=idefics_folder)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_windows_deepstack_and_timestamps(family, tmp_path):
    with wb.LLM(BUILDERS[family](tmp_path), device="cpu") as llm:
        result = llm.ask([CLIP, PICTURE], PROMPT, max_pixels=40 * 28 * 28, **SMALL)
        assert result.verify().ok
        faulty = result.but(wb.hook("resid_post", lambda x: 1.001 * x, layer=0), prompt="Say <|im_end|>.")
        assert [stage.name for stage in faulty.verify().stages if not stage.ok] == ["decoder layer 0"]


def test_four_bit_weights_need_their_dequantised_twin(qwen_folder, tmp_path):
    folder, twin = quantize(qwen_folder, tmp_path / "gptq", "gptq", group=32)
    with wb.LLM(folder, device="cpu") as llm:
        result = llm.ask(PICTURE, PROMPT, **SMALL)
        with pytest.raises(wb.InputError, match=r"quantised \(gptq\).*verify\(reference=folder\)"):
            result.verify()
        assert result.verify(reference=twin).ok


def test_refusals(tmp_path):
    with wb.LLM(BUILDERS["qwen"](tmp_path), device="cpu") as llm:
        result = llm.ask(None, "Hello", max_tokens=1)
        with pytest.raises(wb.InputError, match="Did you mean 'reference'"):
            result.verify(refrence=tmp_path)
        with pytest.raises(wb.InputError, match="transformers has no model"):
            result.verify()
    with pytest.raises(wb.EngineError, match="closed"):
        result.verify()


def test_a_release_that_misplaces_video_is_named(qwen, monkeypatch):
    result = qwen.ask(CLIP, PROMPT, max_tokens=1, max_pixels=4 * 28 * 28)
    monkeypatch.setattr("transformers.__version__", "5.20.0")
    with pytest.warns(UserWarning, match="5.20.0 may misplace"):
        assert "install 5.27" in str(result.verify())
