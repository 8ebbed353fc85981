"""A whole model through the Triton kernels, in the interpreter."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.cases import picture_part, user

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
