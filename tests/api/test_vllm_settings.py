"""vLLM's and transformers' settings are honoured, accepted as harmless, or refused by name."""

import pytest
import torch
import transformers as hf

from tests.support.cases import moving_texture, texture, user
from workbench import LLM, InputError, SamplingParams, foreign_names, samples
from workbench.checks import declared
from workbench.engine.settings import EngineConfig

HELLO = [user("Hello")]


def answer(llm, **settings):
    params = SamplingParams(**{"temperature": 0, "max_tokens": 8, **settings})
    return llm.chat(HELLO, params)[0]


def ids(llm, text):
    return llm.get_tokenizer().encode(text, add_special_tokens=False)


def test_minus_one_reports_the_whole_vocabulary(qwen):
    result = answer(qwen, logprobs=-1, prompt_logprobs=-1, max_tokens=2)
    for table in *result.outputs[0].logprobs, *result.prompt_logprobs[1:]:
        assert sorted(table) == list(range(qwen._runtime.family.spec.vocab_size))
        assert torch.tensor([e.logprob for e in table.values()]).exp().sum() == pytest.approx(1, abs=1e-4)


def test_top_p_of_zero_keeps_the_likeliest_token(qwen):
    assert answer(qwen, temperature=5, top_p=0).tokens == answer(qwen).tokens


def test_the_stop_can_stay_in_the_text(qwen):
    [token] = ids(qwen, " red")
    for stop, without, kept in ({"stop": "d r"}, " re", " red r"), ({"stop_token_ids": [token]}, "", " red"):
        for include, text in (False, without), (True, kept):
            settings = {"logit_bias": {token: 100}, "include_stop_str_in_output": include, **stop}
            assert answer(qwen, **settings).text == text
            assert "".join(qwen.stream(HELLO, SamplingParams(**settings))) == text


def test_without_detokenizing_there_are_ids_and_no_text(qwen):
    [plain], [bare] = answer(qwen).outputs, answer(qwen, detokenize=False).outputs
    assert plain.text and (bare.text, bare.token_ids) == ("", plain.token_ids)


@pytest.mark.parametrize("overlaps", [False, True])
def test_bad_words_are_banned_as_transformers_bans_them(qwen_folder, overlaps):
    with LLM(qwen_folder, device="cpu") as llm:
        llm._runtime.engine.call(lambda runner: setattr(runner, "overlaps", overlaps))
        [q], [z], [x] = (ids(llm, letter) for letter in "QZX")
        bias, words = {x: 100, q: 75, z: 50}, ["X", "QQQ", "ZQQ"]
        settings = {"temperature": 0, "max_tokens": 9, "logit_bias": bias}
        banned, free = llm.chat([HELLO] * 2, [SamplingParams(**settings, bad_words=w) for w in (words, [])])
        processor = hf.NoBadWordsLogitsProcessor([ids(llm, word) for word in words])
    scores, written = torch.zeros(1, max(bias) + 1), [0, 0, 0]
    scores[0, list(bias)] = torch.tensor(list(bias.values())).float()
    for _ in range(9):
        written.append(processor(torch.tensor([written]), scores).argmax().item())
    assert banned.outputs[0].token_ids == written[3:]
    assert (banned.text, free.text) == ("QQZQZQZQZ", "X" * 9)


def test_a_bad_word_is_banned_after_a_space_too(shapes):
    bias = dict.fromkeys(ids(shapes, "red") + ids(shapes, " red"), 100)
    assert len(bias) == 2 and "red" in answer(shapes, logit_bias=bias, max_tokens=1).text
    assert "red" not in answer(shapes, logit_bias=bias, bad_words=["red"], max_tokens=1).text


def test_a_vllm_script_runs(qwen_folder):
    llm = LLM(
        qwen_folder,
        task="generate",
        mm_encoder_tp_mode="data",
        disable_log_stats=True,
        limit_mm_per_prompt={"image": {"count": 1, "width": 512}, "video": {"num_frames": 8}, "audio": 0},
        media_io_kwargs={"video": {"num_frames": 4}},
    )
    params = SamplingParams(max_tokens=1, best_of=1, spaces_between_special_tokens=False)
    assert params == SamplingParams(max_tokens=1)
    clip, picture = {"type": "video", "video": moving_texture(56, 56, 8)}, texture(224, 224)
    with llm:
        [result] = llm.chat([user(clip, "?")], params, False, lora_request=None, tools=None)
        assert result.settings["nframes"] == 4
        prompt = {
            "prompt": "<|vision_start|><|image_pad|><|vision_end|>",
            "multi_modal_data": {"image": picture},
        }
        size = {"size": {"shortest_edge": 3136, "longest_edge": 12544}}
        [result] = llm.generate(prompt, params, lora_request=None, mm_processor_kwargs=size)
        assert result.settings["media"][0]["size"] == (112, 112)
        with pytest.raises(InputError, match="limit is 1"):
            llm.ask([picture] * 2, "?")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.ask(None, "a", do_sample=True), "^do_sample is not supported: give temperature=0"),
        (lambda m: m.ask(None, "a", num_beams=2), "^num_beams is not supported: there is no beam search"),
        (lambda m: m.sweep(None, "a", best_of=2), "^best_of is not supported"),
        (lambda m: m.ask(None, "a", num_return_sequences=2), "Did you mean 'n'"),
        (lambda m: m.ask(None, "a", sede=2), "Did you mean 'seed'"),
        (lambda m: m.ask(None, "a", num_layers=2), "'num_layers'. Valid"),
        (lambda m: m.generate("a", lora_request=object()), "^lora_request is not supported: load one model"),
        (lambda m: m.generate("a", use_tqmd=False), "Did you mean 'use_tqdm'"),
        (lambda m: SamplingParams(best_of=2), "^best_of is not supported unless it is 1"),
        (lambda m: SamplingParams(stop="a", detokenize=False), "stop needs the text"),
        (lambda m: SamplingParams(bad_words=[" "]), "white space"),
        (lambda m: SamplingParams(logprobs=-2), "at least -1"),
        (lambda m: LLM("shapes", enable_lora=True), "^enable_lora is not supported"),
        (lambda m: LLM("shapes", task="embed"), "unless it is 'generate'"),
        (lambda m: LLM("shapes", hf_token="secret"), "^(?!.*secret).*HF_TOKEN"),
        (lambda m: LLM("shapes", torch_dtype="float32"), "Did you mean 'dtype'"),
        (lambda m: LLM("shapes", limit_mm_per_prompt={"audio": 1}), "audio, which is not supported"),
    ],
)
def test_a_refusal_names_the_setting_and_what_to_use(qwen, call, message):
    with pytest.raises(InputError, match=message):
        call(qwen)


def test_no_setting_of_ours_is_listed_as_foreign():
    assert not declared(SamplingParams).keys() & foreign_names.SAMPLING.keys()
    assert not declared(EngineConfig).keys() & foreign_names.ENGINE.keys()


def test_verify_knows_of_bad_words(shapes):
    plain = shapes.ask(samples.photo("shapes_red"), "Find the red circle.", max_tokens=4)
    r = plain.but(bad_words=["red"])
    assert "red" in plain.text and "red" not in r.tokens and r.verify().first_divergence is None
