"""FP8 checkpoints against their dequantised twins in transformers."""

import pytest
import torch

from tests.support.agreement import GREEDY, STEPS, assert_agrees
from tests.support.cases import one_picture, user
from tests.support.oracle import Oracle
from tests.support.quantized import edit_config
from tests.support.qwen_moe import QUANTIZED, build_qwen3_vl_moe, one_by_one, read, to_fp8, write
from workbench import LLM, InputError
from workbench.engine.memory.estimate import LoadPlan

TEXT = [user("the red stone is under the old tree near the blue house on the road")]
O_PROJ = "model.language_model.layers.1.self_attn.o_proj.weight"


@pytest.fixture(scope="module")
def pair(subject_of, tmp_path_factory):
    """In Qwen3.5's layout. Blocks are cut short at some edges, and cut again by a second rank."""
    source = subject_of("qwen3_5_moe").folder
    return to_fp8(source, tmp_path_factory.mktemp("fp8") / "model", one_by_one(read(source)), (64, 128))


@pytest.mark.parametrize("ranks", [1, 2])
def test_it_matches_its_twin(pair, ranks):
    with LLM(pair[0], device="cpu", tensor_parallel_size=ranks, quantization="fp8") as llm:
        assert_agrees(llm.chat(TEXT, GREEDY)[0], Oracle(pair[1]).generate(TEXT, STEPS), tolerance=5e-3)


def test_weights_stay_at_one_byte_and_the_estimate_knows(pair):
    stored = sum(weight.nbytes for weight in read(pair[0]).values())
    with LLM(pair[0], device="cpu") as llm:
        runtime = llm._runtime
        assert stored < runtime.weight_bytes < 1.02 * stored
        plan = LoadPlan(runtime.family, runtime.config, runtime.scheme, None, runtime.device)
        assert plan.need.weights == runtime.weight_bytes
        assert "8-bit fp8 and bfloat16 weights" in llm.explain()
        [result] = llm.chat(TEXT, GREEDY)
        assert runtime.engine.call(lambda r: r.graphs.failure is None and r.graphs._recorded is not None)
        assert result.verify(reference=pair[1]).ok


def test_fused_transposed_experts_in_blocks_of_128_and_a_quantised_tower(tmp_path):
    source = build_qwen3_vl_moe(tmp_path / "source", experts={"moe_intermediate_size": 256})
    which = rf"{QUANTIZED}|blocks.*linear_fc\d\.weight"
    (folder, twin), messages = (
        to_fp8(source, tmp_path / "fp8", read(source), (128, 128), which),
        one_picture(tmp_path),
    )
    with LLM(folder, device="cpu") as llm, LLM(twin, device="cpu") as plain:
        [result], [other] = llm.chat(messages, GREEDY), plain.chat(messages, GREEDY)
        assert_agrees(result, Oracle(twin).generate(messages, STEPS), tolerance=5e-3)
        torch.testing.assert_close(result.gradients("embed"), other.gradients("embed"), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: weights.pop(f"{O_PROJ}_scale_inv"), "stored in FP8, but has no weight_scale_inv"),
        (lambda weights: weights[O_PROJ].view(torch.uint8)[3, 5].fill_(255), "holds NaN"),
        (lambda weights: weights.update({O_PROJ: weights[O_PROJ].bfloat16()}), "has FP8 scales, but is"),
    ],
)
def test_damaged_weights_are_refused(pair, tmp_path, damage, message):
    weights = read(pair[0])
    damage(weights)
    with pytest.raises(InputError, match=rf"o_proj\.weight.*{message}"):
        LLM(write(tmp_path, weights, pair[0]), device="cpu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "fp8"}, "weight_block_size None"),
        ({"quant_method": "fp8", "weight_block_size": [128, 16]}, r"weight_block_size \[128, 16\]"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "'static' scales"),
        ({"quant_method": "gptq"}, "gptq, which is not supported for a mixture of experts"),
    ],
)
def test_other_schemes_are_refused_before_weights_are_read(hybrid_moe, tmp_path, settings, message):
    edit_config(write(tmp_path, {}, hybrid_moe.folder), quantization_config=settings)
    with pytest.raises(InputError, match=message):
        LLM(tmp_path, device="cpu")
