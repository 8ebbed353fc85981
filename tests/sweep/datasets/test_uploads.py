"""A dataset that was uploaded to the panel reaches only what was uploaded with it."""

import base64
import json
import socket

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import workbench as wb
from workbench.errors import InputError
from workbench.sweep.datasets.inputs import StoredInput
from workbench.sweep.datasets.rows import read_dataset


@pytest.fixture
def uploads(tmp_path, monkeypatch):
    """Holds a.png, and links to the private.png that lies beside it, in the working and home folder."""
    (folder := tmp_path / "uploads").mkdir()
    Image.new("RGB", (28, 28), "red").save(folder / "a.png")
    Image.new("RGB", (28, 28), "blue").save(tmp_path / "private.png")
    (folder / "link.png").symlink_to(tmp_path / "private.png")
    (folder / "up").symlink_to(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    return folder


def read(uploads, rows, name="rows.json"):
    (uploads / name).write_text(json.dumps(rows))
    return read_dataset(uploads / name, uploads=uploads)


def test_rows_that_name_anything_else_fail(shapes, uploads):
    private = str(uploads.parent / "private.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        refused = [
            *(private, "../private.png", "..\\private.png", "~/private.png", "private.png", "link.png"),
            *("up/private.png", f"file://{private}", f'"{private}"', url, f" {url}", "a.png\0"),
            *(["a.png", private], [[private, private]], {"path": private}, {"bytes": private}),
            *({"type": "image", "image": private}, {"image_url": {"url": url}}),
        ]
        data = base64.b64encode((uploads / "a.png").read_bytes()).decode()
        allowed = ["a.png", "b/../a.png", {"path": "a.png"}, data, f"data:image/png;base64,{data}"]
        rows = [{"image": image, "prompt": "a"} for image in (*allowed, *refused)]
        rows.append({"messages": [{"role": "user", "content": [{"image": private}, {"text": "a"}]}]})
        with pytest.warns(UserWarning, match="cells failed"):
            sweep = shapes.sweep(dataset=read(uploads, rows), max_tokens=1)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert [cell.error for cell in sweep[: len(allowed)]] == [None] * len(allowed)
    assert ["uploaded" in cell.error for cell in sweep[len(allowed) :]] == [True] * (len(refused) + 1)


def test_a_forbidden_file_cannot_be_told_from_a_missing_one(uploads):
    def coco_error(name):
        with pytest.raises(InputError) as refusal:
            read(uploads, {"images": [{"id": 1, "file_name": name}], "annotations": []})
        return str(refusal.value).replace(name, "")

    def row_error(name):
        return read(uploads, [{"image": name, "prompt": "a"}])[0].error.replace(name, "")

    assert coco_error("../private.png") == coco_error("../missing.png")
    assert row_error("../private.png") == row_error("../missing.png")


def test_coco_parquet_and_folders_are_confined_too(uploads):
    names = ["a.png", "../private.png", str(uploads.parent / "private.png")]
    coco = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(names)],
        "annotations": [{"id": n, "image_id": n, "caption": "a"} for n in range(3)],
    }
    assert [bool(row.error) for row in read(uploads, coco)] == [False, True, True]
    assert [bool(row.error) for row in read_dataset(uploads, uploads=uploads)] == [False, True]  # link.png

    images = [{"bytes": None, "path": name} for name in names]
    pq.write_table(pa.table({"image": images, "question": ["a"] * 3}), uploads / "rows.parquet")
    ours, *others = (row.media[0] for row in read_dataset(uploads / "rows.parquet", uploads=uploads))
    assert wb.load_image(StoredInput(ours).content).getpixel((0, 0)) == (255, 0, 0)
    for picture in others:
        with pytest.raises(InputError, match="not among the uploaded files"):
            StoredInput(picture).portable()
