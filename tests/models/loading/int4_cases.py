"""The check on 4-bit weights that the CPU and a card both run."""

from dataclasses import replace

import torch
from transformers import AutoModelForImageTextToText

from tests.support.agreement import GREEDY
from tests.support.quantized import quantize
from workbench import LLM


def check_float16_errs_no_more_than_twice_what_transformers_does(source, tmp_path, device):
    folder, twin = quantize(source, tmp_path / "model", "gptq", act_order="own")
    prompt = list(range(300, 400))

    @torch.no_grad()
    def theirs(dtype):
        model = AutoModelForImageTextToText.from_pretrained(twin, dtype=dtype)
        return model(torch.tensor([prompt])).logits[0, -1].float().log_softmax(-1)

    # The first chunk is many rows for a kernel, and the last is few.
    with LLM(folder, device=device, dtype="float16", max_num_batched_tokens=96) as llm:
        [result] = llm.generate({"prompt_token_ids": prompt}, replace(GREEDY, max_tokens=1, logprobs=200))
    exact = theirs("float32")
    error = max(abs(entry.logprob - exact[index]) for index, entry in result.outputs[0].logprobs[0].items())
    assert error <= 2 * (theirs("float16") - exact).abs().max()
