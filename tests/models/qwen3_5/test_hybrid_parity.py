"""Qwen3.5 against transformers, and the details of its checkpoints that are easy to get wrong.

The stand-in's weights make every part of a layer matter. So agreement fails for a norm of the wrong kind, a
gate read from the wrong channels, a wrong split of in_proj_qkv, a head turned whole, or a loaded draft head.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.agreement import GREEDY, STEPS, assert_agrees, logprob_error
from tests.support.cases import SHORT_CASES, long_text, texture, user
from tests.support.oracle import Oracle
from tests.support.quantized import quantize
from tests.support.qwen3_5 import build_qwen3_5, write_weights
from workbench import LLM, InputError, ablate, diff

TEXT = [user("the red stone is under the old tree near the blue house on the road")]


def changed(folder, target, change_weights=None, **text_config):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    config = json.loads((target / "config.json").read_text())
    config["text_config"] |= text_config
    (target / "config.json").write_text(json.dumps(config))
    if change_weights:
        weights = load_file(next(folder.glob("*.safetensors")))
        write_weights(
            target, {name: change_weights(name, w) for name, w in weights.items() if "mtp" not in name}
        )
    return target


@pytest.mark.parametrize("name", SHORT_CASES)
def test_alone_and_then_from_a_snapshot(hybrid, hybrid_case, name):
    messages, reference = hybrid_case(name)
    hybrid.reset_prefix_cache()
    [cold], [warm] = hybrid.chat(messages, GREEDY), hybrid.chat(messages, GREEDY)
    assert_agrees(cold, reference)
    assert_agrees(warm, reference)
    assert cold.num_cached_tokens == 0
    assert warm.num_cached_tokens > len(warm.prompt_token_ids) - 24


def test_eleven_thousand_tokens_in_chunks(tmp_path):
    slim = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "linear_num_value_heads": 2}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "linear_num_key_heads": 1}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    folder = build_qwen3_5(tmp_path / "model", vision=vision, **slim, **heads)
    messages = long_text(tmp_path)
    with LLM(folder, device="cpu", max_num_batched_tokens=1000) as llm:
        assert_agrees(llm.chat(messages, GREEDY)[0], Oracle(folder).generate(messages, STEPS))


def test_as_transformers_saves_it(hybrid_oracle, hybrid_case, tmp_path):
    hybrid_oracle.model.save_pretrained(tmp_path)
    hybrid_oracle.processor.save_pretrained(tmp_path)
    messages, reference = hybrid_case("picture_and_video")
    with LLM(tmp_path, device="cpu") as llm:
        assert_agrees(llm.chat(messages, GREEDY)[0], reference)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_four_bit_projections_match_their_dequantised_twin(hybrid_folder, tmp_path, method):
    which = r"language_model.*(_proj|_qkv|_z)\.weight"
    folder, twin = quantize(hybrid_folder, tmp_path / method, method, group=32, which=which)
    with LLM(folder, device="cpu") as llm:
        assert_agrees(llm.chat(TEXT, GREEDY)[0], Oracle(twin).generate(TEXT, STEPS), tolerance=5e-3)


def test_the_end_of_a_turn_stops_although_no_config_says_so(hybrid):
    ids = hybrid._runtime.tokenizer.special_ids
    for name in "<|im_end|>", "<|endoftext|>":
        result = hybrid.ask(None, "Hi", max_tokens=3, logit_bias={ids[name]: 100})
        assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([ids[name]], "stop")


def test_small_norm_weights_survive_bfloat16(hybrid_folder, tmp_path):
    """1 + 2^-9 is 1 in bfloat16. Applied in float32, it moves about a third of the rounded results."""
    states = []
    for value in 0, 2**-9:

        def fill(name, weight, value=value):
            return torch.full_like(weight, value) if name.endswith("input_layernorm.weight") else weight

        with LLM(changed(hybrid_folder, tmp_path / str(value), fill), device="cpu", dtype="bfloat16") as llm:
            states.append(llm.chat(TEXT, GREEDY)[0].activations("v", 0))
    assert (states[0] != states[1]).float().mean() > 0.1


def test_decay_that_underflows_within_a_chunk_and_the_keys_of_qwen3_6(hybrid_folder, tmp_path):
    def stronger(name, weight):
        return (weight + 5).bfloat16() if name.endswith("A_log") else weight

    folder = changed(hybrid_folder, tmp_path, stronger, output_gate_type="swish", partial_rotary_factor=0.25)
    with LLM(folder, device="cpu") as llm:
        [result] = llm.chat(TEXT, GREEDY)
        assert_agrees(result, Oracle(folder).generate(TEXT, STEPS))
        assert result.attention(0).weights.isfinite().all()


def test_the_rotated_share_is_read_from_the_rope_parameters(hybrid_folder, hybrid_oracle, tmp_path):
    rope = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.5,
        "mrope_section": [6, 5, 5],
    }
    folder = changed(hybrid_folder, tmp_path, rope_parameters=rope)
    with LLM(folder, device="cpu") as llm:
        [result] = llm.chat(TEXT, GREEDY)
    assert_agrees(result, Oracle(folder).generate(TEXT, STEPS))
    assert logprob_error(result, hybrid_oracle.generate(TEXT, STEPS)) > 1e-2


@pytest.mark.parametrize(
    "setting",
    [
        {"output_gate_type": "sigmoid"},
        {"attn_output_gate": False},
        {"linear_num_value_heads": 5},
        {"layer_types": ["linear_attention", "sliding_attention"] * 2},
    ],
)
def test_what_is_not_implemented_is_refused_by_name(hybrid_folder, tmp_path, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        LLM(changed(hybrid_folder, tmp_path, **setting), device="cpu")


def test_combining_marks_stay_with_their_letters(hybrid):
    split = hybrid._runtime.tokenizer._backend.pre_tokenizer.pre_tokenize_str
    assert len(split("नमस्ते")) == 1


def test_a_vocabulary_without_tokenizer_json_is_refused(hybrid_folder, tmp_path):
    changed(hybrid_folder, tmp_path).joinpath("tokenizer.json").rename(tmp_path / "vocab.json")
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        LLM(tmp_path, device="cpu")


def test_boxes_are_in_thousandths(hybrid):
    family = hybrid._runtime.family
    [span] = hybrid.ask(texture(300, 200), "Where?", max_tokens=1)._run.prompt.spans
    [box] = family.parse_boxes('[{"bbox_2d": [100, 250, 500, 1000], "label": "a"}]', span.visual).regions
    assert box.xyxy == pytest.approx((30, 50, 150, 200))
    answer = '[{"bbox_2d": [0, 0, 500, 500]}]'
    assert hybrid.ground(texture(300, 200), "it", choices=[answer])[0].xyxy == pytest.approx((0, 0, 150, 100))


def test_diff_finds_the_first_layer_that_an_edit_changes(hybrid):
    result = hybrid.ask(texture(300, 200), "Where?", max_tokens=2)
    assert diff(result, result.but(ablate([5], [2]))).first_layer == "decoder layer 2"
