"""Checkpoints that lack files, and models that are already loaded."""

import copy
import gc
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models.fine_tunes.test_adapters import EVERYTHING, MESSAGES, answer, edit_json
from tests.support import checkpoints
from tests.support.adapters import adapted
from tests.support.agreement import GREEDY, STEPS, assert_agrees
from workbench import LLM
from workbench.errors import InputError


@pytest.fixture(scope="module")
def expected(qwen_oracle):
    return qwen_oracle.generate(MESSAGES, STEPS)


def test_a_trainers_checkpoint_borrows_the_files_that_it_lacks(qwen_folder, qwen_oracle, expected, tmp_path):
    folder = tmp_path / "checkpoint-500"
    copy.deepcopy(qwen_oracle.model).save_pretrained(folder)
    with pytest.raises(InputError, match="name the base model as tokenizer="):
        LLM(folder)
    qwen_oracle.processor.tokenizer.save_pretrained(folder)
    result = answer(folder, tokenizer=qwen_folder)
    assert_agrees(result, expected)
    assert result.settings["tokenizer"] == str(qwen_folder)

    edit_json(folder / "config.json", _name_or_path=str(qwen_folder))
    assert_agrees(answer(folder), expected)
    qwen_oracle.processor.save_pretrained(tmp_path)
    with LLM(folder, device="cpu") as llm:
        [result] = llm.chat(MESSAGES, GREEDY)
        assert result.settings["tokenizer"] == str(tmp_path)
        assert result.verify().ok


def test_tokenizer_wins_over_the_models_own_files(qwen_folder, tmp_path):
    (tmp_path / "chat_template.jinja").write_text(checkpoints.QWEN3_TEMPLATE)
    assert "helpful" in answer(qwen_folder).prompt
    assert "helpful" not in answer(qwen_folder, tokenizer=tmp_path).prompt
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="has no tokenizer or processor files"):
        LLM(qwen_folder, tokenizer=tmp_path / "empty")


def test_nested_tensor_names(expected, tmp_path):
    file = checkpoints.build_qwen2_vl(tmp_path, layout="current") / "model.safetensors"
    deeper = {
        "model.language_model.": "model." + "language_model." * 3,
        "model.visual.": "model.language_model.visual.",
    }
    tensors = load_file(file)
    nested = {
        new + n.removeprefix(old): t.clone()
        for n, t in tensors.items()
        for old, new in deeper.items()
        if n.startswith(old)
    }
    save_file(nested, file, {"format": "pt"})
    with LLM(tmp_path, device="cpu") as llm:
        [result] = llm.chat(MESSAGES, GREEDY)
        assert_agrees(result, expected)
        assert result.verify().ok


def test_a_loaded_model_is_copied_and_never_changed(qwen_folder, qwen_oracle, expected, tmp_path):
    model = copy.deepcopy(qwen_oracle.model).train()
    model.name_or_path = shutil.copytree(qwen_folder, tmp_path / "gone", ignore=lambda _, names: names)
    config = model.config.to_dict()
    with LLM(model, tokenizer=qwen_oracle.processor, device="cpu") as llm:
        assert model.training and model.config.to_dict() == config
        torch.testing.assert_close(model.state_dict(), qwen_oracle.model.state_dict(), rtol=0, atol=0)
        with torch.no_grad():
            model.lm_head.weight.zero_()
        gc.collect()
        [result] = llm.chat(MESSAGES, GREEDY)
        assert_agrees(result, expected)
        assert result.verify().ok
        folder = llm._runtime.family.checkpoint.parts.base.folder
    del llm, result
    gc.collect()
    assert not folder.exists()


def test_a_peft_object_answers_as_it_stands(qwen_oracle, expected):
    oracle = adapted(qwen_oracle, **EVERYTHING)
    tuned, model = oracle.generate(MESSAGES, STEPS), oracle.model
    before = copy.deepcopy(model.state_dict())
    assert_agrees(answer(model), tuned)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with model.disable_adapter():
        assert_agrees(answer(model), expected)
    model.merge_adapter()
    assert_agrees(answer(model), tuned)
    with pytest.raises(InputError, match="DoRA"):
        LLM(adapted(qwen_oracle, target_modules=["q_proj"], use_dora=True).model)
    with pytest.raises(InputError, match="is a Linear: give a transformers or PEFT model"):
        LLM(torch.nn.Linear(1, 1))
