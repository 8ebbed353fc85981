"""Datasets in the forms that they are published in."""

import base64
import csv
import hashlib
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from pycocotools import mask as masks

import workbench as wb
from tests.support.scenes import find_task
from workbench.sweep.datasets.arrow import ParquetReader
from workbench.sweep.datasets.rows import read_dataset
from workbench.sweep.plan import plan_sweep

SMALL = {"max_pixels": 4 * 28 * 28, "max_tokens": 1}


def png(number):
    file = io.BytesIO()
    Image.new("RGB", (56, 56), (number, 0, 0)).save(file, "PNG")
    return file.getvalue()


def written(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return tmp_path / name


def planned(dataset, prompt=None, **options):
    tasks = plan_sweep(None, prompt, dataset, None, options)[1]
    return sorted((task.record for task in tasks), key=lambda record: record["index"])


def parquet(path, pictures, **options):
    pq.write_table(pa.table({"img": pictures, "question": ["a"] * len(pictures)}), path, **options)
    return path


def test_coco_gives_a_row_for_each_picture_and_class(shapes, tmp_path, capsys):
    def annotation(number, category, x, y, w, h, **more):
        polygon = [x, y, x + w, y, x + w, y + h, x, y + h]
        known = {"id": number, "image_id": 7, "category_id": category}
        return known | {"bbox": [x, y, w, h], "segmentation": [polygon], **more}

    (tmp_path / "photos").mkdir()
    find_task(0, 80, 60)[0].save(tmp_path / "photos" / "a.png")
    coco = {
        "images": [{"id": 7, "file_name": "a.png", "width": 80, "height": 60}],
        "categories": [{"id": 1, "name": "cup"}, {"id": 3, "name": "pen"}],
        "annotations": [
            annotation(1, 1, 10, 5, 20, 30),
            annotation(2, 3, 0, 0, 8, 8),
            annotation(3, 1, 40, 20, 10, 10),
            annotation(4, 1, 60, 50, 10, 5, iscrowd=1),
        ],
    }
    path = written(tmp_path, "instances.json", json.dumps(coco))
    cups, pens = planned(path, "Find the {label}.", media_root=tmp_path / "photos")
    assert (cups["prompt"], cups["expected_box"]) == ("Find the cup.", [[10, 5, 30, 35], [40, 20, 50, 30]])
    assert (pens["expected_box"], pens["columns"]["image_id"], pens["columns"]["category_id"]) == (
        [0, 0, 8, 8],
        7,
        3,
    )
    truth = np.zeros((60, 80))
    truth[5:35, 10:30] = truth[20:30, 40:50] = truth[50:55, 60:70] = 1
    assert (
        masks.encode(np.asfortranarray(truth, np.uint8))["counts"].decode()
        == cups["columns"]["mask"]["counts"]
    )
    assert "media: file_name; box (xywh): bbox" in capsys.readouterr().err
    sweep = shapes.sweep(dataset=path, prompt="Find the {label}.", media_root=tmp_path / "photos", **SMALL)
    assert [cell.scores["iou"] for cell in sweep] == [0, 0]


@pytest.mark.parametrize(
    "store",
    [
        lambda data: data,
        lambda data: {"bytes": data, "path": "a.png"},
        lambda data: [{"bytes": data, "path": None}],
        lambda data: base64.b64encode(data).decode(),
    ],
)
def test_parquet_pictures_are_read_in_any_order_and_not_in_planning(tmp_path, monkeypatch, store):
    pictures = [None if n == 3 else store(png(n)) for n in range(200)]
    path = parquet(tmp_path / "rows.parquet", pictures, row_group_size=130)
    read, value = set(), ParquetReader.value
    monkeypatch.setattr(ParquetReader, "value", lambda *args: read.add(args[2]) or value(*args))
    tasks = {task.record["index"]: task for task in plan_sweep(None, None, path, None, {})[1]}
    assert read == {0} and "the media is empty" in tasks[3].record["error"]
    for n in 129, 0, 199, 130, 17, 16:
        assert tasks[n].inputs[0].portable().content.content == png(n)


def test_a_parquet_run_resumes_unless_a_picture_has_changed(shapes, tmp_path):
    def run(*numbers):
        path = parquet(tmp_path / "rows.parquet", [png(n) for n in numbers])
        return shapes.sweep(dataset=path, out=tmp_path / "run", **SMALL)

    first, grown = run(1, 200), run(1, 200, 1)
    assert [cell.timings for cell in grown[:2]] == [cell.timings for cell in first]
    assert grown[1].outputs[0].cumulative_logprob == pytest.approx(
        shapes.ask(png(200), "a", **SMALL).outputs[0].cumulative_logprob, abs=1e-4
    )
    assert grown[1].draw().getpixel((20, 20)) == (200, 0, 0)
    saved = [json.loads(line) for line in (tmp_path / "run" / "cells.jsonl").read_text().splitlines()]
    assert [r["media"][0]["sha256"] for r in saved] == [
        hashlib.sha256(png(n)).hexdigest() for n in (1, 200, 1)
    ]
    with pytest.raises(wb.InputError, match="img of row 2 has changed since"):
        run(1, 100, 1)


def test_a_hugging_face_dataset_keeps_its_order_and_its_class_names(tmp_path):
    import datasets

    features = datasets.Features(
        {"img": datasets.Image(), "label": datasets.ClassLabel(names=["cat", "dog"])}
    )
    columns = {"img": [{"bytes": png(n), "path": None} for n in range(3)], "label": [0, 0, 1]}
    dataset = datasets.Dataset.from_dict(columns, features).select([2, 0])
    dataset.to_parquet(tmp_path / "rows.parquet")
    for given in dataset, tmp_path / "rows.parquet", tmp_path:
        _, tasks = plan_sweep(None, "a", given, None, {"columns": {"expected": "label"}})
        assert [(t.inputs[0].content.content, t.record["expected"]) for t in tasks] == [
            (png(2), "dog"),
            (png(0), "cat"),
        ]
    with pytest.raises(wb.InputError, match="choose a split"):
        read_dataset(datasets.DatasetDict(test=dataset))


def test_a_workbook_reads_as_its_csv_does(tmp_path):
    table = pd.DataFrame({"Image": ["a.png", "b.png"], "Question": ["Où?", "b"], "Answer": ["None", 2]})
    table.to_excel(tmp_path / "rows.xlsx", index=False, startrow=2)
    rows = read_dataset(tmp_path / "rows.xlsx")
    assert [(r.names, r.prompt, r.expected) for r in rows] == [
        (("a.png",), "Où?", "None"),
        (("b.png",), "b", "2"),
    ]


@pytest.mark.parametrize(
    "picture",
    [
        Image.open(io.BytesIO(png(9))),
        ["a.png"],
        "a.png",
        {"bytes": png(9), "path": "gone.png"},
        {"bytes": None, "path": "a.png"},
        base64.b64encode(png(9)).decode(),
    ],
)
@pytest.mark.parametrize("name", ["img", "image"])
def test_a_column_of_pictures_is_read_whatever_its_name(tmp_path, picture, name):
    (tmp_path / "a.png").write_bytes(png(9))
    _, [task] = plan_sweep(None, None, [{"question": "a", name: picture}], None, {"media_root": tmp_path})
    assert wb.load_image(task.inputs[0].content).getpixel((0, 0)) == (9, 0, 0)


def test_several_columns_of_pictures():
    url = "https://example.com/a.png?w=640"
    assert read_dataset([{"question": "a", "img_url": url}])[0].media == (url,)
    [row] = read_dataset([{"question": "a", "image_2": "b.png", "image_1": "a.png", "image_3": None}])
    assert row.names == ("a.png", "b.png")
    pair = [{"question": "a", "left": "a.png", "right": "b.png"}]
    with pytest.raises(wb.InputError, match="left, right all hold pictures"):
        read_dataset(pair)
    assert read_dataset(pair, "media=right+left")[0].names == ("b.png", "a.png")
    assert "'depth' also holds" in read_dataset([{"image": "a.png", "depth": "b.png"}]).cautions[0]
    with pytest.raises(wb.InputError, match="names 'img', but the dataset has only question, left"):
        read_dataset(pair, {"media": "img"})


@pytest.mark.parametrize("start", ["", "data:image/png;base64,"])
def test_a_large_picture_in_a_tsv_file(tmp_path, start):
    data, limit = png(1) + bytes(200_000), csv.field_size_limit()
    path = written(tmp_path, "rows.tsv", f"question\timage\na\t{start}{base64.b64encode(data).decode()}\n")
    assert planned(path)[0]["media"][0]["sha256"] == hashlib.sha256(data).hexdigest()
    assert csv.field_size_limit() == limit


def test_a_row_may_repeat_a_stored_picture_by_its_index(tmp_path):
    first, second = (base64.b64encode(png(n)).decode() for n in (1, 2))
    text = f"index\tquestion\timage\n7\ta\t{first}\n8\tb\t{second}\n9\tc\t7\n"
    rows = read_dataset(written(tmp_path, "rows.tsv", text))
    assert [row.media for row in rows] == [(png(1),), (png(2),), (png(1),)]


def test_the_first_header_is_the_header(tmp_path):
    path = written(
        tmp_path, "rows.csv", "image,type,label\na.png,photo,cat\na.png,photo,box\na.png,photo,dog\n"
    )
    assert [row.columns["label"] for row in read_dataset(path)] == ["cat", "box", "dog"]


def test_quotes_within_a_cell_stay(tmp_path):
    text = 'prompt\tanswer\n"Stop" is on which sign?\t"EXIT"\n"Go is where?\there\n'
    rows = read_dataset(written(tmp_path, "rows.tsv", text))
    assert [(r.prompt, r.expected) for r in rows] == [
        ('"Stop" is on which sign?', "EXIT"),
        ('"Go is where?', "here"),
    ]


@pytest.mark.parametrize("text", ["café", "图中有几只猫？", "Что это?", "?!?! ±§¶ ~~~ ÀÉÎÕÜ ><><", "🙂🙂 é"])
def test_utf8_is_never_taken_for_another_encoding(tmp_path, text):
    assert read_dataset(written(tmp_path, "rows.csv", f"prompt\n{text}\n"))[0].prompt == text


def test_a_caption_is_not_a_video(tmp_path):
    (tmp_path / "a.png").write_bytes(png(0))
    written(tmp_path, "a.txt", "The freeway at night.")
    assert [row.names for row in read_dataset(tmp_path)] == [("a.png",)]


@pytest.mark.parametrize(
    ("answers", "read"),
    [
        ([2, 2, 3, 3], ["2", "2", "3", "3"]),
        ("['red', 'crimson']", ["red", "crimson"]),
        ("['red' 'crimson']", ["red", "crimson"]),
        ([{"answer": "red", "answer_id": 1}], ["red"]),
    ],
)
def test_accepted_answers(answers, read):
    [row] = read_dataset([{"prompt": "a", "answers": answers}])
    assert (row.expected, row.boxes) == (read, ())


def test_box_formats():
    rows = [{"prompt": "a", "bbox": [64, 48, 192, 144]}, {"prompt": "a", "bbox": "[[50, 50, 20, 20]]"}]
    with pytest.raises(wb.InputError, match=r"Row 2: .* give box_format='xywh'"):
        read_dataset(rows)
    assert [row.box for row in read_dataset(rows, box_format="xywh")] == [
        (64, 48, 256, 192),
        (50, 50, 70, 70),
    ]
    assert read_dataset(rows, box_format="cxcywh")[1].box == (40, 40, 60, 60)
    assert [row.error is None for row in read_dataset(rows, box_format="xyxy")] == [True, False]
    with pytest.raises(wb.InputError, match="no column holds boxes"):
        read_dataset([{"prompt": "a"}], box_format="xywh")


@pytest.mark.parametrize(
    "row",
    [
        {"A": "cat", "B": "dog", "C": "", "answer": "B"},
        {"options": ["A. cat", "B. dog"], "answer": "(b)"},
        {"options": "['cat', 'dog']", "answer": "dog"},
        {"option_1": "cat", "option_2": "dog", "answer": 2},
    ],
)
def test_multiple_choice(row):
    [record] = planned([{"question": "Which?", **row}])
    assert record["prompt"].startswith("Which?\nA. cat\nB. dog\n")
    assert (record["expected"], record["columns"]["options"]) == ("B", ["cat", "dog"])


def test_options_that_the_prompt_lays_out_or_that_have_positions():
    rows = [{"question": "Which?", "choices": ["cat", "dog"], "answer": n} for n in (1, 0)]
    assert [record["expected"] for record in planned(rows)] == ["B", "A"]
    with pytest.warns(UserWarning, match="positions from 0"):
        planned(rows[:1])
    [record] = planned([{"A": "cat", "B": "dog", "image": [], "answer": "dog"}], "{A} or {B}?")
    assert (record["prompt"], record["expected"]) == ("cat or dog?", "dog")


@pytest.mark.parametrize(
    "turns",
    [
        {"conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A cat"}]},
        {
            "messages": [
                {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]},
                {"role": "assistant", "content": "A cat"},
            ]
        },
    ],
)
def test_a_fine_tuning_row(turns):
    [row] = read_dataset([{"image": "a.png", **turns}])
    assert (row.names, row.prompt, row.expected) == (("a.png",), "What?", "A cat")


def test_the_magic_takes_the_reading_options():
    from workbench.flags import given
    from workbench.notebook.options import SWEEP, SWEEP_OPTIONS

    args = SWEEP.read("--columns media=img,expected=label --box-format xywh --media-root .", {})
    row = {"img": "a.png", "label": "cup", "bbox": [5, 5, 2, 3]}
    [record] = planned([row], "a", **given(args, SWEEP_OPTIONS))
    assert (record["expected"], record["expected_box"]) == ("cup", [5, 5, 7, 8])
