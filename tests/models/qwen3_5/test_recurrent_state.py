"""The engine keeps each sequence's recurrent state exact, however its tokens are scheduled."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

import workbench as wb
from tests.engine.graph_cases import TapeRecorder, assert_same, ids, with_graphs
from tests.kernels.triton_launches import recorded_launches
from tests.support.agreement import GREEDY, STEPS, assert_agrees, stats
from tests.support.cases import SHORT_CASES, picture_part, texture, user
from workbench import LLM
from workbench.bench.shapes import HYBRID, write_metadata
from workbench.engine.graphs import why_no_graphs
from workbench.engine.job import Job
from workbench.engine.memory import capacity
from workbench.engine.memory.estimate import LoadPlan
from workbench.engine.request import Request
from workbench.engine.runner import Runner
from workbench.engine.scheduling.blocks import BlockPool
from workbench.engine.scheduling.scheduler import Scheduler
from workbench.engine.scheduling.states import StatePool
from workbench.engine.settings import EngineConfig
from workbench.layers.weights.parameter import allocate
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.registry import family_of
from workbench.prompt import Prompt
from workbench_kernels import Choice, reference, select_ops

QUESTIONS = ["What is this?", "Where is the red stone, and which bird is near the old window?", "a"]


@pytest.fixture(scope="module")
def plain(hybrid_folder):
    with LLM(hybrid_folder, device="cpu", enable_prefix_caching=False, enforce_eager=True) as llm:
        yield llm


def assert_alike(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        for a, b in zip(got.outputs, wanted.outputs, strict=True):
            assert a.token_ids == b.token_ids
            assert a.cumulative_logprob == pytest.approx(b.cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize("budget", [1, 2, 3, 17, 65])
def test_a_chunk_may_end_at_any_token(hybrid_folder, hybrid_case, budget):
    messages, expected = hybrid_case("one_picture")
    with LLM(hybrid_folder, device="cpu", max_num_batched_tokens=budget) as llm:
        for _ in "cold", "from a snapshot":
            assert_agrees(llm.chat(messages, GREEDY)[0], expected)


def test_packed_sequences_that_reuse_each_others_rows(hybrid_folder, hybrid_case):
    conversations, references = zip(*map(hybrid_case, SHORT_CASES))
    with LLM(hybrid_folder, device="cpu", max_num_batched_tokens=333, max_num_seqs=3) as llm:
        for result, expected in zip(llm.chat(list(conversations), GREEDY), references):
            assert_agrees(result, expected)


@pytest.mark.parametrize("together", [False, True])
def test_a_second_question_does_not_read_the_picture_again(hybrid, hybrid_oracle, tmp_path, together):
    hybrid.reset_prefix_cache()
    picture, before = picture_part(tmp_path, 400, 300), stats(hybrid)
    chats = [[user(picture, question)] for question in QUESTIONS]
    results = hybrid.chat(chats, GREEDY) if together else [hybrid.chat(chat, GREEDY)[0] for chat in chats]
    after, [span] = stats(hybrid), results[0]._run.prompt.spans
    assert [result.num_cached_tokens for result in results] == [0, *[span.stop // 16 * 16] * 2]
    assert after.visuals_encoded - before.visuals_encoded == 1
    assert after.steps - before.steps == STEPS * (1 if together else 3)  # a snapshot takes no step of its own
    for result, chat in zip(results, chats):
        assert_agrees(result, hybrid_oracle.generate(chat, STEPS))


def test_a_chat_that_gains_a_picture_each_turn_resumes_near_the_last_prompts_end(hybrid, plain, tmp_path):
    messages, length = [], 0
    for turn in range(3):
        messages.append(user(picture_part(tmp_path, 256, 256, seed=turn), "the red stone " * 20))
        [result] = hybrid.chat(messages, GREEDY)
        assert_alike([result], plain.chat(messages, GREEDY))
        assert result.num_cached_tokens > length - 24
        length = len(result.prompt_token_ids)
        messages.append({"role": "assistant", "content": "A stone."})


def test_a_shared_text_is_kept_from_where_two_prompts_part(hybrid, plain):
    start = ids(100, 1)["prompt_token_ids"]
    prompts = [{"prompt_token_ids": start + ids(60, seed)["prompt_token_ids"]} for seed in range(2, 6)]
    results = hybrid.generate(prompts, GREEDY)
    assert [result.num_cached_tokens for result in results] == [0, 0, 96, 96]
    assert_alike(results, plain.generate(prompts, GREEDY))


def test_samples_fork_from_one_prefill(hybrid, plain):
    params, before = wb.SamplingParams(n=4, seed=1, max_tokens=6, ignore_eos=True, logprobs=0), stats(hybrid)
    [result] = hybrid.generate(ids(200, 7), params)
    assert stats(hybrid).tokens_computed - before.tokens_computed == 200 + 3 * 8 + 4 * 5
    assert len({tuple(output.token_ids) for output in result.outputs}) > 1
    assert_alike([result], plain.generate(ids(200, 7), params))


@pytest.mark.parametrize("caching", [True, False])
def test_preempted_requests_resume_to_the_same_answers(hybrid_folder, plain, caching):
    size = 12 * 16 * plain._runtime.family.kv_bytes_per_token(torch.float32)
    prompts, params = [ids(40 + seed, seed) for seed in range(3)], replace(GREEDY, max_tokens=50)
    settings = {"max_model_len": 192, "kv_cache_memory_bytes": size, "enable_prefix_caching": caching}
    with LLM(hybrid_folder, device="cpu", **settings) as tight:
        assert_alike(tight.generate(prompts, params), plain.generate(prompts, params))
        assert stats(tight).preemptions > 0


@pytest.mark.parametrize("most", [1, 3])
def test_snapshots_are_bounded_and_their_eviction_changes_nothing(hybrid_folder, plain, monkeypatch, most):
    monkeypatch.setattr(capacity, "_MOST_SNAPSHOTS", most)
    prompts = [ids(50, seed) for seed in (0, 1, 0, 2, 3, 1, 4, 4, 0, 5, 6, 5)]
    with LLM(hybrid_folder, device="cpu", max_num_seqs=4) as llm:
        results = llm.generate(prompts, GREEDY)
        held = llm._runtime.engine.call(lambda runner: sum(t.nbytes for t in runner.cache.recurrent))
    assert_alike(results, plain.generate(prompts, GREEDY))
    assert any(result.num_cached_tokens for result in results)
    assert held == (1 + 4 + most) * plain._runtime.family.recurrent_bytes(torch.float32)


def test_states_and_pages_share_the_room_and_the_estimate_counts_them(plain, monkeypatch):
    family, mib = plain._runtime.family, 2**20
    plan = capacity.Capacity.plan(
        EngineConfig(max_model_len=8192), family.spec, torch.bfloat16, 65536, 8192 * mib, 150 * mib
    )
    states = (1 + plan.most_running + plan.most_snapshots) * 150 * mib
    assert (plan.most_running, plan.most_snapshots) == (10, 5)
    assert states + (plan.most_pages - 1) * plan.page_bytes <= 0.6 * 8192 * mib

    def working():
        config = EngineConfig(kv_cache_memory_bytes=mib)
        return LoadPlan(family, config, None, torch.float32, torch.device("cpu")).need.working

    whole = working()
    monkeypatch.setattr(family, "recurrent_bytes", lambda *_: 0)
    assert whole - working() == 2 * 2 * 4 * (6 * 32 * 16 + 3 * 224)  # rows, layers, bytes, values


def test_an_edit_leaves_no_snapshot_behind_and_resumes_from_those_before_it(hybrid, plain):
    picture, short = texture(400, 300, seed=9), {"max_tokens": 4, "ignore_eos": True}
    first, expected = (llm.ask(picture, QUESTIONS[1], **short) for llm in (hybrid, plain))
    hybrid.reset_prefix_cache()
    early, late = (
        wb.hook("v", torch.neg, layer=0, where="picture"),
        wb.hook("v", torch.neg, layer=0, tokens="last"),
    )
    assert_alike([first.but(early)], [expected.but(early)])
    assert_alike([hybrid.ask(picture, QUESTIONS[1], **short)], [expected])
    assert_alike([resumed := first.but(late)], [expected.but(late)])
    assert resumed.num_cached_tokens > 96


def test_a_step_that_fails_after_advancing_the_states_is_computed_again(hybrid, plain, monkeypatch):
    prompts, choose, calls = [ids(70, 11), ids(70, 11), ids(33, 12)], Runner.choose, []
    expected = plain.generate(prompts, GREEDY)

    def fail_twice(runner, *args):
        calls.append(None)
        if len(calls) in (1, 7):
            raise MemoryError
        return choose(runner, *args)

    monkeypatch.setattr(Runner, "choose", fail_twice)
    assert_alike(hybrid.generate(prompts, GREEDY), expected)


def test_a_step_in_flight_past_a_stop_harms_no_later_sequence(hybrid_folder, plain):
    prompts = [ids(40, seed % 3) for seed in range(6)]
    stops = [result.outputs[0].token_ids[2] for result in plain.generate(prompts, GREEDY)]
    params = replace(GREEDY, ignore_eos=False, stop_token_ids=stops[:2])
    with LLM(hybrid_folder, device="cpu", max_num_seqs=2) as llm:
        llm._runtime.engine.call(lambda runner: setattr(runner, "overlaps", True))
        assert_alike(llm.generate(prompts, params), plain.generate(prompts, params))


class RehearsingRecorder(TapeRecorder):
    """As on a card, the step runs once more before it is recorded, and lengths come from the device."""

    def __call__(self, function):
        function()
        return super().__call__(function)

    def reading_lengths(self, op):
        def from_tensors(*args):
            return op(*args[:-1], replace(args[-1], host_context_lens=tuple(args[-1].context_lens.tolist())))

        return lambda *args: self.tape.note(from_tensors, *args) if self.tape else from_tensors(*args)


def test_recording_a_graph_advances_each_state_once(hybrid_folder, plain):
    recorder = RehearsingRecorder()
    ops = {name: recorder.reading_lengths(getattr(reference, name)) for name in ("causal_conv", "delta_rule")}
    prompts = [ids(length, length) for length in (15, 16, 1, 33, 47)]
    params = [replace(GREEDY, max_tokens=3 + 2 * row) for row in range(5)]
    with with_graphs(hybrid_folder, "cpu", recorder, max_num_seqs=8) as llm:
        llm._runtime.engine.call(lambda runner: setattr(runner, "ops", replace(runner.ops, **ops)))
        assert_same(llm, plain, prompts, params)
        assert_same(llm, plain, prompts[::-1], params)
    assert recorder.recorded[:4] == [8, 4, 2, 1] and recorder.replays > 10


def test_no_graph_is_made_of_a_delta_net_that_reads_lengths_on_the_host():
    card = torch.device("cuda", 0)
    ops = select_ops(card, torch.bfloat16, self_check=False)
    assert why_no_graphs(card, ops, False, recurrent=True) is None
    ops = replace(ops, choices={**ops.choices, "delta_rule": Choice("reference", "it failed its check")})
    assert "delta net" in why_no_graphs(card, ops, False, recurrent=True)


def test_steps_at_a_real_shape_stay_on_the_device_and_read_nothing_back(tmp_path):
    """The meta device has no values. The second sequence resumes from a snapshot of the same step."""
    write_metadata(HYBRID, tmp_path)
    family, meta = family_of(Checkpoint.find(tmp_path)), torch.device("meta")
    prompt = Prompt(tuple(range(100)), np.tile(np.arange(100), (3, 1)), 100)
    scheduler = Scheduler(BlockPool(20, 20), 16, 8, 2048, True, StatePool(2, 2))
    jobs = [Job(Request(prompt, GREEDY, 4), family.tokenizer) for _ in range(2)]
    model, ops = family.build_model(), select_ops(torch.device("cuda", 0), torch.bfloat16, self_check=False)
    with mock.patch("torch.Generator", return_value=torch.Generator()), recorded_launches() as launches:
        allocate(model, meta, torch.bfloat16, torch.bfloat16)
        runner = Runner(model, ops, torch.bfloat16, meta, 0)
        runner.reserve(20, 5)
        list(map(scheduler.add, jobs))
        for tokens in 120, 2:
            chunks = scheduler.schedule()
            assert runner.forward(chunks, runner.prepare(chunks)).shape == (tokens, 1024)
            for job in jobs:
                job.token_ids.append(1)
    assert {arg.device for launch in launches for arg in launch.args if torch.is_tensor(arg)} == {meta}


def test_a_replayed_step_follows_its_sequences_to_other_rows(hybrid, plain):
    for seed in 20, 21, 22:  # each leaves a snapshot, so the next has another row
        prompts = [ids(30, seed), ids(45, seed)]
        assert_alike(hybrid.generate(prompts, GREEDY), plain.generate(prompts, GREEDY))
    failure, recorded = hybrid._runtime.engine.call(lambda r: (r.graphs.failure, r.graphs._recorded))
    assert failure is None and recorded is not None


def test_two_ranks(hybrid_folder, hybrid_case, plain):
    conversations, references = zip(*map(hybrid_case, ["one_picture", "one_picture", "picture_and_video"]))
    edits = wb.knockout((0, 0, 150, 100), heads=[1, 4]), wb.hook("k", lambda x: x.flip(1), layer=[0, 1])
    [alone] = plain.chat(conversations[0], GREEDY)
    with LLM(hybrid_folder, device="cpu", tensor_parallel_size=2, max_num_batched_tokens=90) as llm:
        results = llm.chat(list(conversations), GREEDY)
        for result, expected in zip(results, references):
            assert_agrees(result, expected)
        assert results[1].num_cached_tokens > 0
        edited, wanted = results[0].but(*edits), alone.but(*edits)
        assert_alike([edited], [wanted])
        torch.testing.assert_close(
            edited.attention(3).weights, wanted.attention(3).weights, atol=1e-4, rtol=0
        )
