import json
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.agreement import GREEDY, STEPS, assert_agrees, logprob_error
from tests.support.cases import one_picture
from tests.support.checkpoints import build_qwen2_vl
from tests.support.oracle import Oracle
from workbench import LLM, InputError


@pytest.fixture
def copy(qwen_folder, tmp_path):
    return shutil.copytree(qwen_folder, tmp_path / "copy")


def rewrite_first_shard(folder, change):
    shard = min(folder.glob("*.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    name = change(tensors)
    save_file(tensors, shard)
    return name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("layout", "tied"), [("published", False), ("current", True), ("current", False)])
def test_layouts_and_stored_dtypes(tmp_path, layout, tied, dtype):
    folder = build_qwen2_vl(tmp_path / "model", layout=layout, tied=tied, dtype=dtype)
    messages = one_picture(tmp_path)
    [result] = LLM(folder, device="cpu").chat(messages, GREEDY)
    assert_agrees(result, Oracle(folder).generate(messages, STEPS))
    assert f"torch.{result.settings['weights']}" == str(dtype)


def test_what_transformers_saves_today(qwen_oracle, tmp_path):
    qwen_oracle.model.save_pretrained(tmp_path / "saved", max_shard_size="500KB")
    qwen_oracle.processor.save_pretrained(tmp_path / "saved")
    messages = one_picture(tmp_path)
    [result] = LLM(tmp_path / "saved").chat(messages, GREEDY)
    assert_agrees(result, qwen_oracle.generate(messages, STEPS))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_errs_no_more_than_twice_what_transformers_does(
    qwen_folder, qwen_oracle, tmp_path, dtype
):
    messages = one_picture(tmp_path)
    exact, half = qwen_oracle.generate(messages, 1), Oracle(qwen_folder)
    half.model = type(half.model).from_pretrained(qwen_folder, dtype=dtype)
    theirs = (half.generate(messages, 1).logprobs - exact.logprobs).abs().max()
    [result] = LLM(qwen_folder, dtype=dtype).chat(
        messages, type(GREEDY)(temperature=0, max_tokens=1, logprobs=200)
    )
    assert 1e-4 < logprob_error(result, exact) <= 2 * theirs


def test_a_missing_tensor_is_named(copy):
    name = rewrite_first_shard(copy, lambda tensors: tensors.popitem()[0])
    with pytest.raises(InputError, match=f"lacks tensor {name}"):
        LLM(copy)


def test_an_unexpected_tensor_is_named(copy):
    rewrite_first_shard(copy, lambda tensors: tensors.update({"model.adapter.weight": torch.zeros(2)}))
    with pytest.raises(InputError, match=r"unexpected tensor model\.adapter\.weight"):
        LLM(copy)


def test_a_wrong_shape_is_named(copy):
    rewrite_first_shard(copy, lambda tensors: tensors.update({min(tensors): torch.zeros(3)}))
    with pytest.raises(InputError, match=r"is \[3\], not"):
        LLM(copy)


def test_a_truncated_shard_is_named(copy):
    shard = max(copy.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{shard.name} is damaged or cut short"):
        LLM(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "moondream1"}, r"'moondream1'.*Supported: qwen2_vl"),
        ({"rope_scaling": {"type": "linear", "factor": 4}}, "linear"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_what_we_cannot_run_is_refused_by_name(copy, change, message):
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(InputError, match=message):
        LLM(copy)


def test_an_unreachable_default_names_the_alternatives(monkeypatch):
    def refuse(*_, **__):
        raise OSError("403 Forbidden")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", refuse)
    with pytest.raises(InputError, match=r"Qwen/Qwen2-VL-2B-Instruct.*403.*SmolVLM-256M-Instruct.*'shapes'"):
        LLM()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "float61"}, "Did you mean 'float16'"),
        ({"max_model_length": 5}, "Did you mean 'max_model_len'"),
        ({"max_model_len": 10**6}, "exceeds the model's 32768"),
        ({"device": "tpu"}, "device='tpu'"),
        ({"max_num_seqs": 0}, "max_num_seqs=0"),
        ({"gpu_memory_utilization": 1.5}, "gpu_memory_utilization=1.5"),
        ({"limit_mm_per_prompt": {"images": 2}}, "Did you mean 'image'"),
        ({"mm_processor_kwargs": {"max_pixel": 2}}, "Did you mean 'max_pixels'"),
        ({"mm_processor_kwargs": {"do_image_splitting": False}}, "no effect"),
        ({"revision": "main"}, "is a folder"),
        ({"max_model_len": 4096, "kv_cache_memory_bytes": 10**5}, "lower max_model_len"),
    ],
)
def test_bad_settings_are_refused(qwen_folder, settings, message):
    with pytest.raises(InputError, match=message):
        LLM(qwen_folder, **settings)
