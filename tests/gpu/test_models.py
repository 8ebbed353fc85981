"""Whole models on a card, against the CPU and transformers."""

import pytest
import torch

from tests.models.loading.int4_cases import check_float16_errs_no_more_than_twice_what_transformers_does
from tests.support.agreement import GREEDY, STEPS, assert_agrees
from tests.support.cases import long_text, one_picture, several_turns, texture, user
from tests.support.checkpoints import build_qwen2_vl
from tests.support.families import BUILDERS
from tests.support.oracle import Oracle
from tests.support.quantized import SIZES
from tests.support.scenes import find_task
from workbench import LLM, iou

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("enforce_eager", [True, False])
def test_a_card_agrees_with_the_reference_ops_on_the_cpu(qwen_folder, tmp_path, enforce_eager, device):
    conversations = [case(tmp_path) for case in (one_picture, several_turns, long_text)]
    with LLM(qwen_folder, device="cpu", kernels="reference") as plain:
        expected = plain.chat(conversations, GREEDY)
    with LLM(qwen_folder, device=device, dtype="float32", enforce_eager=enforce_eager) as llm:
        assert device == "cpu" or llm._runtime.ops.choices["paged_attention"].backend == "triton"
        for result, wanted in zip(llm.chat(conversations, GREEDY), expected):
            assert result.outputs[0].token_ids == wanted.outputs[0].token_ids
            assert result.outputs[0].cumulative_logprob == pytest.approx(
                wanted.outputs[0].cumulative_logprob, abs=1e-3
            )


def test_a_card_agrees_with_transformers(qwen_folder, device):
    pytest.importorskip("torchvision", reason="transformers' processor needs torchvision")
    qwen_oracle = Oracle(qwen_folder)
    messages = [user("Which way does the red stone move?")]
    batch = qwen_oracle.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    with LLM(qwen_folder, device=device, dtype="float32") as llm:
        assert_agrees(llm.generate(batch, GREEDY)[0], qwen_oracle.generate(messages, STEPS))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_shapes_model_finds_boxes_on_a_card(dtype, device):
    with LLM("shapes", device=device, dtype=dtype) as llm:
        scores = []
        for picture, prompt, shape in map(find_task, range(20)):
            result = llm.ask(picture, prompt)
            scores.append(iou(result.boxes[0], shape.xyxy(*picture.size)))
        assert sum(scores) / len(scores) > 0.8
        assert (
            result.attention(0).weights.sum(-1).allclose(result.attention(0).weights.new_ones(1), atol=1e-4)
        )
        assert llm.ask(picture, prompt, temperature=1, top_p=0.9, seed=1, repetition_penalty=1.1).boxes


@pytest.mark.parametrize("name", BUILDERS)
def test_every_family_agrees_with_the_cpu(name, tmp_path, device):
    folder = BUILDERS[name](tmp_path)
    with (
        LLM(folder, device="cpu", kernels="reference") as cpu,
        LLM(folder, device=device, dtype="float32") as card,
    ):
        wanted, got = (
            llm.ask(texture(300, 200), "What is this?", max_tokens=4, ignore_eos=True) for llm in (cpu, card)
        )
        assert got.tokens == wanted.tokens
        assert got.outputs[0].cumulative_logprob == pytest.approx(
            wanted.outputs[0].cumulative_logprob, abs=1e-3
        )
        torch.testing.assert_close(got.attention(0).weights, wanted.attention(0).weights, atol=1e-3, rtol=0)


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_weights_rounded_on_a_card_keep_the_boxes(quantization, device):
    with LLM("shapes", device=device, quantization=quantization) as llm:
        scores = [
            iou(llm.ask(picture, prompt).boxes[0], shape.xyxy(*picture.size))
            for picture, prompt, shape in map(find_task, range(20))
        ]
    assert sum(scores) / len(scores) > 0.8


def test_4_bit_float16_errs_no_more_than_twice_what_transformers_does(tmp_path, device):
    source = build_qwen2_vl(tmp_path / "source", tied=False, **SIZES)
    check_float16_errs_no_more_than_twice_what_transformers_does(source, tmp_path, device)
