"""`verify(server=)` against servers that these tests start on loopback."""

import contextlib
import json
import shutil
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import workbench as wb
from tests.server.helpers import HTTP
from workbench.cli import main
from workbench.errors import InputError
from workbench.samples import scenes

KEY = "sk-test-4f1c9a"
PICTURE = scenes.render([scenes.Shape("blue", "square", (0.55, 0.55, 0.85, 0.85))], 448, 448)
QUESTION = "Find the blue square."


@pytest.fixture(scope="module")
def result(shapes):
    return shapes.ask(PICTURE, QUESTION)


@pytest.fixture(scope="module")
def server(shapes):
    with wb.serve(shapes, api_key=KEY) as running:
        yield running


@contextlib.contextmanager
def stand_in(respond):
    """`respond` takes the handler and the body, and returns the status, headers and reply."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, reply = respond(self, json.loads(sent or "null"))
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{listening.server_port}/v1"
        finally:
            listening.shutdown()


def against(result, model="shapes", **settings):
    with wb.LLM(model, device="cpu", **settings) as llm, wb.serve(llm) as other:
        return result.verify(server=other.base_url)


def detail(report, name):
    return next(stage.detail for stage in report.stages if stage.name == name)


def test_it_agrees_with_our_own_server(result, server, caplog):
    caplog.set_level(0)
    report = result.verify(server=server.base_url, api_key=KEY + "\n")
    assert report.ok and [s.name for s in report.stages] == ["prompt tokens", "logprobs", "answer", "boxes"]
    assert max(stage.error for stage in report.stages) < 1e-3
    assert KEY not in repr(report) + report._repr_html_() + caplog.text


@pytest.mark.parametrize(
    "settings", [{"max_pixels": 3136}, {"repetition_penalty": 1.5}, {"temperature": 1}, {"max_tokens": 3}]
)
def test_the_requests_own_settings_are_sent(result, server, settings):
    assert result.but(**settings).verify(server=server.base_url, api_key=KEY).ok


def test_files_videos_and_earlier_turns_are_sent(shapes, server, tmp_path):
    clip = wb.samples.write_clip(tmp_path / "clip.mp4", [PICTURE.resize((56, 56))] * 4, 2)
    first = shapes.ask(
        [wb.samples.photo("rocket"), clip], "What color is the circle?", max_tokens=4, nframes=2
    )
    assert first.follow_up(QUESTION).verify(server=server.base_url, api_key=KEY).ok
    with pytest.raises(InputError, match="raw prompt cannot be sent"):
        shapes.generate("Find", wb.SamplingParams(max_tokens=1))[0].verify(server=server.base_url)


def test_it_names_another_pixel_budget(result):
    report = against(result, mm_processor_kwargs={"max_pixels": 16 * 28 * 28})
    assert report.first_divergence == "prompt tokens"
    assert "another pixel budget: the media take 64 tokens here and about 16" in repr(report)
    assert "max_pixels=12544 gives its count" in repr(report)


def test_it_names_a_penalty_or_a_template(result, tmp_path):
    folder = shutil.copytree(wb.samples.shapes_model(), tmp_path / "model")
    config = folder / "generation_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"repetition_penalty": 2.0}))
    report = against(result, folder)
    assert report.first_divergence == "answer"
    assert "applies a repetition_penalty of its own" in detail(report, "answer")
    assert f"token {wb.diff(result, result.but(repetition_penalty=2.0)).first_token} is" in repr(report)

    template = folder / "chat_template.jinja"
    template.write_text(template.read_text().replace("helpful", "helpful helpful"))
    assert "another chat template" in detail(against(result, folder), "prompt tokens")


@pytest.mark.parametrize("penalty", [1.0, 2.0])
def test_a_server_with_only_openais_fields(result, server, penalty):
    def respond(_, body):
        if "return_token_ids" in body:
            return 400, {}, {"error": "unknown field"}
        headers, body = {"Authorization": f"Bearer {KEY}"}, body | {"repetition_penalty": penalty}
        reply = HTTP.post(f"{server.base_url}/chat/completions", json=body, headers=headers).json()
        del reply["choices"][0]["boxes"]
        return 200, {}, reply

    with stand_in(respond) as url:
        report = result.verify(server=url, model="shapes")
    assert report.ok == (penalty == 1)
    assert ("another penalty or bias" in detail(report, "answer")) == (penalty != 1)


def refusal(result, **options):
    with pytest.raises(InputError) as caught:
        result.verify(**options)
    shown = "".join(traceback.format_exception(caught.value))
    assert KEY not in shown
    return shown


@pytest.mark.parametrize("status", [301, 302, 307])
def test_the_key_does_not_cross_a_redirect(result, status):
    seen = []
    with (
        stand_in(lambda handler, _: seen.append(handler.headers) or (200, {}, {})) as target,
        stand_in(lambda *_: (status, {"Location": f"{target}/models"}, {})) as url,
    ):
        assert "redirects to" in refusal(result, server=url, api_key=KEY)
        assert "redirects to" in refusal(result, server=url, api_key=KEY, model="shapes")
    assert seen == []


def test_no_error_shows_the_key(result, server):
    with stand_in(lambda handler, _: (500, {}, {"error": handler.headers["Authorization"]})) as url:
        assert "Bearer [api_key]" in refusal(result, server=url, api_key=KEY)
    with stand_in(lambda *_: (200, {}, {"data": [{"id": "a"}, {"id": "b"}]})) as url:
        assert "choose one with model=" in refusal(result, server=url, api_key=KEY)
        assert "did not answer with a chat completion" in refusal(result, server=url, model="a")
    assert "check api_key" in refusal(result, server=server.base_url, api_key=KEY + "x")
    assert "one line of ASCII" in refusal(result, server=server.base_url, api_key=f"{KEY}\nx")
    assert "password" in refusal(result, server=server.base_url.replace("//", f"//me:{KEY}@"))
    assert "http or https" in refusal(result, server=KEY)
    assert "give its address" in refusal(result, api_key=KEY)


def test_the_command(server, monkeypatch, capsys):
    monkeypatch.setenv("WORKBENCH_API_KEY", KEY)
    command = ["ask", str(wb.samples.photo("shapes_red")), "Find the red circle.", "--model", "shapes"]
    command += ["--device", "cpu", "--server", server.base_url]
    assert main(command) == 0
    assert main([*command, "--mm-processor-kwargs", "max_pixels=3136"]) == 1
    shown = capsys.readouterr().out
    assert "Agrees with shapes at" in shown and "another pixel budget" in shown and KEY not in shown
