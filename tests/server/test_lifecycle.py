"""Many clients, hang-ups, failures, and the handle that wb.serve returns."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.server.helpers import (
    ENDLESS,
    HTTP,
    PATIENCE,
    ask,
    client_of,
    data_url,
    encoded,
    error_of,
    events_of,
    image_part,
    metric,
    post,
    send_only,
    wait_until,
)
from tests.support.scenes import find_task
from workbench import media
from workbench.bench.serving import measure_serving
from workbench.engine.parallel.workers import Workers
from workbench.engine.runner import Runner


def assert_nothing_is_held(server, llm):
    wait_until(lambda: metric(server.url, "requests_in_flight") == 0)
    engine = llm._runtime.engine
    stats = engine.call(lambda _: engine.stats())
    assert (stats.running, stats.waiting, stats.pages_held) == (0, 0, 0)


def find(seed):
    picture, question, _ = find_task(seed, 224, 168)
    return ask(image_part(picture), question)


def test_64_clients_some_bad_and_some_hanging_up(shapes, monkeypatch):
    conversations = [find(seed) for seed in range(64)]
    expected = [result.text for result in shapes.chat(conversations, use_tqdm=False)]
    assert len(set(expected)) == 64
    shapes.reset_prefix_cache()
    batches, execute = [], Runner.execute
    monkeypatch.setattr(
        Runner, "execute", lambda self, chunks: batches.append(len(chunks)) or execute(self, chunks)
    )
    start = threading.Barrier(64)

    def visit(number):
        messages, role = conversations[number], number % 8
        start.wait(PATIENCE)
        if role == 0:
            cut_short = image_part(encoded(find_task(number)[0])[:2000])
            error_of(post(server.url, messages=ask(cut_short), stream=number % 16 == 0))
        elif role == 1:
            with (
                contextlib.closing(
                    send_only(server.url, messages=messages, stream=True, n=2, **ENDLESS)
                ) as sent,
                sent.getresponse() as response,
            ):
                assert b"data: " in response.read(1000)
        elif role == 2:
            send_only(server.url, messages=messages, **ENDLESS).close()
        elif role % 2:
            chunks = client.chat.completions.create(model="shapes", messages=messages, stream=True)
            assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected[number]
        else:
            reply = client.chat.completions.create(model="shapes", messages=messages)
            assert reply.choices[0].message.content == expected[number]

    with wb.serve(shapes) as server, ThreadPoolExecutor(64) as pool:
        client = client_of(server.url)
        list(pool.map(visit, range(64)))
        wait_until(lambda: metric(server.url, "requests_total") == 64)
        assert_nothing_is_held(server, shapes)
        counts = [metric(server.url, "requests_total", status=status) for status in ("200", "400", "499")]
    assert counts == [40, 8, 16]
    assert max(batches) > 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_aborts_the_request_and_frees_its_pages(server, shapes, stream):
    with contextlib.closing(send_only(server.url, stream=stream, n=2, **ENDLESS)):
        wait_until(lambda: metric(server.url, "sequences_running") == 2)
        assert metric(server.url, "kv_pages_held") > 0
    assert_nothing_is_held(server, shapes)
    assert [output.finish_reason for output in server.result().outputs] == ["abort", "abort"]


def test_decoding_a_picture_stalls_nobody_else(server, monkeypatch):
    decoding, release, load_image = threading.Event(), threading.Event(), media.load_image

    def slow_for_4k(source):
        picture = load_image(source)
        if picture.width == 3840:
            decoding.set()
            release.wait(PATIENCE)
        return picture

    monkeypatch.setattr(media, "load_image", slow_for_4k)
    picture, question, shape = find_task(1, 3840, 2160)
    with contextlib.closing(send_only(server.url, messages=ask(image_part(picture), question))) as large:
        try:
            assert decoding.wait(PATIENCE)
            chunks = events_of(post(server.url, messages=find(2), stream=True, max_tokens=99))
            assert chunks[-1]["choices"][0]["boxes"] and metric(server.url, "requests_in_flight") >= 1
        finally:
            release.set()
        [box] = json.load(large.getresponse())["choices"][0]["boxes"]
    assert wb.iou(box["xyxy"], shape.xyxy(3840, 2160)) > 0.5


def test_a_failure_in_the_engine_is_reported_and_the_server_goes_on(server, shapes, monkeypatch):
    def fail(*_):
        raise MemoryError

    with monkeypatch.context() as patched:
        patched.setattr(Runner, "execute", fail)
        error = error_of(post(server.url, n=2), 500)
        assert error["type"] == "server_error" and "Out of memory" in error["message"]
        assert error_of(post(server.url, stream=True), 500) == error
    assert post(server.url).status_code == 200
    assert_nothing_is_held(server, shapes)


def test_a_failure_after_the_first_token_is_the_last_event(server, monkeypatch):
    fails, execute = threading.Event(), Runner.execute

    def failing(self, chunks):
        if fails.is_set():
            raise MemoryError
        return execute(self, chunks)

    monkeypatch.setattr(Runner, "execute", failing)
    with contextlib.closing(send_only(server.url, stream=True, logprobs=True, **ENDLESS)) as sent:
        response = sent.getresponse()
        fails.set()
        role, token, *_, last = (json.loads(e[6:]) for e in response.read().split(b"\n\n")[:-2])
    assert role["choices"][0]["delta"]["role"] == "assistant" and token["choices"][0]["logprobs"]["content"]
    assert "Out of memory" in last["error"]["message"]


def test_a_request_from_the_wire_can_be_inspected_by_its_id(server, shapes):
    response = post(server.url, messages=find(4), max_tokens=99)
    request_id = response.json()["id"]
    assert response.headers["x-request-id"] == request_id == server.request_ids[-1]
    result, [expected] = server.result(request_id), shapes.chat(find(4))
    assert (result.request_id, result.text) == (request_id, expected.text)
    np.testing.assert_allclose(result.attention(0).weights, expected.attention(0).weights, atol=1e-5)


def test_kept_results_are_bounded_in_count_and_bytes(shapes):
    def send(width):
        return post(server.url, messages=ask(image_part(find_task(0, width, 1000)[0]))).json()["id"]

    with wb.serve(shapes, keep_results=3, keep_result_bytes=5_000_000) as server:
        small = [post(server.url).json()["id"] for _ in range(4)]
        assert server.request_ids == small[1:]
        with pytest.raises(wb.InputError, match="keep_results=3"):
            server.result(small[0])
        large = [send(700), send(700), send(2000)]
        assert server.request_ids == [large[1]]


def test_close_lets_requests_finish_or_aborts_them_and_frees_the_port(shapes):
    server = wb.serve(shapes)
    with contextlib.closing(send_only(server.url, max_tokens=200, ignore_eos=True)) as running:
        wait_until(lambda: metric(server.url, "requests_in_flight") or server.request_ids)
        server.close()
        assert json.load(running.getresponse())["usage"]["completion_tokens"] == 200

    again = wb.serve(shapes, port=int(server.url.rpartition(":")[2]))
    with contextlib.closing(send_only(again.url, **ENDLESS)):
        wait_until(lambda: metric(again.url, "sequences_running"))
        again.close(timeout=0)
    again.close()
    assert again.result().outputs[0].finish_reason == "abort"
    assert shapes._runtime.engine.stats().pages_held == 0


def test_a_closed_model_is_unhealthy():
    with wb.LLM("shapes", device="cpu") as llm, wb.serve(llm) as server:
        with contextlib.closing(send_only(server.url, **ENDLESS)) as running:
            wait_until(lambda: metric(server.url, "sequences_running"))
            llm.close()
            assert running.getresponse().status == 500
        error_of(HTTP.get(f"{server.url}/health"), 503)
        error_of(post(server.url), 503)
        with pytest.raises(wb.InputError, match="closed"):
            wb.serve(llm)


def test_serve_refuses_bad_settings(shapes):
    for settings in {"apikey": "a"}, {"port": -1}, {"max_body_bytes": 0}, {"served_model_name": [1]}:
        with pytest.raises(wb.InputError, match=next(iter(settings))):
            wb.serve(shapes, **settings)
    with pytest.raises(wb.InputError, match="loaded model"):
        wb.serve("shapes")


def test_the_benchmark_counts_what_the_server_did_and_hits_no_cache(shapes):
    with wb.serve(shapes) as server:
        encoded_before = metric(server.url, "visuals_encoded_total")
        rows = measure_serving(
            server.base_url, requests_per_client=1, min_requests=2, max_tokens=4, picture_side=56
        )
        assert metric(server.url, "visuals_encoded_total") - encoded_before == 1 + 2 + 8 + 64
    counts = [(row["clients"], row["requests"], row["output_tokens"], row["cached_tokens"]) for row in rows]
    assert counts == [(1, 2, 8, 0), (8, 8, 32, 0), (64, 64, 256, 0)]
    for row in rows:
        assert row["output_tokens_per_s"] == row["output_tokens"] / row["seconds"]
        assert 0 < row["first_token_p50_ms"] < row["latency_p95_ms"] < 1000 * row["seconds"]


def test_a_model_whose_worker_has_died_is_unhealthy(server, shapes, monkeypatch):
    workers = Workers([])
    monkeypatch.setattr(shapes._runtime, "workers", workers)
    with contextlib.closing(workers):
        assert HTTP.get(f"{server.url}/health").status_code == 200
        workers._fail("rank 1 died")
        for response in HTTP.get(f"{server.url}/health"), post(server.url), post(server.url, stream=True):
            assert "rank 1 died. Load it again" in error_of(response, 503)["message"]
        assert metric(server.url, "requests_total", status="503") == 2


@pytest.mark.filterwarnings("error")
def test_the_loaders_warnings_go_to_the_client_whose_media_it_was(server, monkeypatch):
    both_loading, load_image = threading.Barrier(2), media.load_image

    def load_together(source):
        both_loading.wait(PATIENCE)
        picture = load_image(source)
        both_loading.wait(PATIENCE)
        return picture

    def last_choices(part, stream):
        chunks = client_of(server.url).chat.completions.create(
            model="shapes", messages=ask("?", part), max_tokens=1, n=2, stream=stream
        )
        return [c for chunk in (chunks if stream else [chunks]) for c in chunk.choices if c.finish_reason]

    dim, plain = (image_part(Image.fromarray(np.full((56, 56), n, np.uint16))) for n in (900, 40_000))
    monkeypatch.setattr(media, "load_image", load_together)
    for stream in False, True:
        with ThreadPoolExecutor(2) as pool:
            warned, silent = pool.map(last_choices, [dim, plain], [stream] * 2)
        assert [choice.warnings for choice in silent] == [[], []]
        [first], [second] = (choice.warnings for choice in warned)
        assert first == second and first.startswith("messages[0].content[1]") and "only 900" in first

    frames = [data_url(Image.new("RGB", size)) for size in ((56, 56), (56, 28))]
    [choice, _] = last_choices({"type": "video", "video": frames}, False)
    assert ["is stretched" in message for message in choice.warnings] == [True]
    [choice, _] = last_choices({"type": "text", "text": "<|box_start|>"}, False)
    assert ["is plain text" in message for message in choice.warnings] == [True]
