"""Mixtures of experts against transformers, in each stored layout."""

from dataclasses import replace

import pytest
import torch

import workbench as wb
from tests.engine.graph_cases import TapeRecorder, assert_same, ids, with_graphs
from tests.support.adapters import adapted
from tests.support.agreement import GREEDY, STEPS, assert_agrees, stats
from tests.support.cases import SHORT_CASES, user
from tests.support.oracle import Oracle
from tests.support.qwen_moe import build_qwen3_vl_moe, one_by_one, read, write
from workbench import LLM, InputError
from workbench.engine.graphs import why_no_graphs
from workbench_kernels import Choice, reference, select_ops

TEXT = [user("the red stone is under the old tree near the blue house on the road")]


def answer(folder, **settings):
    with LLM(folder, device="cpu", **settings) as llm:
        return llm.chat(TEXT, GREEDY)[0]


def test_in_one_chunked_batch_and_then_cached(moe, tmp_path):
    conversations = [SHORT_CASES[name](tmp_path) for name in ("several_turns", "picture_and_video")]
    moe.llm.reset_prefix_cache()
    cold, warm = (moe.llm.chat(conversations, GREEDY) for _ in range(2))
    for messages, first, second in zip(conversations, cold, warm):
        expected = moe.oracle.generate(messages, STEPS)
        assert_agrees(first, expected)
        assert_agrees(second, expected)
        assert second.num_cached_tokens > len(second.prompt_token_ids) - 24
    failure, recorded = moe.llm._runtime.engine.call(lambda r: (r.graphs.failure, r.graphs._recorded))
    assert failure is None and recorded is not None


def test_preempted_requests_resume_to_the_same_answers(moe):
    size = 8 * 16 * moe.llm._runtime.family.kv_bytes_per_token(torch.float32)
    prompts, params = [ids(28 + seed, seed) for seed in range(3)], replace(GREEDY, max_tokens=24)
    with LLM(moe.folder, device="cpu", max_model_len=64, kv_cache_memory_bytes=size) as tight:
        for result, plain in zip(tight.generate(prompts, params), moe.llm.generate(prompts, params)):
            assert result.outputs[0].token_ids == plain.outputs[0].token_ids
            assert abs(result.outputs[0].cumulative_logprob - plain.outputs[0].cumulative_logprob) < 1e-3
        assert stats(tight).preemptions > 0


def test_two_ranks(vl, tmp_path):
    messages = SHORT_CASES["one_picture"](tmp_path)
    edit = wb.hook("router", lambda x: x.flip(1), layer=2, where="picture")
    with LLM(vl.folder, device="cpu", tensor_parallel_size=2) as llm:
        assert "32+64 neurons of each expert" in llm.explain()
        [result], [alone] = llm.chat(messages, GREEDY), vl.llm.chat(messages, GREEDY)
        assert_agrees(result, vl.oracle.generate(messages, STEPS))
        for site in "router", "mlp_out":
            ours, wanted = (one.but(edit).activations(site, 2) for one in (result, alone))
            torch.testing.assert_close(ours, wanted, atol=1e-4, rtol=1e-4)


def test_as_transformers_saves_it(moe, tmp_path):
    moe.oracle.model.save_pretrained(tmp_path)
    moe.oracle.processor.save_pretrained(tmp_path)
    assert_agrees(answer(tmp_path), moe.oracle.generate(TEXT, STEPS))


def test_experts_stored_one_by_one(hybrid_moe, tmp_path):
    weights = one_by_one(read(hybrid_moe.folder))
    assert_agrees(
        answer(write(tmp_path, weights, hybrid_moe.folder)), hybrid_moe.oracle.generate(TEXT, STEPS)
    )
    del weights["model.language_model.layers.1.mlp.experts.5.up_proj.weight"]
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.experts\.0\.up_proj.*expert 5 is missing"):
        answer(write(tmp_path, weights))


@pytest.mark.parametrize("width", [64, 128])
def test_a_square_matrix_is_transposed_if_its_sibling_is(tmp_path, width):
    """transformers judges each tensor by itself, so its reference reads the other layout."""
    experts = {"moe_intermediate_size": width, "decoder_sparse_step": 2}
    folder = build_qwen3_vl_moe(tmp_path / "transposed", experts=experts)
    weights = {name: w.mT if ".experts." in name else w for name, w in read(folder).items()}
    plain = write(tmp_path / "plain", weights, folder)
    expected = Oracle(plain).generate(TEXT, STEPS)
    assert_agrees(answer(folder), expected)
    assert_agrees(answer(plain), expected)


def test_a_step_reads_only_the_chosen_experts(hybrid_moe, tmp_path):
    """The others are filled with NaN, which even a weight of zero would let through."""
    prompt, params = {"prompt_token_ids": [7]}, replace(GREEDY, max_tokens=2)
    [result], weights = hybrid_moe.llm.generate(prompt, params), read(hybrid_moe.folder)
    for layer, probabilities in enumerate(result.activations("router", tokens=[0, 1])):
        unused = sorted(set(range(8)) - set(probabilities.topk(3).indices.flatten().tolist()))
        for part in "gate_up_proj", "down_proj":
            weights[f"model.language_model.layers.{layer}.mlp.experts.{part}"][unused] = torch.nan
    with LLM(write(tmp_path, weights, hybrid_moe.folder), device="cpu") as llm:
        assert llm.generate(prompt, params)[0].outputs[0].logprobs == result.outputs[0].logprobs


def test_a_graph_follows_the_router_to_other_experts(vl):
    recorder = TapeRecorder()

    def as_one_kernel(*args):
        return (
            recorder.tape.note(reference.grouped_linear, *args)
            if recorder.tape
            else reference.grouped_linear(*args)
        )

    with with_graphs(vl.folder, "cpu", recorder, max_num_seqs=4) as llm:
        llm._runtime.engine.call(lambda r: setattr(r, "ops", replace(r.ops, grouped_linear=as_one_kernel)))
        assert_same(llm, vl.llm, [ids(length, length) for length in (15, 1, 9)], GREEDY)
    assert recorder.recorded == [4] and recorder.replays > 5


def test_no_graph_is_made_of_experts_in_plain_torch():
    card = torch.device("cuda", 0)
    ops = select_ops(card, torch.bfloat16, self_check=False)
    assert why_no_graphs(card, ops, False, experts=True) is None
    ops = replace(ops, choices={**ops.choices, "grouped_linear": Choice("reference", "it failed its check")})
    assert "experts" in why_no_graphs(card, ops, False, experts=True)


def test_an_adapter_beside_the_routed_experts(hybrid_moe, tmp_path):
    targets = r".*(q_proj|shared_expert\.(up|down)_proj)"
    expected = adapted(hybrid_moe.oracle, tmp_path, size=0.05, target_modules=targets).generate(TEXT, STEPS)
    assert_agrees(answer(hybrid_moe.folder, adapter=tmp_path), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"norm_topk_prob": False}, "norm_topk_prob"), ({"num_experts_per_tok": 9}, "num_experts_per_tok=9")],
)
def test_routing_that_is_not_implemented_is_refused(vl, change, message):
    with pytest.raises(InputError, match=message):
        answer(vl.folder, hf_overrides=change)
