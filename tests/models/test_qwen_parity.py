"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL against transformers with qwen-vl-utils, in float32.

Set WORKBENCH_PARITY_MODEL to a folder or hub name to run the same cases on that checkpoint instead.
"""

import os
from dataclasses import replace
from functools import cache

import pytest

from tests.support import checkpoints
from tests.support.agreement import GREEDY, STEPS, assert_agrees, logprob_error, stats
from tests.support.cases import CASES, LONG_CASES, SHORT_CASES
from tests.support.oracle import Oracle
from workbench import LLM, process_vision_info
from workbench.engine.inputs import InputTables
from workbench.engine.scheduling.scheduler import Scheduler
from workbench.prompt import Prompt

GIVEN = os.environ.get("WORKBENCH_PARITY_MODEL")
_NARROW = {"hidden_size": 16, "num_heads": 1}
_ONE_HEAD = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
# Each family's builder, and the sizes that make its long cases cheap: their cost is per head and layer.
# The decoder is shared, so one family is enough to keep its grouped heads.
FAMILIES = {
    "qwen2_vl": (
        checkpoints.build_qwen2_vl,
        _ONE_HEAD
        | {"hidden_size": 64, "num_attention_heads": 2, "depth": 1, "embed_dim": 16, "num_heads": 1},
    ),
    "qwen2_5_vl": (checkpoints.build_qwen2_5_vl, _ONE_HEAD | {"vision": _NARROW | {"depth": 2}}),
    "qwen3_vl": (
        checkpoints.build_qwen3_vl,
        _ONE_HEAD | {"vision": _NARROW | {"depth": 1, "deepstack_visual_indexes": [0]}},
    ),
}


class Subject:
    """A checkpoint, loaded by both sides."""

    def __init__(self, model, messages_of):
        self.model, self.oracle = model, Oracle(model)
        self.llm = LLM(model, dtype="float32", max_num_batched_tokens=32768)
        self.case = cache(lambda name: (messages_of(name), self.oracle.generate(messages_of(name), STEPS)))


@pytest.fixture(scope="module")
def messages_of(tmp_path_factory):
    return cache(lambda name: CASES[name](tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="module", params=["given"] if GIVEN else FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def subject(family, messages_of, tmp_path_factory):
    subject = Subject(GIVEN or FAMILIES[family][0](tmp_path_factory.mktemp(family)), messages_of)
    with subject.llm:
        yield subject


@pytest.fixture(scope="module")
def slim(family, subject, messages_of, tmp_path_factory):
    if GIVEN:
        yield subject
        return
    build, sizes = FAMILIES[family]
    slim = Subject(build(tmp_path_factory.mktemp(family), **sizes), messages_of)
    with slim.llm:
        yield slim


@pytest.fixture
def model(subject):
    return subject.model


@pytest.fixture
def oracle(subject):
    return subject.oracle


@pytest.fixture
def case(subject):
    return subject.case


@pytest.fixture
def llm(subject):
    return subject.llm


@pytest.mark.parametrize("name", CASES)
def test_unchunked_and_alone_then_from_the_cache(subject, slim, name):
    chosen = slim if name in LONG_CASES else subject
    llm, (messages, reference) = chosen.llm, chosen.case(name)
    llm.reset_prefix_cache()
    [cold] = llm.chat(messages, GREEDY)
    [warm] = llm.chat(messages, GREEDY)
    print(f"{name}: {len(cold.prompt_token_ids)} tokens, error {logprob_error(cold, reference):.1e}")
    assert_agrees(cold, reference)
    assert_agrees(warm, reference)
    assert cold.num_cached_tokens == 0
    assert warm.num_cached_tokens >= len(warm.prompt_token_ids) - 16


def test_every_case_in_one_chunked_batch_each_evicted_midway(slim, monkeypatch):
    conversations, references = zip(*map(slim.case, CASES))
    schedule, evicted = Scheduler.schedule, set()

    def evict_then_schedule(scheduler):
        for job in [job for job in scheduler.running if len(job.sampled) == 3 and job not in evicted]:
            evicted.add(job)
            scheduler.remove(job)
            scheduler.add(job)
        return schedule(scheduler)

    monkeypatch.setattr(Scheduler, "schedule", evict_then_schedule)
    with LLM(slim.model, dtype="float32", max_num_batched_tokens=1000, enable_prefix_caching=False) as llm:
        for result, reference in zip(llm.chat(list(conversations), GREEDY), references):
            assert_agrees(result, reference)
    assert len(evicted) == len(CASES)


@pytest.mark.parametrize(
    ("name", "caching"), [*((name, True) for name in SHORT_CASES), ("picture_and_video", False)]
)
def test_a_preempted_request_resumes_to_the_same_answer(model, llm, oracle, case, name, caching):
    messages, _ = case(name)
    reference = oracle.generate(messages, 40)
    pages = -(-len(reference.prompt_token_ids) // 16) + 4
    size = pages * 16 * llm._runtime.family.kv_bytes_per_token(llm._runtime.precision.compute)
    rival = [{"role": "system", "content": ""}, {"role": "user", "content": "a"}]
    settings = {"max_model_len": pages * 16, "kv_cache_memory_bytes": size, "enable_prefix_caching": caching}
    with LLM(model, dtype="float32", **settings) as tight:
        params = [replace(GREEDY, max_tokens=60), replace(GREEDY, max_tokens=40)]
        # The frames are sized up front, since their defaults would shrink to this small context.
        _, result = tight.generate([_raw(oracle, rival), _raw(oracle, messages)], params)
        assert stats(tight).preemptions > 0
    assert_agrees(result, reference)


@pytest.mark.parametrize("edge", ["start", "inside", "stop", "after"])
def test_a_chunk_may_end_anywhere_around_a_picture(model, llm, case, edge):
    messages, reference = case("one_picture")
    [span] = llm.chat(messages, GREEDY)[0]._run.prompt.spans
    budget = {"start": span.start, "inside": span.start + 5, "stop": span.stop, "after": span.stop + 1}[edge]
    with LLM(model, max_num_batched_tokens=budget, dtype="float32") as chunked:
        assert_agrees(chunked.chat(messages, GREEDY)[0], reference)
        assert stats(chunked).visuals_encoded == 1


@pytest.mark.parametrize("name", SHORT_CASES)
def test_a_vllm_script_gets_the_same_answer(llm, oracle, case, name):
    messages, reference = case(name)
    prompt = _raw(oracle, messages)
    assert_agrees(llm.generate([prompt], GREEDY)[0], reference)
    expanded = prompt | {"prompt_token_ids": reference.prompt_token_ids}
    assert_agrees(llm.generate([expanded], GREEDY)[0], reference)


def test_media_from_qwen_vl_utils_itself_is_not_resized_again(llm, oracle, case):
    import qwen_vl_utils

    for name in "video_then_text", "several_turns":
        messages, reference = case(name)
        prompt = _raw(oracle, oracle.with_limits(messages), qwen_vl_utils.process_vision_info)
        # As in vLLM, the checkpoint's minimum still applies, and one picture here is under Qwen3-VL's.
        prompt["mm_processor_kwargs"]["min_pixels"] = 0
        assert_agrees(llm.generate(prompt, GREEDY)[0], reference)


@pytest.mark.parametrize("settings", [{}, {"kernels": "reference"}])
def test_weights_kept_as_stored_agree_too(model, case, settings):
    with LLM(model, device="cpu", **settings) as stored:
        conversations, references = zip(*map(case, SHORT_CASES))
        for result, reference in zip(stored.chat(list(conversations), GREEDY), references):
            assert (result.settings["weights"], result.settings["dtype"]) == ("bfloat16", "float32")
            assert_agrees(result, reference)


@pytest.mark.parametrize("order", [[0, 2, 1], [1, 0, 2]])
def test_swapped_position_axes_are_caught(model, case, monkeypatch, order):
    messages, reference = case("one_picture")
    right = Prompt.positions_of
    monkeypatch.setattr(Prompt, "positions_of", lambda *args: right(*args)[order])
    with LLM(model, dtype="float32") as broken:
        assert logprob_error(broken.chat(messages, GREEDY)[0], reference) > 1e-2


def test_a_shifted_page_is_caught(model, case, monkeypatch):
    messages, reference = case("one_picture")
    right = InputTables.lay_out

    def shifted(tables, chunks):
        inputs = right(tables, chunks)
        inputs.block_table[:, 2] = inputs.block_table[:, 3]
        return inputs

    monkeypatch.setattr(InputTables, "lay_out", shifted)
    with LLM(model, dtype="float32") as broken:
        assert logprob_error(broken.chat(messages, GREEDY)[0], reference) > 1e-2


def _raw(oracle, messages, read=process_vision_info):
    text = oracle.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    patch = oracle.processor.image_processor.patch_size
    # Each generation's README has its own way to pass on a video's timing.
    timed = oracle.model.config.model_type == "qwen3_vl"
    images, videos, settings = read(
        messages, return_video_kwargs=True, return_video_metadata=timed, image_patch_size=patch
    )
    data = {"image": images, "video": videos}
    return {"prompt": text, "multi_modal_data": data, "mm_processor_kwargs": settings}
