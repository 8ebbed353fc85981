from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests.support import other_models
from workbench import LLM


class Class:
    """A checkpoint, our engine on it, and transformers by itself."""

    def __init__(self, folder):
        self.folder = folder
        self.llm = LLM(folder, dtype="float32")
        self.processor = transformers.AutoProcessor.from_pretrained(folder)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, attn_implementation="eager"
        )

    def inputs(self, pictures, question):
        if self.processor.chat_template is None:
            batch = self.processor(
                text="<image>" * len(pictures) + question, images=[pictures], return_tensors="pt"
            )
            return {name: value for name, value in batch.items() if name != "labels"}
        content = [*({"type": "image", "image": p} for p in pictures), {"type": "text", "text": question}]
        return self.processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )

    def generate(self, pictures, question, steps):
        inputs = self.inputs(pictures, question)
        output = self.model.generate(
            **inputs,
            max_new_tokens=steps,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return SimpleNamespace(
            prompt_token_ids=inputs["input_ids"][0].tolist(),
            token_ids=output.sequences[0, -steps:].tolist(),
            logprobs=torch.cat(output.logits).log_softmax(-1),
        )


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    loaded = []

    @cache
    def build(name):
        loaded.append(Class(other_models.save(tmp_path_factory.mktemp(name), *other_models.MODELS[name]())))
        return loaded[-1]

    yield build
    for each in loaded:
        each.llm.close()


@pytest.fixture(params=other_models.MODELS)
def served(request, load):
    return load(request.param)
