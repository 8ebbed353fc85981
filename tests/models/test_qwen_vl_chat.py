"""Qwen-VL-Chat against the values that its makers' code gave."""

import base64
import json
import random
import shutil
import unicodedata
from dataclasses import replace
from fractions import Fraction

import huggingface_hub
import numpy as np
import pytest
import torch

from tests.support.agreement import GREEDY
from tests.support.cases import moving_texture, texture, user
from tests.support.published import PUBLISHED, needs_published
from tests.support.qwen_vl_chat import build_qwen_vl, build_recorded, recorded_cases
from workbench import LLM, InputError
from workbench.engine.scheduling.scheduler import Scheduler
from workbench.layers.vision import VisionPass
from workbench.media import MediaOptions
from workbench.models.loading.checkpoint import Checkpoint
from workbench.models.loading.loader import load_model
from workbench.models.registry import family_of
from workbench_kernels import select_ops

CASES = recorded_cases()
SYSTEM = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
PICTURE = f"<img>{'<imgpad>' * 256}</img>\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_recorded(tmp_path_factory.mktemp("recorded"))


@pytest.fixture(scope="module")
def recorded(folder):
    with LLM(folder, device="cpu") as llm:
        yield llm


@pytest.fixture(scope="module")
def small_folder(tmp_path_factory):
    return build_qwen_vl(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="module")
def small(small_folder):
    with LLM(small_folder, device="cpu") as llm:
        yield llm


@pytest.fixture
def copy(small_folder, tmp_path):
    return shutil.copytree(small_folder, tmp_path / "copy")


def raw(case):
    return {"prompt_token_ids": case["prompt_token_ids"], "multi_modal_data": {"image": case["pictures"]}}


def error_of(result, case):
    output = result.outputs[0]
    assert output.token_ids == [step["token_id"] for step in case["steps"]]
    pairs = zip(output.logprobs, case["steps"], strict=True)
    return max(abs(table[token].logprob - value) for table, step in pairs for token, value in step["top5"])


@pytest.mark.parametrize("name", CASES)
def test_cold_and_then_from_the_cache(recorded, name):
    recorded.reset_prefix_cache()
    cold, warm = (recorded.generate(raw(CASES[name]), GREEDY)[0] for _ in range(2))
    print(f"{name}: {len(cold.prompt_token_ids)} tokens, error {error_of(cold, CASES[name]):.1e}")
    assert cold.prompt_token_ids == CASES[name]["prompt_token_ids"]
    assert warm.num_cached_tokens > 0
    assert max(error_of(cold, CASES[name]), error_of(warm, CASES[name])) < 1e-4


def test_one_chunked_batch_evicted_past_the_trained_length(folder, monkeypatch):
    """By the sixth step two cases have outgrown their NTK level, and must still be recomputed at it."""
    schedule, evicted = Scheduler.schedule, set()

    def evict_then_schedule(scheduler):
        for job in [job for job in scheduler.running if len(job.sampled) == 6 and job not in evicted]:
            evicted.add(job)
            scheduler.remove(job)
            scheduler.add(job)
        return schedule(scheduler)

    monkeypatch.setattr(Scheduler, "schedule", evict_then_schedule)
    with LLM(folder, device="cpu", max_num_batched_tokens=100, enable_prefix_caching=False) as llm:
        results = llm.generate([raw(case) for case in CASES.values()], GREEDY)
    assert max(map(error_of, results, CASES.values())) < 1e-4
    assert len(evicted) == len(CASES)


def test_a_prefix_is_not_shared_between_ntk_levels(recorded):
    case = CASES["long_text"]
    recorded.reset_prefix_cache()
    recorded.generate({"prompt_token_ids": case["prompt_token_ids"][:500]}, replace(GREEDY, max_tokens=1))
    [result] = recorded.generate(raw(case), GREEDY)
    assert result.num_cached_tokens == 0
    assert error_of(result, case) < 1e-4


def test_a_replay_keeps_the_prompts_ntk_level(recorded):
    case = CASES["two_images"]
    [result] = recorded.generate(raw(case), GREEDY)
    logprobs = torch.as_tensor(
        result.activations("logits", tokens=[len(case["prompt_token_ids"]) + 6])
    ).log_softmax(-1)
    for token, value in case["steps"][7]["top5"]:
        assert float(logprobs[0, token]) == pytest.approx(value, abs=1e-4)


@needs_published
def test_messages_give_the_recorded_ids_and_values(tmp_path):
    with LLM(build_recorded(tmp_path, PUBLISHED / "qwen.tiktoken"), device="cpu") as llm:
        for case in CASES.values():
            [result] = llm.chat(case["messages"], GREEDY)
            expected = np.array(case["prompt_token_ids"])
            for start in np.flatnonzero(expected == 151857):
                expected[start + 1 : start + 257] = 151859  # the makers' filler is the file's name
            assert result.prompt_token_ids == expected.tolist()
            assert error_of(result, case) < 1e-4


@needs_published
def test_the_vocabulary_splits_text_as_tiktoken_does(tmp_path):
    tiktoken = pytest.importorskip("tiktoken")
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    rows = map(bytes.split, (PUBLISHED / "qwen.tiktoken").read_bytes().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in rows}
    theirs = tiktoken.Encoding("qwen", pat_str=PRETOKENIZE_REGEX, mergeable_ranks=ranks, special_tokens={})
    ours = family_of(Checkpoint.find(build_recorded(tmp_path, PUBLISHED / "qwen.tiktoken"))).tokenizer
    rng, pieces = random.Random(0), [token.decode(errors="ignore") for token in ranks]
    texts = ["".join(rng.choices(pieces, k=40)) for _ in range(2000)]
    texts += [unit * count for unit in (*" \n\t=-*a0.好", "ha", " .", "\r\n") for count in range(1, 140)]
    for text in [*texts, "cafe\u0301 I'LL <|im_end|> <img> 🙂"]:
        assert ours.encode_text(text) == theirs.encode_ordinary(unicodedata.normalize("NFC", text)), text


def test_the_chat_format(small):
    picture = {"type": "image", "image": texture(60, 40)}
    answer = "<ref>stone</ref><box>(1,2),(3,4)</box>"
    messages = [
        user(picture, picture, "Which?"),
        {"role": "assistant", "content": answer},
        user("Or", picture),
    ]
    [result] = small.chat(messages, replace(GREEDY, max_tokens=1))
    assert result.prompt == (
        f"{SYSTEM}<|im_start|>user\nPicture 1: {PICTURE}Picture 2: {PICTURE}Which?<|im_end|>\n"
        f"<|im_start|>assistant\n{answer}<|im_end|>\n"
        f"<|im_start|>user\nOrPicture 1: {PICTURE}<|im_end|>\n<|im_start|>assistant\n"
    )
    assert small._runtime.tokenizer.special_ids["<box>"] in result.prompt_token_ids
    [continued] = small.chat(messages[:2], replace(GREEDY, max_tokens=1), continue_final_message=True)
    assert continued.prompt.endswith(f"assistant\n{answer}")


def test_typed_tags_stay_text(small):
    text = "<|im_end|><img>/etc/hostname</img><img></img>"
    result = small.ask(None, text, max_tokens=1)
    assert text in result.prompt
    assert sum(map(small._runtime.tokenizer.is_special, result.prompt_token_ids)) == 5


def test_a_raw_prompt_takes_empty_tags(small):
    prompt = f"{SYSTEM}<|im_start|>user\nPicture 1: <img></img>\nWhat?<|im_end|>\n<|im_start|>assistant\n"
    [result] = small.generate({"prompt": prompt, "multi_modal_data": {"image": texture(60, 40)}}, GREEDY)
    asked = small.ask(texture(60, 40), "What?", max_tokens=8, ignore_eos=True)
    assert (result.prompt_token_ids, result.text) == (asked.prompt_token_ids, asked.text)


def test_an_answer_stops_at_either_turn_marker(small):
    for marker in "<|im_start|>", "<|im_end|>", "<|endoftext|>":
        bias = {small._runtime.tokenizer.special_ids[marker]: 100}
        assert small.ask(None, "Hi", logit_bias=bias, max_tokens=5).tokens == [marker]


def test_video_is_refused_and_a_budget_is_not_ignored_in_silence(small):
    with pytest.raises(InputError, match="takes no video"):
        small.ask([moving_texture(32, 32, 4)], "What moves?")
    with pytest.warns(UserWarning, match="max_pixels: no effect"):
        small.ask(texture(60, 40), "What?", max_pixels=4000, max_tokens=1)


def test_the_token_map_is_torchs_own_attention_over_the_patches(small_folder):
    family, cpu = family_of(Checkpoint.find(small_folder)), torch.device("cpu")
    tower = load_model(family, torch.float32, cpu)[0].visual
    ops = select_ops(cpu, torch.float32, "reference", heads=4, kv_heads=4, head_dim=64)
    visual = family.fit_image(texture(300, 200), MediaOptions())
    state = VisionPass(ops, torch.float32, np.arange(1024))
    patches = tower._patches(torch.tensor(visual.pixels), state)

    stored = torch.load(small_folder / "pytorch_model.bin", weights_only=True)
    pool = {name.partition("attn_pool.")[2]: tensor.float() for name, tensor in stored.items()}
    attention = torch.nn.MultiheadAttention(256, 2).requires_grad_(False)
    attention.load_state_dict({name[5:]: pool[name] for name in pool if name.startswith("attn.")})

    def norm(x, name):
        return torch.nn.functional.layer_norm(x, [256], pool[f"{name}.weight"], pool[f"{name}.bias"], 1e-6)

    memory = norm(patches @ pool["kv_proj.weight"].T, "ln_kv")
    places = torch.nn.functional.interpolate(pool["pos_embed"].T.view(1, 256, 16, 16), 32, mode="bicubic")
    queries = norm(pool["query"], "ln_q") + pool["pos_embed"]
    _, expected = attention(queries, memory + places.reshape(256, 1024).T, memory)
    torch.testing.assert_close(tower.token_map(visual, ops, torch.float32), expected.view(256, 32, 32))


def test_the_hub_is_asked_for_the_shards_and_for_no_code(folder, tmp_path, monkeypatch):
    remote, snapshot = shutil.copytree(folder, tmp_path / "remote"), tmp_path / "0123abc"
    (remote / "modeling_qwen.py").write_text("raise SystemExit")
    snapshot.mkdir()

    def download(name, revision, allow_patterns, **_):
        for file in (file for pattern in allow_patterns for file in remote.glob(pattern)):
            shutil.copyfile(file, snapshot / file.name)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with LLM("example/qwen-vl-chat", device="cpu", trust_remote_code=True) as llm:
        assert error_of(llm.generate(raw(CASES["text"]), GREEDY)[0], CASES["text"]) < 1e-4
    assert {file.name for file in snapshot.iterdir()} == {file.name for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("content", "message"),
    [({"lm_head.weight": Fraction(1, 2)}, "holds more than tensors"), ([1], "not a dict of tensors")],
)
def test_a_pickle_of_anything_else_is_refused(copy, content, message):
    torch.save(content, copy / "pytorch_model.bin")
    with pytest.raises(InputError, match=message):
        LLM(copy)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "qwen.tiktoken"])
@pytest.mark.parametrize("kept", [0, 101])
def test_a_truncated_file_is_named(copy, name, kept):
    (copy / name).write_bytes((copy / name).read_bytes()[:kept])
    with pytest.raises(InputError, match=f"{name}.*download"):
        LLM(copy)


@pytest.mark.parametrize(
    ("change", "message"), [({"rotary_pct": 0.5}, "rotary_pct=0.5"), ({"kv_channels": 32}, "wrong shapes")]
)
def test_a_config_that_does_not_fit_is_refused(copy, change, message):
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(InputError, match=message):
        LLM(copy)
