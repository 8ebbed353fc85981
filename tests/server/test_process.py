"""`workbench serve` as a process, with the official client."""

import json
import signal
import socket
import sys
from pathlib import Path

import openai
import pytest

from tests.server.helpers import (
    ENDLESS,
    HELLO,
    PATIENCE,
    ask,
    client_of,
    data_url,
    image_part,
    metric,
    send_only,
    server_process,
    wait_until,
)
from tests.support import cases
from tests.support.checkpoints import build_qwen2_vl
from workbench import LLM, SamplingParams
from workbench.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With no blocks in its tower, which would attend over the wide picture's 37,000 patches."""
    sizes = {"depth": 0, "hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    return build_qwen2_vl(tmp_path_factory.mktemp("slim"), **sizes)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, device="cpu") as loaded:
        yield loaded


@pytest.fixture(scope="module")
def client(folder, tmp_path_factory):
    flags = (
        "--dtype auto --max-model-len 16384 --limit-mm-per-prompt image=3,video=1 "
        "--served-model-name tiny other "
        "--tensor-parallel-size 1 --gpu-memory-utilization 0.8 --enforce-eager --api-key secret"
    )
    log = tmp_path_factory.mktemp("server") / "log"
    allowed = ("--allowed-local-media-path", tmp_path_factory.getbasetemp())
    with server_process(log, folder, *flags.split(), *allowed) as (_, url):
        yield client_of(url, "secret")


def text(folder):
    return HELLO


def video(folder):
    return [cases.user(cases.video_part(folder, 160, 96, 2, 5), "Describe the video.")]


def on_the_wire(part):
    if part["type"] == "text":
        return part
    kind = part["type"]
    path = Path(part[kind])
    url = path.as_uri() if path.stem.endswith("-2") else data_url(path.read_bytes())
    settings = {name: value for name, value in part.items() if name not in ("type", kind)}
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}, **settings}


@pytest.mark.parametrize("case", [text, cases.several_turns, video, cases.wide_picture, cases.long_text])
def test_the_official_client_gets_the_tokens_of_chat(case, client, llm, tmp_path):
    messages = case(tmp_path)
    [expected] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=8, logprobs=0), use_tqdm=False)
    answer = expected.outputs[0]
    assert len(expected.prompt_token_ids) > {cases.wide_picture: 9_000, cases.long_text: 11_000}.get(case, 0)
    request = {
        "model": "tiny",
        "messages": [
            m if isinstance(m["content"], str) else m | {"content": list(map(on_the_wire, m["content"]))}
            for m in messages
        ],
        "temperature": 0,
        "max_completion_tokens": 8,
        "logprobs": True,
        "extra_body": {"return_token_ids": True},
    }

    [whole] = client.chat.completions.create(**request).choices
    assert whole.prompt_token_ids == expected.prompt_token_ids
    assert (whole.token_ids, whole.message.content) == (answer.token_ids, answer.text)
    total = sum(token.logprob for token in whole.logprobs.content)
    assert total == pytest.approx(answer.cumulative_logprob, abs=1e-3)

    pieces = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)][1:]
    assert [token for piece in pieces for token in piece.token_ids] == answer.token_ids
    assert "".join(piece.delta.content for piece in pieces) == answer.text


def test_the_flags_take_effect(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [
        ("tiny", 16384),
        ("other", 16384),
    ]
    assert client.models.retrieve("other").id == "other"
    assert client.chat.completions.create(model="other", messages=HELLO, max_tokens=1).model == "other"
    with pytest.raises(openai.NotFoundError, match="use 'tiny'"):
        client.chat.completions.create(model="gpt-4o", messages=HELLO)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError, match="limit on images in one prompt is 3"):
        client.chat.completions.create(model="tiny", messages=ask(*[image_part(cases.texture(28, 28))] * 4))


def test_sigterm_lets_running_requests_finish_and_a_second_aborts_the_rest(tmp_path):
    log = tmp_path / "log"
    with server_process(log, "shapes") as (process, url):
        endless = send_only(url, **ENDLESS)
        wait_until(lambda: metric(url, "sequences_running"))
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        finite = send_only(url, max_tokens=400, ignore_eos=True, **stream).getresponse()
        process.send_signal(signal.SIGTERM)
        usage, done = finite.read().split(b"data: ")[-2:]
        assert json.loads(usage)["usage"]["completion_tokens"] == 400 and done == b"[DONE]\n\n"
        wait_until(lambda: "Finishing" in log.read_text())
        assert process.poll() is None
        process.send_signal(signal.SIGTERM)
        with pytest.raises(ConnectionError):
            endless.getresponse()
        process.wait(PATIENCE)
    assert "Traceback" not in log.read_text()
    assert " 200 " in log.read_text() and " 499 " in log.read_text()


def test_mistakes_are_reported_in_one_line_before_the_model_loads(capsys, monkeypatch, tmp_path):
    def refusal(*flags):
        assert main(["serve", str(tmp_path / "no-model"), *flags]) == 2
        [line] = capsys.readouterr().err.splitlines()
        return line

    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "Cannot listen" in refusal(f"--port={busy.getsockname()[1]}")
    assert "not a folder" in refusal("--port=0", f"--allowed-local-media-path={tmp_path / 'none'}")
    assert "api_key" in refusal("--port=0", "--api-key=")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "pip install '.[server]'" in refusal("--port=0")
