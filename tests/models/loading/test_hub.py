"""Hub names, through the real client, against a hub on the loopback address."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants

from workbench.errors import InputError
from workbench.models.loading.checkpoint import Checkpoint

NAME, COMMIT = "lab/model", "c0ffee00" * 5
METADATA = {"config.json": b'{"a": 1}', "generation_config.json": b"{}", "tokenizer.json": b"[]"}
UNREAD = dict.fromkeys(["onnx/config.json", "trainer_state.json", "notes.txt", "vocab.json"], b"0")
SINGLE, PICKLE = {"model.safetensors": b"single"}, {"pytorch_model.bin": b"pickle"}
INDEX = {"model.safetensors.index.json": b'{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}'}
SHARDS = {"1.safetensors": b"one", "2.safetensors": b"two"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        if NAME not in path:
            self.reply(401)  # what a stranger gets for a missing repo and for a private one
        elif "/revision/" in path and not path.endswith(("/main", COMMIT)):
            self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in hub.files.items()
            ]
            self.reply(200, body=json.dumps(tree).encode())
        elif path.startswith("/api/"):
            info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in hub.files]}
            self.reply(200, body=json.dumps(info).encode())
        elif hub.refusal:
            self.reply(*hub.refusal)
        else:
            data = hub.files[path.split("/", 5)[5]]
            self.reply(200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()}, data)

    do_HEAD = do_GET

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.refusal = METADATA | UNREAD, None
        url = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def weights(name=NAME, revision=None):
    checkpoint = Checkpoint.find(name, revision)
    checkpoint.fetch_weights()
    return [path.read_bytes() for path in checkpoint.weight_files]


@pytest.mark.parametrize(
    ("listed", "needed", "expected"),
    [
        (PICKLE, PICKLE, [b"pickle"]),
        (SINGLE | INDEX, SINGLE, [b"single"]),
        (SINGLE | INDEX | SHARDS | PICKLE, SINGLE, [b"single"]),
        (INDEX | SHARDS | PICKLE, INDEX | SHARDS, [b"one", b"two"]),
    ],
)
def test_only_what_is_read_is_fetched_and_that_cache_works_offline(
    hub, listed, needed, expected, tmp_path, monkeypatch
):
    hub.files |= listed
    assert weights() == expected
    assert {path.name for path in tmp_path.glob("*/snapshots/*/*")} == {*METADATA, *needed}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weights() == expected


def test_a_download_shows_its_progress_in_a_notebook_and_leaves_none(hub, monkeypatch):
    pytest.importorskip("IPython")
    outputs = []

    def display(line, **_):
        outputs.append(dict(line))
        return SimpleNamespace(update=lambda line, output=outputs[-1], **_: output.update(line))

    monkeypatch.setattr("IPython.get_ipython", lambda: SimpleNamespace(kernel=None))
    monkeypatch.setattr("IPython.display.display", display)
    hub.files |= SINGLE
    assert weights() == [b"single"]
    assert {output["text/plain"] for output in outputs} == {""}


def test_a_cache_that_another_program_filled_works_offline(hub, monkeypatch):
    hub.files |= SINGLE | INDEX
    huggingface_hub.snapshot_download(NAME, allow_patterns=[*METADATA, *SINGLE])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weights() == [b"single"]


def test_the_vocabulary_is_fetched_where_there_is_no_tokenizer_file(hub):
    del hub.files["tokenizer.json"]
    assert (Checkpoint.find(NAME).folder / "vocab.json").is_file()


@pytest.mark.parametrize("cached", [[], list(METADATA)])
def test_offline_what_the_cache_lacks_is_blamed_on_that(hub, cached, monkeypatch):
    hub.files |= SINGLE
    if cached:
        huggingface_hub.snapshot_download(NAME, allow_patterns=cached)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        weights()


@pytest.mark.parametrize(
    ("asked", "refusal", "message"),
    [
        ((NAME,), (403, {"X-Error-Code": "GatedRepo"}), "is gated. Ask for access.*HF_TOKEN"),
        ((NAME,), (401, {"X-Error-Code": "GatedRepo"}), "is gated"),
        ((NAME,), (401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "your token"),
        ((NAME,), (403, {"X-Error-Message": "This token may not read repos"}), "may not read repos"),
        (("lab/other",), None, "not found.*spelling.*private"),
        ((NAME, "nope"), None, "no such revision: 'nope'.*branches"),
        ((NAME,), None, "has no model.safetensors or pytorch_model.bin"),
    ],
)
def test_a_refusal_gives_its_true_reason(hub, asked, refusal, message):
    hub.refusal = refusal
    with pytest.raises(InputError, match=message):
        weights(*asked)


def test_an_index_of_shards_that_were_never_uploaded_is_named(hub):
    hub.files |= INDEX
    with pytest.raises(InputError, match=r"no 1\.safetensors, which its model\.safetensors\.index\.json"):
        weights()
