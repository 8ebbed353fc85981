"""Adapters that PEFT saved give PEFT's answers."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import checkpoints, other_models, quantized
from tests.support.adapters import adapted
from tests.support.agreement import GREEDY, STEPS, assert_agrees, logprob_error
from tests.support.cases import texture, user
from tests.support.families import BUILDERS
from workbench import LLM, diff, load_run
from workbench.errors import InputError
from workbench.models.loading.adapter import Merged
from workbench.sweep.executors.worker import LoadResult, Worker, WorkerConfig

PICTURE = texture(84, 56)
MESSAGES = [user({"type": "image", "image": PICTURE}, "What is this?")]
EVERYTHING = {
    "target_modules": ["q_proj", "v_proj", "o_proj", "up_proj", "down_proj", "qkv", "proj", "fc1", "mlp.2"],
    "rank_pattern": {"v_proj": 2, r"blocks\.1\.attn\.qkv": 7},
    "alpha_pattern": {"layers.1.self_attn.q_proj": 1, "down_proj": 3},
    "use_rslora": True,
    "modules_to_save": ["ln_q", "post_attention_layernorm"],
    "size": 0.05,
}


def answer(model, **settings):
    with LLM(model, device="cpu", **settings) as llm:
        return llm.chat(MESSAGES, GREEDY)[0]


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def lora(qwen_oracle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    return folder, adapted(qwen_oracle, folder, **EVERYTHING).generate(MESSAGES, STEPS)


@pytest.fixture(scope="module")
def tuned(qwen_folder, lora):
    with LLM(qwen_folder, adapter=lora[0], device="cpu") as llm:
        yield llm


def test_an_adapter_on_decoder_and_tower_agrees_with_peft(qwen, tuned, lora):
    [result], [plain] = tuned.chat(MESSAGES, GREEDY), qwen.chat(MESSAGES, GREEDY)
    assert_agrees(result, lora[1])
    assert plain.outputs[0].token_ids != lora[1].token_ids
    assert diff(plain, result).settings["adapter"] == (None, str(lora[0]))
    assert f"{lora[0]}, merged" in tuned.explain()
    assert result.verify().ok


def test_an_adapter_finds_its_base_or_lies_beside_it(qwen_folder, lora, tmp_path):
    result = answer(lora[0])
    assert_agrees(result, lora[1])
    assert result.settings["base_model"] == str(qwen_folder)
    for folder in qwen_folder, lora[0]:
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    with LLM(tmp_path, device="cpu") as llm:
        [result] = llm.chat(MESSAGES, GREEDY)
        assert_agrees(result, lora[1])
        assert result.verify().ok  # transformers must not apply it a second time
    with pytest.raises(InputError, match="holds an adapter already"):
        LLM(tmp_path, adapter=lora[0])


def test_old_module_names_in_a_pickle(qwen_folder, lora, tmp_path):
    tensors = load_file(lora[0] / "adapter_model.safetensors")
    old = {
        n.replace(".model.visual.", ".visual.").replace(".language_model.", "."): t
        for n, t in tensors.items()
    }
    assert not old.keys() & tensors.keys()
    torch.save(old, tmp_path / "adapter_model.bin")
    shutil.copy(lora[0] / "adapter_config.json", tmp_path)
    assert_agrees(answer(qwen_folder, adapter=tmp_path), lora[1])


@pytest.mark.parametrize(
    "config",
    [
        {"target_modules": ["lm_head", "k_proj"], "bias": "all"},
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {
            "target_modules": ["k_proj"],
            "modules_to_save": ["embed_tokens", "lm_head"],
            "prepare": lambda model: model.resize_token_embeddings(648, mean_resizing=False),
        },
    ],
)
def test_tied_embeddings_change_as_in_peft(qwen_folder, qwen_oracle, tmp_path, config):
    oracle = adapted(qwen_oracle, tmp_path, **config)
    with LLM(qwen_folder, adapter=tmp_path, device="cpu") as llm:
        [result] = llm.chat(MESSAGES, GREEDY)
        assert_agrees(result, oracle.generate(MESSAGES, STEPS))
        assert result.verify().ok


@pytest.mark.parametrize("family", ["qwen3_5", "idefics3"])
def test_all_linear_layers_of_other_families(tmp_path, family):
    oracle = adapted(
        BUILDERS[family](tmp_path / "base"), tmp_path / "lora", target_modules="all-linear", size=0.05
    )
    expected = oracle.generate(MESSAGES, STEPS)
    assert_agrees(answer(tmp_path / "lora"), expected)
    with LLM(tmp_path / "lora", device="cpu", dtype="float16") as llm:
        assert llm.chat(MESSAGES, GREEDY)[0].verify().ok
        stored = llm._runtime.family.stored_tensors()
    # A family that splits a projection leaves its update apart, or half precision would round it.
    assert all(
        isinstance(t.read, Merged) for n, t in stored.items() if re.search(r"layers.*_proj\w*\.weight", n)
    )


def test_through_transformers_own_class(tmp_path):
    base = other_models.save(tmp_path / "base", *other_models.llava())
    oracle = adapted(base, tmp_path / "lora", target_modules="all-linear", size=0.05)
    expected = oracle.generate(MESSAGES, STEPS)
    assert_agrees(answer(oracle.model, tokenizer=oracle.processor), expected)
    # Before transformers 4.52, the decoder was a whole language model and nothing stood under "model".
    file = tmp_path / "lora" / "adapter_model.safetensors"
    old = {
        name.replace("model.model.model.language_model.", "model.model.language_model.model.").replace(
            "model.model.model.vision_tower.", "model.model.vision_tower.vision_model."
        ): tensor.clone()
        for name, tensor in load_file(file).items()
    }
    save_file(old, file)
    with LLM(tmp_path / "lora", device="cpu") as llm:
        [result] = llm.chat(MESSAGES, GREEDY)
        assert_agrees(result, expected)
        assert result.verify().ok


def test_an_update_below_bfloat16s_step_is_not_rounded_away(qwen, qwen_folder, qwen_oracle, tmp_path):
    oracle = adapted(qwen_oracle, tmp_path, target_modules="all-linear", size=1e-4)
    expected = oracle.generate(MESSAGES, STEPS)
    effect = logprob_error(qwen.chat(MESSAGES, GREEDY)[0], expected)
    assert logprob_error(answer(tmp_path), expected) < effect / 20


def test_in_half_precision_it_is_kept_beside_the_weights(lora):
    with LLM(lora[0], device="cpu", dtype="bfloat16") as llm:
        assert "kept beside" in llm.explain()
        assert llm.chat(MESSAGES, GREEDY)[0].verify().ok


def test_on_a_4_bit_base_over_two_ranks(tmp_path):
    base = checkpoints.build_qwen2_vl(tmp_path / "base", **quantized.SIZES)
    packed, twin = quantized.quantize(base, tmp_path / "gptq", "gptq", act_order="own")
    expected = adapted(twin, tmp_path / "lora", **EVERYTHING).generate(MESSAGES, STEPS)
    with LLM(packed, adapter=tmp_path / "lora", device="cpu", tensor_parallel_size=2) as llm:
        [result] = llm.chat(MESSAGES, GREEDY)
        assert_agrees(result, expected)
        assert result.verify(reference=twin).ok
    assert_agrees(answer(packed, adapter=tmp_path / "lora"), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peft_type": "IA3"}, "type IA3"),
        ({"use_dora": True}, "DoRA"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4"),
        ({"trainable_token_indices": [1]}, "trainable tokens"),
        ({"base_model_name_or_path": "/gone/base"}, "adapter for '/gone/base'. Name the base yourself"),
    ],
)
def test_other_kinds_are_refused_by_name(lora, tmp_path, change, message):
    shutil.copytree(lora[0], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", **change)
    with pytest.raises(InputError, match=message):
        LLM(tmp_path)


def test_an_adapter_for_another_model_is_refused(lora, idefics_folder, qwen_folder, tmp_path):
    with pytest.raises(InputError, match="which this model does not have"):
        LLM(idefics_folder, adapter=lora[0])
    with pytest.raises(InputError, match=r"trained on a \S+ of \[\d+, \d+\], but this model's is"):
        LLM(checkpoints.build_qwen2_vl(tmp_path, intermediate_size=64), adapter=lora[0])
    with pytest.raises(InputError, match=r"has no adapter_config\.json"):
        LLM(qwen_folder, adapter=qwen_folder)


def test_a_saved_run_knows_its_adapter(qwen, qwen_folder, lora, tmp_path):
    def sweep(llm, out=tmp_path / "run"):
        return llm.sweep(PICTURE, "What?", max_tokens=2, out=out)

    own = shutil.copytree(lora[0], tmp_path / "mine")
    for _ in range(2):
        with LLM(qwen_folder, adapter=own, device="cpu") as llm:
            sweep(llm)
    assert load_run(tmp_path / "run")[0].settings["adapter"] == str(own)
    joined = sweep(qwen, None).join(load_run(tmp_path / "run"))
    assert list(joined.df["model"]) == [str(qwen_folder), f"{qwen_folder} (mine)"]
    with pytest.raises(InputError, match=r"with adapter='\S+mine', not None"):
        sweep(qwen)
    file = own / "adapter_model.safetensors"
    save_file({name: tensor * 2 for name, tensor in load_file(file).items()}, file)
    with LLM(qwen_folder, adapter=own, device="cpu") as llm, pytest.raises(InputError, match="files changed"):
        sweep(llm)


def test_a_worker_loads_the_same_adapter(tuned):
    worker = Worker(WorkerConfig.of(tuned._runtime), (), torch.get_num_threads())
    assert worker.load() is LoadResult.LOADED  # which compares the fingerprints
    assert worker._runtime.family.lora.updates.keys() == tuned._runtime.family.lora.updates.keys()
    worker.close()
