"""What a request may reach. The files and hosts are the tests' own, and names resolve through a mock."""

import contextlib
import os
import socket
import threading

import pytest

import workbench as wb
from tests.server.helpers import (
    CHAT,
    ENDLESS,
    HTTP,
    ask,
    encoded,
    error_of,
    image_part,
    media_host,
    metric,
    post,
    send_only,
    wait_until,
)
from tests.support.cases import texture
from workbench.server.fetching import Fetcher
from workbench.server.settings import Settings

PNG = encoded(texture(56, 56))


def spellings(source):
    """Every part that leads to the loader."""
    return [
        image_part(source),
        {"type": "image_url", "image_url": source},
        {"type": "image", "image": source},
        {"type": "image", "path": source},
        {"type": "image", "url": source},
        {"type": "image_pil", "image_pil": source},
        {"image": source},
        {"type": "video_url", "video_url": {"url": source}},
        {"type": "video_url", "video_url": {"url": [source]}},
        {"type": "video", "video": [source, source]},
    ]


def refusal(server, part):
    return error_of(post(server.url, messages=ask(part)))["message"]


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    root = tmp_path_factory.mktemp("disk")
    for name in "open/a b.png", "open-not/a.png", "private/a.png":
        (root / name).parent.mkdir()
        (root / name).write_bytes(PNG)
    (root / "open/out.png").symlink_to(root / "private/a.png")
    (root / "open/dangling.png").symlink_to(root / "private/none.png")
    (root / "open/door").symlink_to(root / "private")
    (root / "open/in.png").symlink_to("a b.png")
    (root / "open/loop.png").symlink_to("loop.png")
    (root / "alias").symlink_to(root / "open")
    os.mkfifo(root / "open/pipe.png")
    return root


@pytest.fixture
def resolver(monkeypatch):
    """Names under .test lead to 127.0.0.1, and no other can be looked up."""
    real, asked = socket.getaddrinfo, []

    def getaddrinfo(host, *args, **kwargs):
        assert host == "127.0.0.1" or host.endswith(".test")
        asked.append(host)
        return real("127.0.0.1", *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    return asked


def test_no_local_file_is_read_by_default(server, disk):
    path = disk / "private/a.png"
    for source in str(path), path.as_uri(), f" FILE://{path}", f"'{path}'", str(disk / "none.png"):
        for part in spellings(source):
            assert "reads no local files" in refusal(server, part)
    for nested in [[str(path)]], [{"url": str(path)}], 7:
        assert "given as a string" in refusal(server, {"type": "video", "video": nested})


def test_only_the_allowed_folder_is_read_and_nothing_is_told_of_the_rest(shapes, disk, monkeypatch):
    monkeypatch.setenv("HOME", str(disk / "private"))
    monkeypatch.chdir(disk / "private")
    inside = [
        f"{disk}/open/a b.png",
        (disk / "alias/a b.png").as_uri(),
        f"file://{disk}/open/a b.png",
        "in.png",
    ]
    names = [
        "private/a.png",
        "private/none.png",
        "open-not/a.png",
        "open/../private/a.png",
        "open",
        "open/none",
    ]
    names += [f"open/{name}.png" for name in ("out", "dangling", "door/a", "loop", "pipe", "\0")]
    names += ["open/out.png'", "open/door/../private/a.png", "open/%2e%2e/private/a.png"]
    outside = [f"{scheme}{disk}/{name}" for name in names for scheme in ("", "file://")]
    outside += ["~/a.png", "a.png", "../private/a.png"]
    with wb.serve(shapes, allowed_local_media_path=disk / "alias") as server:
        for source in inside:
            assert post(server.url, messages=ask(image_part(source))).status_code == 200
        parts = [(source, image_part(source)) for source in outside]
        parts += [(outside[0], part) for part in spellings(outside[0])]
        [message] = {refusal(server, part).replace(repr(source), "PATH") for source, part in parts}
        assert "PATH is not a file in the folder" in message


def test_loopback_is_not_fetched_by_default(server, resolver):
    with media_host({"/a.png": PNG}) as (port, asked):
        for host in "127.0.0.1", "pictures.test":
            for part in spellings(f"http://{host}:{port}/a.png"):
                assert "not a public address" in refusal(server, part)
    assert asked == []


def test_an_allowed_host_is_fetched_once_and_cannot_redirect_to_another(shapes, resolver):
    routes = {"/a.png": PNG, "/near": "/a.png"}
    with (
        media_host(routes) as (port, asked),
        wb.serve(shapes, allowed_private_media_hosts="ok.test") as server,
    ):
        routes["/far"] = f"http://other.test:{port}/a.png"
        assert post(server.url, messages=ask(image_part(f"http://ok.test:{port}/near"))).status_code == 200
        assert asked == ["/near", "/a.png"] and resolver.count("ok.test") == 2
        assert "other.test is not a public" in refusal(server, image_part(f"http://ok.test:{port}/far"))
        assert asked[2:] == ["/far"]


def test_which_addresses_count_as_public():
    """Only the rule is called: nothing is connected to."""
    check = Fetcher(Settings(allowed_private_media_hosts=["10.1.0.0/16"]), threading.Event()).check_address
    for address in "8.8.8.8", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808", "10.1.2.3":
        check("host", address)
    version_4 = ["127.9.9.9", "0.0.0.0", "10.2.0.1", "172.16.0.1", "192.168.0.1", "169.254.1.1", "100.64.0.1"]
    version_6 = [
        "::1",
        "::",
        "fe80::1%eth0",
        "fd00::1",
        "fec0::1",
        "ff02::1",
        "::ffff:127.0.0.1",
        "::127.0.0.1",
    ]
    for address in *version_4, "224.0.0.1", "192.0.0.99", *version_6, "64:ff9b::7f00:1", "2002:7f00:1::":
        with pytest.raises(wb.InputError, match="not a public address"):
            check("host", address)


def test_downloads_and_pixels_are_bounded_for_the_whole_request(shapes, monkeypatch):
    settings = {"allowed_private_media_hosts": "127.0.0.0/8", "max_download_bytes": 2 * len(PNG)}
    with media_host({"/a.png": PNG}) as (port, _), wb.serve(shapes, **settings) as server:
        part = image_part(f"http://127.0.0.1:{port}/a.png")
        assert post(server.url, messages=ask(part, part)).status_code == 200
        assert "--max-download-bytes" in error_of(post(server.url, messages=ask(part, part, part)))["message"]
        monkeypatch.setenv("WORKBENCH_MAX_PIXELS", str(56 * 56 + 1))
        assert "set of pictures" in error_of(post(server.url, messages=ask(part, part)))["message"]


def test_bodies_and_the_queue_are_bounded(shapes):
    with wb.serve(shapes, max_body_bytes=1000, max_concurrent_requests=2) as server:
        error_of(post(server.url, messages=ask("a" * 1000)), 413)
        chunked = iter([b" " * 600] * 2)
        error_of(
            HTTP.post(server.url + CHAT, content=chunked, headers={"Content-Type": "application/json"}), 413
        )
        with (
            contextlib.closing(send_only(server.url, **ENDLESS)),
            contextlib.closing(send_only(server.url, **ENDLESS)),
        ):
            wait_until(lambda: metric(server.url, "requests_in_flight") == 2)
            full = post(server.url)
            assert error_of(full, 429)["type"] == "rate_limit_error" and "retry-after" in full.headers
            assert HTTP.get(f"{server.url}/health").status_code == 200
        wait_until(lambda: metric(server.url, "requests_in_flight") == 0)
        assert post(server.url).status_code == 200


def test_a_web_page_cannot_use_a_server_without_a_key(server):
    assert server.url.startswith("http://127.0.0.1:")
    for host in "page.test", "localhost.page.test", "127.0.0.1.page.test:80", "[":
        error_of(post(server.url, headers={"Host": host}), 403)
    for host in "localhost:1", "[::1]:1":
        assert post(server.url, headers={"Host": host}).status_code == 200
    error_of(post(server.url, headers={"Origin": "http://page.test"}), 403)
    for kind in "text/plain", "text/plain; application/json", "application/x-www-form-urlencoded":
        error_of(post(server.url, headers={"Content-Type": kind}), 415)


def test_the_key_guards_everything_but_health_and_metrics(shapes):
    with wb.serve(shapes, api_key="secret") as server:
        for header in None, b"Bearer secre", b"secret", b"Basic secret", b"Bearer \xff":
            assert error_of(post(server.url, headers=header and {"Authorization": header}), 401)
        error_of(HTTP.get(f"{server.base_url}/models"), 401)
        assert (
            post(server.url, headers={"Authorization": "Bearer secret", "Host": "a.test"}).status_code == 200
        )
        assert [HTTP.get(server.url + path).status_code for path in ("/health", "/metrics")] == [200, 200]
