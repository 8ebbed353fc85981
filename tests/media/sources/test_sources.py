"""Paths, URLs, file objects and the limits on them. HTTP goes only to a server started here."""

import base64
import io
import struct
import threading
import time
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from PIL import Image

from workbench.errors import InputError
from workbench.media import load_image, load_video, media_kind, resolve

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), dtype=np.uint8)
_buffer = io.BytesIO()
Image.fromarray(PIXELS).save(_buffer, "PNG")
PNG = _buffer.getvalue()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        path = self.path.partition("?")[0]
        if path == "/drip":
            self.drip()
        elif path in self.server.redirects:
            self.reply(302, b"", Location=self.server.redirects[path])
        elif path == "/missing":
            self.reply(404, b"")
        elif path == "/short":
            self.reply(200, PNG[:100], **{"Content-Length": len(PNG)})
        elif path == "/unsized":
            self.reply(200, PNG)
        else:
            self.reply(200, PNG, **{"Content-Length": len(PNG)})

    def reply(self, status, body, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def drip(self):
        try:
            for byte in b"HTTP/1.0 200 OK\r\nX-Slow: " + b"x" * 500:
                self.wfile.write(bytes([byte]))
                time.sleep(0.01)
        except OSError:
            pass

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.paths, running.redirects = [], {"/moved": "/a.png", "/loop": "/loop"}
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    path = tmp_path / "my scan #2 100% a%20b 图片.png"
    path.write_bytes(PNG)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for typed in (path, path.name, f"~/{path.name}", f"file://{path}", path.as_uri(), f'"{path}" '):
        assert np.array_equal(load_image(typed), PIXELS)


def test_missing_files_and_folders_are_named(tmp_path):
    with pytest.raises(InputError, match=r"nothing\.png.*No such file"):
        load_image(tmp_path / "nothing.png")
    with pytest.raises(InputError, match="is a folder"):
        load_image(tmp_path)


def test_a_file_object_is_read_once_from_its_start():
    stream = io.BytesIO()
    stream.write(PNG)
    source = resolve(stream)
    stream.close()
    assert media_kind(source) == "image" and resolve(source) is source
    assert np.array_equal(load_image(source), PIXELS)
    with pytest.raises(InputError, match="closed"):
        load_image(stream)
    with pytest.raises(InputError, match="text mode"):
        load_image(io.StringIO("x"))


def test_data_urls_in_every_spelling():
    for payload in (base64.encodebytes(PNG), base64.urlsafe_b64encode(PNG).rstrip(b"=")):
        assert np.array_equal(load_image("data:image;base64," + payload.decode()), PIXELS)


@pytest.mark.parametrize(
    "source",
    ["data:image/png;base64," + "QUJD" * 5000, "data:;base64," + "!" * 5000, "QUJD" * 5000, b"ABC" * 5000],
    ids=range(4),
)
def test_errors_never_quote_the_data(source):
    with pytest.raises(InputError) as refusal:
        load_image(source)
    assert len(str(refusal.value)) < 250


def test_a_url_is_fetched_once(server):
    source = resolve(f"{server.url}/my 图.png?size=1#top")
    assert media_kind(source) == "image"
    assert np.array_equal(load_image(source), PIXELS)
    assert server.paths == ["/my%20%E5%9B%BE.png?size=1"]


@pytest.mark.parametrize(
    ("path", "message"), [("missing", "404"), ("short", "stopped after 100"), ("loop", "redirects more")]
)
def test_failed_downloads_are_named_without_their_query(server, path, message):
    with pytest.raises(InputError, match=f"/{path}: .*{message}") as refusal:
        load_image(f"{server.url}/{path}?token=secret")
    assert "secret" not in str(refusal.value)


def test_a_redirect_cannot_reach_a_local_file(server, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    server.redirects["/local"] = (tmp_path / "a.png").as_uri()
    with pytest.raises(InputError, match="redirects to a file: address"):
        load_image(f"{server.url}/local")


def test_the_address_check_sees_every_hop_before_it_connects(server):
    seen = []

    def allow_one(host, address):
        seen.append((host, address))
        if len(seen) > 1:
            raise InputError("not allowed")

    assert np.array_equal(load_image(f"{server.url}/moved"), PIXELS)
    server.paths.clear()
    with pytest.raises(InputError, match="not allowed"):
        resolve(f"{server.url}/moved", check_address=allow_one)
    assert seen == [("127.0.0.1", "127.0.0.1")] * 2
    assert server.paths == ["/moved"]


def test_a_dripping_server_meets_the_deadline(server, monkeypatch):
    monkeypatch.setenv("WORKBENCH_MAX_DOWNLOAD_SECONDS", "0.3")
    with pytest.raises(InputError, match="WORKBENCH_MAX_DOWNLOAD_SECONDS"):
        load_image(f"{server.url}/drip")


@pytest.mark.parametrize("path", ["a.png", "unsized"])
def test_the_download_size_limit(server, monkeypatch, path):
    monkeypatch.setenv("WORKBENCH_MAX_DOWNLOAD_BYTES", "1000")
    with pytest.raises(InputError, match="WORKBENCH_MAX_DOWNLOAD_BYTES"):
        load_image(f"{server.url}/{path}")


def test_a_huge_picture_is_refused_from_its_header():
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + PNG[24:29]
    with pytest.raises(InputError, match=r"60000x60000.*WORKBENCH_MAX_PIXELS"):
        load_image(PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:])


@pytest.mark.parametrize("limit", ["FILE_BYTES", "PIXELS", "FRAMES", "SOURCE_FRAMES", "VIDEO_BYTES"])
def test_each_video_limit_names_its_setting(awkward, monkeypatch, limit):
    monkeypatch.setenv(f"WORKBENCH_MAX_{limit}", "5")
    with pytest.raises(InputError, match=rf"h264\.mp4.*WORKBENCH_MAX_{limit}"):
        load_video(awkward / "h264.mp4")


def test_a_mistyped_limit_is_refused(monkeypatch):
    monkeypatch.setenv("WORKBENCH_MAX_PIXELS", "lots")
    with pytest.raises(InputError, match="WORKBENCH_MAX_PIXELS='lots'"):
        load_image(PNG)


@pytest.mark.parametrize("backend", ["pyav", "decord"])
@pytest.mark.parametrize("prefix", ["", "\0\0\0\x08free"])
def test_playlists_are_not_followed(awkward, tmp_path, server, backend, prefix):
    (tmp_path / "other.mp4").write_bytes((awkward / "h264.mp4").read_bytes())
    playlists = {
        "list.m3u8": f"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{server.url}/a.ts\n#EXT-X-ENDLIST\n",
        "list.mp4": "ffconcat version 1.0\nfile other.mp4\n",
    }
    for name, text in playlists.items():
        (tmp_path / name).write_text(prefix + text)
        with pytest.raises(InputError, match=name):
            load_video(tmp_path / name, backend=backend)
    assert server.paths == []
