"""GPTQ and AWQ checkpoints, against transformers on the weights that they stand for."""

import re
import shutil
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from tests.models.loading.int4_cases import check_float16_errs_no_more_than_twice_what_transformers_does
from tests.support.agreement import GREEDY, STEPS, assert_agrees, logprob_error
from tests.support.cases import one_picture
from tests.support.checkpoints import build_qwen2_vl
from tests.support.oracle import Oracle
from tests.support.published import PUBLISHED, needs_published
from tests.support.quantized import DECODER, SIZES, edit_config, quantize
from workbench import LLM, InputError
from workbench.layers.weights.loading import weight_loaders_of
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.loading.loader import build_model
from workbench.models.loading.quantization import read_scheme
from workbench.models.registry import family_of


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return build_qwen2_vl(tmp_path_factory.mktemp("source"), tied=False, **SIZES)


@pytest.fixture
def gptq(source, tmp_path):
    return quantize(source, tmp_path / "gptq", "gptq")[0]


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("gptq", {}),
        ("gptq", {"act_order": "shared"}),
        ("gptq", {"act_order": "own", "group": 64}),
        ("gptq", {"group": -1}),
        ("gptq", {"group": 256, "act_order": "shared"}),  # the last group is short
        ("gptq", {"checkpoint_format": "gptq_v2"}),
        ("gptq", {"which": f"{DECODER}|lm_head"}),
        ("awq", {}),
        ("awq", {"group": 32, "which": r"layers\.1\.mlp\..*weight"}),
    ],
    ids=str,
)
def test_agrees_with_transformers_on_the_twin(source, tmp_path, method, options):
    folder, twin = quantize(source, tmp_path / "model", method, **options)
    messages = one_picture(tmp_path)
    with LLM(folder, device="cpu", quantization=method) as llm:
        [result] = llm.chat(messages, GREEDY)
    assert_agrees(result, Oracle(twin).generate(messages, STEPS))
    assert result.settings["quantization"] == method


def test_weights_stay_packed(source, gptq):
    layer_weights = 2 * 384 * (2 * 384 + 2 * 128 + 3 * 1152)
    with LLM(source, device="cpu") as dense, LLM(gptq, device="cpu") as packed:
        saved = dense._runtime.weight_bytes - packed._runtime.weight_bytes
        assert "4-bit gptq" in packed.explain()
    assert saved == layer_weights * (2 - 1 / 2 - 5 / 128)


def test_float16_errs_no_more_than_twice_what_transformers_does(source, tmp_path):
    check_float16_errs_no_more_than_twice_what_transformers_does(source, tmp_path, "cpu")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "fp8"}, "'fp8'"),
        ({"quant_method": "compressed-tensors"}, "'compressed-tensors'"),
        ({"quant_method": "gptq", "bits": 8}, "8-bit gptq"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "'marlin' layout"),
        ({"quant_method": "awq", "version": "GEMV"}, "'gemv' layout"),
        ({"quant_method": "awq", "zero_point": False}, "no zero_point"),
        ({"quant_method": "gptq", "group_size": 16}, "group_size 16"),
        ({"quant_method": "gptq", "group_size": 64}, r"qzeros is \[9, 48\], not \[18, 48\]"),
        ({"quant_method": "awq"}, "unexpected tensors .*g_idx"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(gptq, config, message):
    edit_config(gptq, quantization_config=config)
    with pytest.raises(InputError, match=message):
        LLM(gptq)


def test_the_quantization_argument_must_agree_with_the_checkpoint(source, gptq):
    for folder, asked, message in [
        (gptq, "awq", "quantization='awq', but .* is quantised with gptq"),
        (source, "gptq", "is not quantised"),
        (gptq, "gptq_marlin", "Unknown quantization 'gptq_marlin'.*Valid: awq, fp8, gptq"),
    ]:
        with pytest.raises(InputError, match=message):
            LLM(folder, quantization=asked)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("bias", lambda t: t + 1, r"up_proj\.bias is not zero"),
        ("g_idx", lambda t: t * 0, r"up_proj\.g_idx does not put 128 inputs in each group"),
        ("qweight", lambda t: t.float(), "not int32"),
    ],
)
def test_damaged_tensors_are_refused(gptq, name, change, message):
    tensors = {key: tensor.clone() for key, tensor in load_file(gptq / "model.safetensors").items()}
    key = f"model.layers.1.mlp.up_proj.{name}"
    save_file(tensors | {key: change(tensors[key])}, gptq / "model.safetensors")
    with pytest.raises(InputError, match=message):
        LLM(gptq)


@needs_published
@pytest.mark.parametrize("release", ["Qwen2-VL-2B-Instruct-AWQ", "Qwen2-VL-72B-Instruct-GPTQ-Int4"])
def test_published_configs_want_the_published_tensors(tmp_path, release):
    shutil.copyfile(next((PUBLISHED / release).glob("config*.json")), tmp_path / "config.json")
    shutil.copy(PUBLISHED / "Qwen2-VL-2B-Instruct-AWQ/preprocessor_config.json", tmp_path)
    family = family_of(Checkpoint.find(tmp_path))
    listed = re.findall(r"^([^#\s]+) \[(.*)\]", (PUBLISHED / release / "tensor_names.txt").read_text(), re.M)
    stored = {
        name.format(i=index): tuple(map(int, shape.split(",")))
        for name, shape in listed
        for index in range(32 if name.startswith("visual") else family.spec.layers)
    }
    slots = weight_loaders_of(build_model(family, stored, read_scheme(family.checkpoint)))
    wanted = {
        name: shape for name, shape in stored.items() if not re.search(r"(o|gate|up|down)_proj.bias", name)
    }
    assert {name: slot.shape for name, slot in slots.items()} == wanted


@needs_published
@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_stand_ins_for_the_published_2b(tmp_path, method):
    folder, script = tmp_path / "model", PUBLISHED.parent / "make_standin.py"
    subprocess.run([sys.executable, script, "Qwen2-VL-2B-Instruct", folder, "--quantize", method], check=True)
    messages = one_picture(tmp_path)
    reference = Oracle(tmp_path / "model-dequantized").generate(messages, STEPS)
    for ranks in 1, 2:
        with LLM(folder, device="cpu", tensor_parallel_size=ranks) as llm:
            [result] = llm.chat(messages, GREEDY)
        print(f"{method}, tensor_parallel_size={ranks}: error {logprob_error(result, reference):.1e}")
        assert_agrees(result, reference)
