"""YaRN, from config.json and from `hf_overrides`."""

import json
import math

import pytest
import torch
import transformers as hf
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tests.support.agreement import GREEDY, STEPS, assert_agrees, logprob_error
from tests.support.cases import texture, user
from tests.support.families import BUILDERS
from tests.support.oracle import Oracle
from workbench import LLM, InputError
from workbench.layers.rotary import inverse_frequencies
from workbench.models.loading.overrides import overridden
from workbench.models.spec import _read_rope
from workbench.sweep.executors.worker import LoadResult, Worker, WorkerConfig

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16384}
MESSAGES = [user({"type": "image", "image": texture(96, 64), "min_pixels": 1024}, "the red stone is old")]


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_it_agrees_with_transformers(tmp_path, name):
    """Qwen3.5 rotates a quarter of a head, so it also shows that the gain leaves the rest alone."""
    folder = BUILDERS[name](tmp_path)
    with LLM(folder, device="cpu", hf_overrides={"rope_scaling": YARN}) as llm:
        [result] = llm.chat(MESSAGES, GREEDY)
        assert llm._runtime.family.spec.context == 65536
        assert result.settings["hf_overrides"] == {"rope_scaling": YARN}
    assert logprob_error(result, Oracle(folder).generate(MESSAGES, 1 + STEPS)) > 1e-2

    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    rope = text.get("rope_parameters") or text["rope_scaling"]
    rope.pop("type", None)
    rope |= YARN
    (folder / "config.json").write_text(json.dumps(config))
    reference = Oracle(folder).generate(MESSAGES, STEPS)
    assert_agrees(result, reference)
    with LLM(folder, device="cpu") as llm:
        assert_agrees(llm.chat(MESSAGES, GREEDY)[0], reference)


@pytest.mark.parametrize(
    "extra", [{}, {"beta_fast": 16, "beta_slow": 2, "truncate": False, "attention_factor": 1.3}]
)
def test_frequencies_at_the_real_size(extra):
    rope = YARN | {"original_max_position_embeddings": 262144, "rope_theta": 1e7} | extra
    config = hf.Qwen3_5TextConfig(rope_parameters=rope | {"partial_rotary_factor": 0.25}, head_dim=256)
    frequencies, gain = ROPE_INIT_FUNCTIONS["yarn"](config, "cpu")
    yarn = _read_rope({"rope_parameters": rope, "max_position_embeddings": 262144}).yarn
    torch.testing.assert_close(
        yarn.stretched(inverse_frequencies(1e7, 64), 1e7), frequencies, atol=0, rtol=3e-7
    )
    assert math.isclose(yarn.gain, gain)


def test_overrides_reach_verify_workers_and_saved_runs(qwen_folder, tmp_path, monkeypatch):
    overrides = {"text_config": {"rope_parameters": YARN}}
    with LLM(qwen_folder, device="cpu", hf_overrides=overrides) as llm:
        [result] = llm.chat(MESSAGES, GREEDY)
        assert result.verify().ok and result.verify(reference=qwen_folder).ok
        llm.sweep(None, "Hi", max_tokens=1, out=tmp_path)
        monkeypatch.setattr("warnings.showwarning", None)  # so that the worker's own is undone
        worker = Worker(WorkerConfig.of(llm._runtime), (), torch.get_num_threads())
        assert worker.load() == LoadResult.LOADED
        assert worker._runtime.family.spec.rope.yarn.factor == 4
        worker.close()
    with LLM(qwen_folder, device="cpu") as llm, pytest.raises(InputError, match=r"with hf_overrides=.*yarn"):
        llm.sweep(None, "Hi", max_tokens=1, out=tmp_path)


def test_a_setting_is_found_at_either_level_and_under_either_name():
    config = {"model_type": "a", "text_config": {"rope_parameters": {"rope_theta": 5, "mrope_section": [1]}}}
    changed = overridden(config, {"rope_theta": 7, "rope_scaling": {"type": "yarn"}})
    rope = {"rope_theta": 7, "mrope_section": [1], "rope_type": "yarn"}
    assert changed == {"model_type": "a", "text_config": {"rope_parameters": rope}}
    assert config["text_config"]["rope_parameters"]["rope_theta"] == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"rope_scalling": YARN}, "rope_scalling.*rope_scaling"),
        ({"rope_scaling": "yarn"}, "give a dict"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "factor=None"),
        ({"rope_scaling": YARN | {"mscale": 1}}, "mscale"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, "'dynamic' rotary scaling"),
        ({"vocab_size": object()}, "plain values"),
        (lambda config: config, "give a dict"),
    ],
)
def test_bad_overrides_are_refused(qwen_folder, overrides, message):
    with pytest.raises(InputError, match=message):
        LLM(qwen_folder, hf_overrides=overrides)


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": {"rope_theta": 5}, "rope_scaling": YARN},
        {"rope_scaling": {"type": "yarn", "rope_type": "default", "factor": 4}},
    ],
)
def test_yarn_that_the_config_contradicts_is_refused(config):
    with pytest.raises(InputError, match="'yarn' in one place"):
        _read_rope(config)
