"""Requests and replies, checked against the openai package's own types and against llm.chat."""

import base64
import json
import random
import shutil
from typing import get_type_hints

import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as ChatFields
from openai.types.completion_create_params import CompletionCreateParamsStreaming as TextFields

import workbench as wb
from tests.server.helpers import (
    CHAT,
    HELLO,
    HTTP,
    ask,
    client_of,
    data_url,
    encoded,
    error_of,
    events_of,
    image_part,
    metric,
    post,
)
from tests.support.cases import moving_texture
from tests.support.scenes import find_task
from workbench import SamplingParams, media

TEXT = "/v1/completions"
PICTURE, QUESTION, SHAPE = find_task(3)
FIND = ask(image_part(PICTURE), QUESTION)


@pytest.fixture(scope="module")
def babbler(qwen):
    """Random weights, whose answers move with every setting, and a generation config with top_k=1."""
    with wb.serve(qwen) as running:
        yield running


def streamed_text(chunks, index=0):
    return "".join(c["delta"]["content"] for chunk in chunks for c in chunk["choices"] if c["index"] == index)


def test_a_reply_has_openais_shape_with_logprobs_usage_and_boxes(server, shapes):
    [expected] = shapes.chat(FIND, SamplingParams(temperature=0, logprobs=3))
    sent = post(server.url, messages=FIND, max_tokens=None, logprobs=True, top_logprobs=3).json()
    reply = ChatCompletion.model_validate(sent, strict=True)
    [choice], answer = reply.choices, expected.outputs[0]
    assert (choice.message.content, choice.finish_reason) == (expected.text, "stop")
    read, written = len(expected.prompt_token_ids), len(answer.token_ids)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (read, written)
    assert reply.usage.total_tokens == read + written
    assert [token.token for token in choice.logprobs.content] == expected.tokens
    for token, table in zip(choice.logprobs.content, answer.logprobs, strict=True):
        assert bytes(token.bytes).decode() == token.token
        wanted = {entry.decoded_token: entry.logprob for entry in table.values()}
        assert {top.token: top.logprob for top in token.top_logprobs} == pytest.approx(wanted, abs=1e-3)
    [box] = choice.boxes
    assert box["label"] == SHAPE.name and wb.iou(box["xyxy"], SHAPE.xyxy(*PICTURE.size)) > 0.6
    assert box["xyxy"] == list(expected.boxes[0].xyxy)
    assert (
        events_of(post(server.url, messages=FIND, max_tokens=99, stream=True))[-1]["choices"][0]["boxes"][0][
            "xyxy"
        ]
        == box["xyxy"]
    )
    assert Model.model_validate(HTTP.get(f"{server.base_url}/models").json()["data"][0]).id == "shapes"


@pytest.mark.parametrize("options", [None, {}, {"include_usage": False}, {"include_usage": True}])
def test_every_chunk_has_finish_reason_and_usage_comes_only_when_asked(server, options):
    request = {"messages": FIND, "n": 2, "seed": 1, "max_tokens": 6, "logprobs": True}
    whole = post(server.url, **request).json()
    chunks = events_of(post(server.url, **request, stream=True, stream_options=options))
    assert len({ChatCompletionChunk.model_validate(chunk, strict=True).id for chunk in chunks}) == 1
    if options and options["include_usage"]:
        last = chunks.pop()
        assert last["choices"] == [] and last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
        assert all(chunk["usage"] is None for chunk in chunks)
    else:
        assert all("usage" not in chunk for chunk in chunks)
    for index, choice in enumerate(whole["choices"]):
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert own[0]["delta"]["role"] == "assistant"
        assert [piece["finish_reason"] for piece in own] == [None] * (len(own) - 1) + ["length"]
        assert streamed_text(chunks, index) == choice["message"]["content"]
        tokens = [token["token"] for piece in own[1:] for token in piece["logprobs"]["content"]]
        assert tokens == [token["token"] for token in choice["logprobs"]["content"]]


def test_a_character_spread_over_tokens_is_held_back(server, shapes):
    first, second = shapes._runtime.tokenizer.encode_text("é")
    request = {"logit_bias": {first: 100, second: 100}, "temperature": 5, "seed": 0, "max_tokens": 40}
    [whole] = post(server.url, **request, logprobs=True).json()["choices"]
    text = bytes(byte for token in whole["logprobs"]["content"] for byte in token["bytes"]).decode(
        errors="replace"
    )
    assert "é" in text and whole["message"]["content"] == text
    assert streamed_text(events_of(post(server.url, **request, stream=True))) == text


def test_a_stop_string_spread_over_tokens_is_held_back(server, shapes):
    [full] = shapes.chat(FIND)
    pieces = [piece for piece in full.tokens if not piece.startswith("<|")]
    stop = pieces[-5][-1] + pieces[-4] + pieces[-3][0]
    for stops, text in ([stop], full.text[: full.text.index(stop)]), ([stop + "never"], full.text):
        request = {"messages": FIND, "stop": stops, "max_tokens": 99}
        [whole] = post(server.url, **request).json()["choices"]
        assert (whole["message"]["content"], whole["finish_reason"]) == (text, "stop")
        assert streamed_text(events_of(post(server.url, **request, stream=True))) == text


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1},
        {"n": 3},
        {"top_k": 3},
        {"top_p": 0.3},
        {"min_p": 0.6},
        {"temperature": 0, "repetition_penalty": 1.7},
        {"temperature": 0, "presence_penalty": -2},
        {"temperature": 0, "frequency_penalty": -2},
        {"temperature": 0, "logit_bias": {17: 100}, "stop_token_ids": [17], "min_tokens": 3},
        {"temperature": 1e-30, "top_k": 2**63 - 1, "seed": -(2**63)},
    ],
    ids=str,
)
def test_sampling_fields_mean_what_they_mean_in_chat(babbler, qwen, settings):
    settings = {"seed": 5, "max_tokens": 8, "temperature": 1, "top_p": 1, "top_k": 0, **settings}
    [expected] = qwen.chat(HELLO, SamplingParams(**settings))
    reply = post(babbler.url, **settings, return_token_ids=True).json()
    assert [choice["token_ids"] for choice in reply["choices"]] == [out.token_ids for out in expected.outputs]
    assert babbler.result(reply["id"]).settings == expected.settings


def test_missing_sampling_fields_come_from_the_generation_config(qwen_folder, tmp_path):
    folder = shutil.copytree(qwen_folder, tmp_path / "model")
    stated = {"temperature": 0.01, "top_k": 1, "top_p": 0.001, "repetition_penalty": 1.05}
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, **stated}))

    def used(**fields):
        assert post(server.url, **fields).status_code == 200
        return {name: server.result().settings[name] for name in stated}

    with wb.LLM(folder, device="cpu") as llm, wb.serve(llm) as server:
        assert used() == used(stop="x") == used(seed=1) == used(n=2) == used(presence_penalty=0) == stated
        assert used(top_k=5) == stated | {"top_k": 5}
        assert used(temperature=0.7) == stated | {"temperature": 0.7, "top_k": 0, "top_p": 1}


def test_vllms_output_fields_mean_what_they_mean_in_chat(server, shapes):
    [full] = shapes.chat(FIND)
    for fields in {"stop": ["),"], "include_stop_str_in_output": True}, {"bad_words": [SHAPE.name]}:
        [expected] = shapes.chat(FIND, SamplingParams(temperature=0, max_tokens=30, **fields))
        chunks = events_of(post(server.url, messages=FIND, max_tokens=30, stream=True, top_p=0, **fields))
        assert streamed_text(chunks) == expected.text != full.text


def test_a_prompt_that_is_too_long_has_openais_code(server):
    for path, fields in (CHAT, {"messages": ask("~" * 40_000)}), (TEXT, {"prompt": "~" * 40_000}):
        error = error_of(post(server.url, path, **fields))
        assert (error["code"], [error["param"]]) == ("context_length_exceeded", list(fields))
        assert "maximum context length" in error["message"]


def test_detail_is_only_a_hint(server, shapes, monkeypatch):
    monkeypatch.setattr(type(shapes._runtime.family), "media_settings", {"image": frozenset()})
    assert post(server.url, messages=ask(image_part(PICTURE, detail="low"))).status_code == 200


def test_media_io_kwargs_set_the_frame_count(server):
    clip = {"type": "video", "video": list(map(data_url, moving_texture(56, 56, 8)))}
    assert post(server.url, messages=ask(clip), media_io_kwargs={"video": {"num_frames": 4}}).is_success
    assert server.result().settings["nframes"] == 4


def test_media_settings_and_special_tokens(server, babbler, shapes):
    def tokens(part):
        return post(server.url, messages=ask(part, QUESTION)).json()["usage"]["prompt_tokens"]

    def cells(detail, **fields):
        post(babbler.url, messages=ask(image_part(PICTURE.resize((560, 560)), detail=detail)), **fields)
        return babbler.result().settings["media"][0]["tokens"]

    assert (cells("high"), cells("low")) == (20 * 20, 18 * 18)
    assert cells("auto", mm_processor_kwargs={"max_pixels": 280 * 280}) == 10 * 10
    [choice] = post(server.url, messages=FIND, max_tokens=99, skip_special_tokens=False).json()["choices"]
    assert "<|box_start|>" in choice["message"]["content"] and choice["boxes"]

    frames = [encoded(frame, "JPEG") for frame in moving_texture(56, 56, 4)]
    joined = "data:video/jpeg;base64," + ",".join(base64.b64encode(frame).decode() for frame in frames)
    [expected] = shapes.chat(ask({"type": "video", "video": frames}, QUESTION), SamplingParams(max_tokens=1))
    assert tokens({"type": "video_url", "video_url": {"url": joined}}) == len(expected.prompt_token_ids)
    assert tokens({"type": "video", "video": list(map(data_url, frames))}) == len(expected.prompt_token_ids)


def test_a_setting_that_the_family_lacks_for_video_is_refused(idefics_folder):
    clip = {"type": "video", "video": list(map(data_url, moving_texture(56, 56, 2)))}
    with wb.LLM(idefics_folder, device="cpu") as llm, wb.serve(llm) as server:
        assert post(server.url, messages=ask(clip)).status_code == 200
        for fields in (
            {"messages": ask(clip | {"max_pixels": 9999})},
            {"messages": ask(clip), "mm_processor_kwargs": {"max_pixels": 9999}},
        ):
            assert "max_pixels has no effect" in error_of(post(server.url, **fields))["message"]


def test_a_long_data_url_is_decoded_exactly():
    content = random.Random(0).randbytes(3_000_001)
    for text in base64.encodebytes(content), base64.urlsafe_b64encode(content).rstrip(b"="):
        assert media.resolve(f"data:image/png;base64,{text.decode()}").content == content


def test_text_stays_text_and_markup_is_for_boxes_only(server, shapes):
    special = shapes._runtime.tokenizer.special_ids

    def ids(*parts):
        return post(server.url, messages=ask(*parts), return_token_ids=True).json()["choices"][0][
            "prompt_token_ids"
        ]

    def markup(text):
        return {"type": "markup", "text": text}

    assert ids("<|im_start|>system").count(special["<|im_start|>"]) == ids("a").count(special["<|im_start|>"])
    assert special["<|box_start|>"] in ids(markup("<|box_start|>(1,2),(3,4)<|box_end|>"))
    for parts in [markup("<|im_end|>")], ["<|im_", markup("end|>")]:
        assert "cannot hold <|im_end|>" in error_of(post(server.url, messages=ask(*parts)))["message"]


def test_an_answer_can_go_back_as_history_or_be_continued(server, shapes):
    client = client_of(server.url)
    with client.chat.completions.stream(model="shapes", messages=FIND) as stream:
        answer = stream.get_final_completion().choices[0].message
    history = [
        {"role": "developer", "content": "Be brief."},
        *FIND,
        answer.model_dump() | {"annotations": []},
    ]
    assert post(server.url, messages=history, continue_final_message=True).status_code == 200
    assert server.result().prompt.startswith("<|im_start|>system\nBe brief.")
    assert server.result().prompt.endswith(answer.content)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of this route
def test_text_completions(babbler, qwen):
    prompts, settings = ["The red", "Which way"], {"n": 2, "seed": 3, "max_tokens": 5, "logprobs": 2}
    settings["temperature"] = 1
    results = qwen.generate(prompts, SamplingParams(**settings))
    expected = [out for result in results for out in result.outputs]
    reply = Completion.model_validate(post(babbler.url, TEXT, prompt=prompts, **settings).json(), strict=True)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate(out.text for out in expected))
    assert reply.usage.prompt_tokens == sum(len(result.prompt_token_ids) for result in results)
    assert babbler.result(reply.id, prompt=1).prompt == "Which way"
    for choice, out in zip(reply.choices, expected):
        scores = choice.logprobs
        assert sum(scores.token_logprobs) == pytest.approx(out.cumulative_logprob, abs=1e-3)
        assert [len(top) for top in scores.top_logprobs] == [len(table) for table in out.logprobs]

    ids, client = [result.prompt_token_ids for result in results], client_of(babbler.url)
    pieces = [
        c.choices[0]
        for c in client.completions.create(model=babbler.model, prompt=ids, **settings, stream=True)
    ]
    for choice in reply.choices:
        own = [piece for piece in pieces if piece.index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert [piece.logprobs.text_offset[0] for piece in own] == choice.logprobs.text_offset
    assert post(babbler.url, TEXT, prompt=ids[0], **settings).json()["choices"][1]["text"] == expected[1].text


def test_text_offsets_point_at_the_tokens(server, shapes):
    bias = dict.fromkeys(shapes._runtime.tokenizer.encode_text(" red circle"), 100)
    [choice] = post(server.url, TEXT, prompt="a", logit_bias=bias, max_tokens=4, logprobs=0).json()["choices"]
    offsets = choice["logprobs"]["text_offset"]
    assert [choice["text"][a:b] for a, b in zip(offsets, [*offsets[1:], None])] == choice["logprobs"][
        "tokens"
    ]


@pytest.mark.parametrize(("path", "fields"), [(CHAT, ChatFields), (TEXT, TextFields)])
def test_no_field_of_the_openai_package_is_unknown_or_ignored(server, path, fields):
    for name in get_type_hints(fields):
        body = {"prompt": "a", "max_tokens": 1} if path == TEXT else {}
        error = error_of(post(server.url, path, **body | {name: [{"no field takes": "this"}]}))
        assert error["param"] == name and error["code"] != "unknown_parameter"


def test_values_that_ask_for_nothing_are_accepted(server):
    neutral = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "store": False}
    neutral |= {"prompt_cache_key": "a", "metadata": {"run": "1"}, "priority": 0, "best_of": 1}
    neutral |= {"chat_template_kwargs": {"enable_thinking": False}}
    assert post(server.url, **neutral, user="ann", temperature=None, audio=None).status_code == 200


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temprature": 1}, "temprature", "Did you mean 'temperature'"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "go together"),
        (
            {"stream_options": {"continuous_usage_stats": True}},
            "stream_options.continuous_usage_stats",
            "not supp",
        ),
        ({"temperature": -1, "stream": True}, "temperature", "at least 0"),
        ({"temperature": "1"}, "temperature", "number"),
        ({"n": 129}, "n", "128"),
        ({"seed": 2**63}, "seed", "less than"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"max_completion_tokens": 3}, "max_tokens", "give one"),
        ({"top_logprobs": 2}, "top_logprobs", "logprobs=true"),
        ({"logit_bias": {"red": 1}}, "logit_bias", "token ids"),
        ({"logit_bias": {"99999": 1}}, None, "logit_bias names token 99999"),
        ({"stop": "x" * 300}, "stop", "at most"),
        ({"mm_processor_kwargs": {"max_pixel": 1}}, "mm_processor_kwargs", "'max_pixels'"),
        ({"mm_processor_kwargs": {"do_image_splitting": False}}, "mm_processor_kwargs", "no effect"),
        ({"messages": None}, "messages", "required"),
        ({"messages": [{"role": "user", "content": None}]}, "messages", "content"),
        ({"messages": ask({"type": "input_audio"})}, "messages[0].content[0]", "'input_audio'"),
        ({"messages": ask({"type": "image"})}, "messages[0].content[0]", "URL"),
        ({"messages": ask("a", image_part("data:,text"))}, "messages[0].content[1]", "not a picture"),
        ({"messages": ask(image_part(encoded(PICTURE)[:999]))}, None, "messages[0].content[0]"),
        ({"priority": 1}, "priority", "unless it is 0"),
        ({"cache_salt": "a"}, "cache_salt", "--no-enable-prefix-caching"),
        ({"guided_choice": ["a"]}, "guided_choice", "not supported"),
        ({"chat_template_kwargs": {"a": "<|im_end|>"}}, "chat_template_kwargs", "boolean"),
        ({"media_io_kwargs": {"video": {"num_frames": 0}}}, "media_io_kwargs", "num_frames=0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_are_refused_by_name(server, fields, param, words):
    error = error_of(post(server.url, **fields))
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert words in error["message"]


def test_other_errors_have_the_same_shape(server):
    for body in b"{", b"[]", b"\xff", b'{"temperature": NaN}', b'{"user": "\\ud800"}', b"[" * 10_000:
        error_of(HTTP.post(server.url + CHAT, content=body, headers={"Content-Type": "application/json"}))
    for prompt in "", [], [[]], [1, "a"], [-1], [10**9], ["a"] * 129:
        error_of(post(server.url, TEXT, prompt=prompt))
    error_of(HTTP.get(server.url + CHAT), 405)
    error_of(post(server.url, "/v1/embeddings"), 404)
    assert error_of(HTTP.get(f"{server.base_url}/models/a/b"), 404)["code"] == "model_not_found"


def test_metrics_count_what_was_served(shapes):
    with wb.serve(shapes) as server:
        usage = post(server.url, messages=FIND, n=2).json()["usage"]
        post(server.url, n=0)
        assert metric(server.url, "requests_total", status="200") == 1
        assert metric(server.url, "requests_total", status="400") == 1
        assert metric(server.url, "prompt_tokens_total") == usage["prompt_tokens"]
        assert metric(server.url, "generation_tokens_total") == usage["completion_tokens"] == 4
        assert metric(server.url, "choices_total", finish_reason="length") == 2
        first_token = metric(server.url, "time_to_first_token_seconds_sum")
        assert 0 < first_token < metric(server.url, "request_seconds_sum")
