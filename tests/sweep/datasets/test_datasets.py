import json
import shutil

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.support.scenes import find_task
from workbench.sweep.datasets.rows import read_dataset

BUDGET = 36 * 28 * 28
CLEAN = 'image,prompt,expected,x1,y1,x2,y2\na.png,"Où, ""là""?",red,10.5,20,1300,200\n'
SEMICOLONS = 'Image;PROMPT ;Expected;X1;Y1;X2;Y2\na.png;"Où, ""là""?";red;10,5;20;1 300,0;200\n'
AS_JSON = {"File Name": "a.png", "question": 'Où, "là"?', "answer": "red", "box": [10.5, 20, 1300, 200]}


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\n\n,,,,,,\n").encode(),
        CLEAN.replace("\n", ",,\n").encode(),
        CLEAN.replace("1300", '"1,300.0"').encode(),
        f"Image, and what to ask\n\n{CLEAN}".encode(),
        f"```csv\n{CLEAN}```\n".encode(),
        f"sep=;\n{SEMICOLONS}".encode(),
        SEMICOLONS.replace(";", "\t").encode(),
        f"# made by hand\n{json.dumps(AS_JSON)}\r\n\r\n".encode("utf-8-sig"),
        json.dumps([AS_JSON], indent=2).encode(),
    ],
)
def test_files_read_alike_however_they_were_saved(tmp_path, data):
    path = tmp_path / ("rows.jsonl" if b"{" in data else "rows.csv")
    path.write_bytes(data)
    [row] = read_dataset(path)
    assert (row.media, row.prompt) == ((str(tmp_path / "a.png"),), 'Où, "là"?')
    assert (row.expected, row.box, row.columns, row.error) == ("red", (10.5, 20, 1300, 200), {}, None)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a.png,What is it?\n", "no header with a 'media' or 'prompt' column"),
        (b"media,prompt\n", "no rows"),
        (b"media,prompt,Prompt\na,b,c\n", "two columns called 'prompt'"),
        (b'media,prompt\na.png,"What\nb.png,Who\n', "line 2: a quote opens and never closes"),
    ],
)
def test_an_unreadable_file_names_the_cause(tmp_path, data, message):
    (tmp_path / "rows.csv").write_bytes(data)
    with pytest.raises(wb.InputError, match=message):
        read_dataset(tmp_path / "rows.csv")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"media": "a.png", "box": "0.1 0.1 0.5 0.5"}, "in fractions"),
        ({"media": "a.png", "box": "1; 2; 1,300; 400"}, "thousands or decimals"),
        ({"media": "a.png", "box": "0; 0; 1.300; 400"}, "thousands or decimals"),
        ({"media": "a.png", "box": "0.100 0.100 1.000 0.500"}, "in fractions"),
        ({"media": "a.png", "box": "1, 2, 3"}, "not four numbers"),
        ({"media": "", "prompt": "a"}, "the media is empty"),
        ("a.png", "a str is not a row"),
    ],
)
def test_a_wrong_row_carries_its_error(row, message):
    assert message in read_dataset([row])[0].error


@pytest.mark.parametrize(
    ("expected", "read"),
    [
        ("[1, 2, 30, 40]", (None, (1, 2, 30, 40))),
        ("1 2 30 40", ("1 2 30 40", (1, 2, 30, 40))),
        (3.0, ("3", None)),
    ],
)
def test_the_expected_column_holds_an_answer_or_a_box(expected, read):
    [row] = read_dataset([{"prompt": "a", "expected": expected}])
    assert (row.expected, row.box) == read


def test_boxes_are_scored_and_bad_rows_fail_alone(shapes, rows):
    with rows.open("a") as file:
        file.write("gone.png,Find it.,1 2 30 40,\n0.png,Find it, please,1 2 30 40,x\n0.png,,,\n")
    with pytest.warns(UserWarning, match="3 of 7 cells failed"):
        sweep = shapes.sweep(dataset=rows, max_pixels=BUDGET)
    overlaps = []
    for seed in range(4):
        picture, prompt, shape = find_task(seed, 320, 240)
        box = shapes.ask(picture, prompt, max_pixels=BUDGET).boxes[0]
        overlaps.append(wb.iou(box, shape.xyxy(320, 240)))
        assert sweep.df["kind"][seed] == shape.kind
    assert list(sweep.df["iou"][:4]) == pytest.approx(overlaps)
    for cell, words in zip(sweep[4:], ["line 6: Cannot open", "line 7: more values", "line 8 has no prompt"]):
        assert words in cell.error
    [means] = sweep.summary().to_dict("records")
    assert (means["cells"], means["failed"], means["accuracy"]) == (7, 3, 1)
    assert means["iou"] == pytest.approx(sum(overlaps) / 4)


def test_exact_match_and_a_missing_box(shapes):
    picture, _, shape = find_task(3, 168, 168)
    asked = {"image": picture, "prompt": f"What color is the {shape.kind}?"}
    answers = [f" {shape.color.upper()}. ", "pink", ["pink", shape.color]]
    dataset = [*({**asked, "expected": answer} for answer in answers), {**asked, "box": [1, 1, 50, 50]}]
    assert [cell.scores for cell in shapes.sweep(dataset=dataset)] == [
        *({"exact_match": value} for value in (1, 0, 1)),
        {"iou": 0, "accuracy": 0},
    ]


def test_a_score_that_raises_loses_no_answer(shapes, rows):
    def short(cell):
        return len(cell.text) / (cell.media != ["1.png"])

    with pytest.warns(UserWarning, match="'short' is left empty.*ZeroDivisionError"):
        table = shapes.sweep(dataset=rows, score=short, max_pixels=BUDGET).df
    assert list(table["short"].isna()) == [False, True, False, False]
    assert table["short"][0] == len(table["text"][0]) and table["text"][1]


def test_prompts_are_templates_over_the_columns(shapes, rows):
    frame = pd.read_csv(rows).head(1).assign(image=str(rows.with_name("0.png")))
    templates = ['{prompt} As {"x": {y}}', "Find the {kind}."]
    sweep = shapes.sweep(dataset=frame, prompt=templates, max_tokens=1, max_pixels=BUDGET)
    _, prompt, shape = find_task(0)
    assert list(sweep.df["prompt"]) == templates
    assert [cell.question for cell in sweep] == [prompt + ' As {"x": {y}}', f"Find the {shape.kind}."]
    assert sweep[1].question in sweep[1].prompt


def test_a_folder_is_its_pictures_or_its_metadata(shapes, rows):
    folder = rows.parent
    shutil.copy(folder / "1.png", folder / "10")
    (folder / "._0.png").write_bytes(b"a resource fork")
    for _ in range(2):  # the second time, the run is inside the folder
        sweep = shapes.sweep(dataset=folder, prompt="a", max_tokens=1, max_pixels=BUDGET, out=folder / "run")
        assert list(sweep.df["media"]) == ["0.png", "1.png", "2.png", "3.png", "10"]
    rows.rename(folder / "metadata.csv")
    assert [row.prompt for row in read_dataset(folder)] == [find_task(seed)[1] for seed in range(4)]


def test_nan_is_an_empty_cell_and_never_reaches_the_saved_json():
    table = pd.DataFrame({"prompt": ["a", None], "expected": [None, "b"], "score": [float("nan"), 1]})
    records = [row | {"ids": np.array([1, np.inf]), "n": np.int64(3)} for row in table.to_dict("records")]
    first, second = read_dataset(records)
    assert (first.expected, second.prompt) == (None, None)
    assert first.columns == {"score": None, "ids": [1, None], "n": 3}


def test_a_template_never_reaches_the_model_unfilled_in_silence(shapes):
    dataset = [{"prompt": "a", "hint": "b"}, {"prompt": "c"}, {"prompt": "", "hint": "d"}]
    with pytest.warns(UserWarning) as said:
        sweep = shapes.sweep(dataset=dataset, prompt="{prompt}:{hint}:{hnit}", max_tokens=1)
    assert [cell.question for cell in sweep[:2]] == ["a:b:{hnit}", "c::{hnit}"]
    assert sweep[2].error == "Row 3 has no prompt: fill it in."
    assert any("gets {hnit} as written" in str(w.message) and w.filename == __file__ for w in said)


def test_a_box_in_thousandths_is_pointed_out(shapes, scene):
    with pytest.warns(
        UserWarning, match=r"row 1 reaches past its picture: \(100, 200, 900, 950\) on 640x480"
    ):
        sweep = shapes.sweep(scene[0], "a", expected=[100, 200, 900, 950], max_tokens=1, max_pixels=BUDGET)
    assert "reaches past" in sweep.notes[0]
    assert not shapes.sweep(scene[0], "a", expected=[0, 0, 641, 482], max_tokens=1, max_pixels=BUDGET).notes


@pytest.mark.parametrize("deep", ["[" * 100_000, "[" * 500 + "]" * 500], ids=["open", "closed"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("rows.jsonl", '{"prompt": "a"}\nDEEP\n{"prompt": "c"}\n'),
        ("rows.jsonl", '{"prompt": "a"}\n{"prompt": "b", "note": DEEP}\n{"prompt": "c"}\n'),
        ("rows.csv", "prompt,expected\na,\nb,DEEP\nc,\n"),
        ("rows.csv", "prompt,media\na,[]\nb,DEEP\nc,[]\n"),
    ],
)
def test_deep_nesting_fails_one_row(tmp_path, name, text, deep):
    (tmp_path / name).write_text(text.replace("DEEP", deep))
    rows = read_dataset(tmp_path / name)
    assert [(row.prompt, row.error is None) for row in rows] == [("a", True), (None, False), ("c", True)]
