"""A whole model through the Triton kernels: in the interpreter, and on a card where there is one."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.agreement import GREEDY, STEPS, assert_agrees
from tests.support.cases import long_text, one_picture, picture_part, several_turns, user
from tests.support.scenes import find_task
from workbench import LLM, iou

SCRIPT = """
import json, sys
from workbench import LLM, SamplingParams
llm = LLM(sys.argv[1], device="cpu", dtype="float32", kernels="triton", max_num_batched_tokens=40)
params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
outputs = [result.outputs[0] for result in llm.chat(json.loads(sys.argv[2]), params)]
print(json.dumps([llm.explain(), [[out.token_ids, out.cumulative_logprob] for out in outputs]]))
"""


def test_a_small_model_generates_the_right_tokens_in_the_interpreter(qwen_folder, qwen_oracle, tmp_path):
    conversations = [[user(picture_part(tmp_path, 112, 84), "What is this?")], [user("Hello")]]
    command = [sys.executable, "-c", SCRIPT, str(qwen_folder), json.dumps(conversations)]
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    explanation, answers = json.loads(done.stdout)
    for op in (
        "add_rms_norm",
        "layer_norm",
        "silu_and_mul",
        "quick_gelu",
        "rotary",
        "write_kv",
        "paged_attention",
    ):
        assert f"{op:<18}triton" in explanation
    for messages, (token_ids, total) in zip(conversations, answers, strict=True):
        reference = qwen_oracle.generate(messages, 4)
        assert token_ids == reference.token_ids
        assert total == pytest.approx(float(reference.logprobs.amax(-1).sum()), abs=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("enforce_eager", [True, False])
def test_a_card_agrees_with_the_reference_ops_on_the_cpu(qwen_folder, tmp_path, enforce_eager):
    conversations = [case(tmp_path) for case in (one_picture, several_turns, long_text)]
    with LLM(qwen_folder, device="cpu", kernels="reference") as plain:
        expected = plain.chat(conversations, GREEDY)
    with LLM(qwen_folder, device="cuda", dtype="float32", enforce_eager=enforce_eager) as llm:
        assert "paged_attention   triton" in llm.explain()
        for result, wanted in zip(llm.chat(conversations, GREEDY), expected):
            assert result.outputs[0].token_ids == wanted.outputs[0].token_ids
            assert result.outputs[0].cumulative_logprob == pytest.approx(
                wanted.outputs[0].cumulative_logprob, abs=1e-3
            )


@pytest.mark.gpu
def test_a_card_agrees_with_transformers(qwen_folder, qwen_oracle):
    messages = [user("Which way does the red stone move?")]
    batch = qwen_oracle.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    with LLM(qwen_folder, device="cuda", dtype="float32") as llm:
        assert_agrees(llm.generate(batch, GREEDY)[0], qwen_oracle.generate(messages, STEPS))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_shapes_model_finds_boxes_on_a_card(dtype):
    with LLM("shapes", device="cuda", dtype=dtype) as llm:
        scores = []
        for picture, prompt, shape in map(find_task, range(20)):
            result = llm.ask(picture, prompt)
            scores.append(iou(result.boxes[0], shape.xyxy(*picture.size)))
        assert sum(scores) / len(scores) > 0.8
        assert (
            result.attention(0).weights.sum(-1).allclose(result.attention(0).weights.new_ones(1), atol=1e-4)
        )
        assert llm.ask(picture, prompt, temperature=1, top_p=0.9, seed=1, repetition_penalty=1.1).boxes
