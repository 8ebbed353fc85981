import csv
import io
import json
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from PIL import Image

import workbench as wb
from workbench.cli import main

BUDGETS = [4 * 28 * 28, 16 * 28 * 28]
HOSTILE = ["<script>alert(1)</script><img src=x>", "=1+1", " @SUM(A1)", "'quoted", '-$x^{$ 猫\r\n"y"']


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def hostile(shapes, tmp_path_factory):
    """Awkward text in every place that a user or a model can put it."""
    out = tmp_path_factory.mktemp("hostile")
    row = {"image": Image.new("RGB", (56, 56)), "expected": HOSTILE[0], "=column": HOSTILE[1]}
    shapes.sweep(dataset=[row], prompt=HOSTILE, max_tokens=[1, 2], score={HOSTILE[0]: lambda _: -1}, out=out)
    cells = [json.loads(line) for line in (out / "cells.jsonl").read_bytes().splitlines()]
    for cell in cells:
        cell["answer"]["text"] = cell["prompt"] + "!"
        cell["media"][0]["name"] = HOSTILE[0]
    (out / "cells.jsonl").write_text("\n".join(map(json.dumps, cells)))
    return wb.load_run(out)


def test_text_stays_text_in_every_view(hostile, tmp_path):
    saved = hostile.to_html(tmp_path / "page.html").read_bytes().decode()
    for markup in saved, hostile._repr_html_(), str(hostile.grid("prompt")), hostile[0]._repr_html_():
        page = Page(markup)
        assert "script" not in page.tags and HOSTILE[0] + "!" in page.text
        assert page.sources and all(source.startswith("data:image/") for source in page.sources)
    assert all(text.strip() + "!" in Page(saved).text for text in HOSTILE)


def test_csv_guards_formulas_and_loses_no_text(hostile, tmp_path):
    data = hostile.to_csv(tmp_path / "table.csv").read_bytes().decode("utf-8-sig")
    header, *body = csv.reader(io.StringIO(data, newline=""))
    unsafe = {cell for row in (header, *body) for cell in row if cell.lstrip().startswith(tuple("=+-@"))}
    assert {cell for cell in unsafe if not cell[1:].replace(".", "").isdigit()} == set()
    table = [dict(zip(header, row)) for row in body]
    assert [row["text"].removeprefix("'") for row in table] == list(hostile.df["text"])
    assert (table[0]["'=column"], table[0][HOSTILE[0]]) == ("'=1+1", "-1.0")


def test_the_plot_shows_the_means_and_their_intervals(shapes, rows):
    sweep = shapes.sweep(dataset=rows, max_pixels=BUDGETS, seed=range(3), temperature=1, max_tokens=30)
    by_seed = sweep.df.groupby(["max_pixels", "seed"])["iou"].mean().groupby("max_pixels")
    figure = sweep.plot()
    [line], [bars] = figure.axes[0].lines, figure.axes[0].collections
    assert list(line.get_xdata()) == BUDGETS and list(line.get_ydata()) == pytest.approx(list(by_seed.mean()))
    ends = [list(bar[:, 1]) for bar in bars.get_segments()]
    assert ends == sweep.summary()[["iou_low", "iou_high"]].to_numpy().tolist()
    assert all(low < high for low, high in ends) and figure._repr_png_()[0].startswith(b"\x89PNG")
    assert list(sweep.plot("accuracy", "image_tokens").axes[0].lines[0].get_xdata()) == [2, 12]
    with pytest.raises(wb.InputError, match="Did you mean 'iou'"):
        sweep.plot("ious")

    page = Page(str(sweep.grid(limit=6)))
    assert page.tags.count("img") == 6 and "These are 6 of 24 cells" in page.text
    assert all(cell.text in Page(sweep._repr_html_()).text for cell in sweep)


def test_a_run_that_has_no_cell_yet_still_shows(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "saved-v1" / "run.json", tmp_path)
    with pytest.warns(UserWarning, match="holds 0 of its 6 cells"):
        sweep = wb.load_run(tmp_path)
    assert sweep.df.empty and "Only 0 of 6" in sweep.to_html(tmp_path / "page.html").read_text("utf-8")


def test_the_command_runs_resumes_and_exports(shapes, scene, tmp_path, capsys):
    path, prompt, _ = scene
    out = ["--out", str(tmp_path / "run")]
    command = [
        "sweep",
        str(path),
        "--model",
        "shapes",
        "-p",
        prompt,
        "--max-pixels",
        "4*28*28,16*28*28",
        *out,
    ]
    assert main([*command, "--max-tokens", "30"]) == 0
    alone = shapes.ask(path, prompt, max_pixels=BUDGETS[1], max_tokens=30)
    assert alone.text in capsys.readouterr().out.splitlines()[2]
    assert main([*command, "--max-tokens", "30", "--max-tokens", "2"]) == 0
    assert main(["sweep", *out, "--csv", str(tmp_path / "t.csv"), "--html", str(tmp_path / "t.html")]) == 0
    assert len((tmp_path / "t.csv").read_bytes().splitlines()) == 5
    assert alone.text in Page((tmp_path / "t.html").read_text("utf-8")).text
    assert main([*command, "--max-tokens", "5"]) == 2
    assert "holds another sweep" in capsys.readouterr().err


def test_the_command_prints_what_its_output_cannot_encode(shapes, tmp_path, monkeypatch):
    shapes.sweep(None, ["杯", "é"], max_tokens=1, out=tmp_path)
    monkeypatch.setattr("sys.stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["sweep", "--out", str(tmp_path)]) == 0
    assert [line.split()[0] for line in out.buffer.getvalue().splitlines()[1:]] == [rb"\u676f", b"\xe9"]


def test_the_command_prints_a_datasets_means(rows, capsys):
    assert main(["sweep", "--dataset", str(rows), "--model", "shapes", "--max-pixels", "36*28*28"]) == 0
    header, values = (line.split() for line in capsys.readouterr().out.splitlines())
    assert dict(zip(header, values))["accuracy"] == "1.000"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give MEDIA"),
        (["gone.png", "-p", "a"], "gone.png"),
        (["-p", "a", "--top-p", "1,2"], "top_p=2"),
        ([".", "-p", "a"], "write --dataset ."),
        (["a.png", "--dataset", "rows.csv"], "Both MEDIA and --dataset"),
    ],
)
def test_the_command_refuses_before_it_loads_a_model(arguments, message, capsys):
    assert main(["sweep", "--model", "no/such-model!", *arguments]) == 2
    assert message in capsys.readouterr().err


def test_joined_runs_share_a_band_only_where_they_ask_the_same(shapes):
    red, blue = (Image.new("RGB", (56, 56), color) for color in ("red", "blue"))
    first, second = (
        shapes.sweep(
            dataset=[{"image": picture, "prompt": prompt} for picture, prompt in asked], max_tokens=1
        )
        for asked in ([(red, "a"), (red, "b"), (red, "c")], [(red, "a"), (blue, "b"), (red, "another")])
    )
    page = Page(str(first.join(second).grid()))
    assert page.tags.count("tr") == 1 + 5 and "another" in page.text
