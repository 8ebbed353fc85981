"""The Study tab: in Chromium as a user meets it, and through its route for what no browser would send."""

import csv
import json
import shutil
from itertools import count

import httpx
import pandas as pd
import pytest

import workbench as wb
from tests.support.agreement import stats
from tests.support.scenes import find_task
from tests.webui.screen import expect

HOSTILE = "<img src=x onerror=alert(1)> **b** ${1} \\ \"'''</pre>"
BUDGETS = [4 * 28 * 28, 16 * 28 * 28]


@pytest.fixture
def data(tmp_path):
    """A folder with six scenes, and a table of their boxes as left, top, width and height."""
    (tmp_path / "data" / "images").mkdir(parents=True)
    with (tmp_path / "data" / "rows.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "question", "target"])
        for seed in range(6):
            picture, prompt, shape = find_task(seed, 224, 224)
            picture.save(tmp_path / "data" / "images" / f"{seed}.png")
            x1, y1, x2, y2 = shape.xyxy(224, 224)
            writer.writerow([f"images/{seed}.png", prompt, [x1, y1, x2 - x1, y2 - y1]])
    return tmp_path / "data"


def rows_of(table):
    return [row.locator("td").all_text_contents() for row in table.locator("tbody tr").all()]


def test_a_study_from_upload_to_table(shapes, screen, data, slowed, tmp_path):
    page, results = screen.page, screen.page.locator("#wb-study-results")
    summary, cases = page.locator("#wb-study .summary"), results.locator(".cases tr")
    screen.open_tab("Study")
    page.get_by_label("Add a folder").set_input_files(data)
    expect(summary).to_contain_text("media: image; prompt: question; copied to the table: target.")
    page.get_by_label("Box column").fill("target")
    page.get_by_label("Box column").press("Enter")
    expect(page.locator("#wb-study .problem")).to_contain_text("is empty as x1, y1, x2, y2")
    page.get_by_label("Box format").select_option("xywh")
    expect(summary).to_contain_text("box (xywh): target.")
    screen.set("Pixel budget", "4*28*28, 16*28*28", "#wb-study")

    slowed.hold()
    screen.press("Run the study")
    progress = page.locator("#wb-study-progress span")
    expect(progress).to_have_text("0 of 12 cells")
    screen.reload()
    expect(progress).to_have_text("0 of 12 cells")
    expect(page.get_by_label("Box column")).to_have_value("target")
    screen.press("Stop")
    expect(results).to_contain_text("Only 0 of 12 cells have finished.")
    screen.set("Pixel budget", "9*28*28", "#wb-study")  # a resumed run keeps its own
    slowed.hold()
    screen.press("Resume")
    expect(progress).to_have_text("0 of 12 cells")
    page.context.set_offline(True)
    expect(page.locator(".offline")).to_be_visible()
    slowed.release()
    page.context.set_offline(False)
    expect(cases).to_have_count(8)

    direct = shapes.sweep(
        dataset=data / "rows.csv", columns={"box": "target"}, box_format="xywh", max_pixels=BUDGETS
    )
    assert [(row[0], row[2]) for row in rows_of(results.locator(".means"))] == [
        (f"{row.max_pixels:,}", f"{row.iou:.3f} [{row.iou_low:.3f}, {row.iou_high:.3f}]")
        for row in direct.summary().itertuples()
    ]
    [test] = direct.compare("max_pixels").itertuples()
    assert rows_of(results.locator(".tests")) == [
        ["12,544", f"{test.difference:+.3f} [{test.low:+.3f}, {test.high:+.3f}]", f"{test.p:.2g}", "6"]
    ]
    assert screen.picture("#wb-study-results .wb-sweep-plots img").width > 500

    results.get_by_role("button", name="Worst cases").last.click()
    expect(cases).to_have_count(6)
    ranked = direct.df[direct.df["max_pixels"] == BUDGETS[1]].sort_values("iou", kind="stable")
    names = [media.removeprefix("images/") for media in ranked["media"]]
    assert cases.locator(".wb-side .wb-label:first-child b").all_text_contents() == names
    assert len(screen.pictures("#wb-study-results .cases img")) == 6

    with page.expect_download() as download:
        screen.press("Download the table")
    table = pd.read_csv(download.value.path())
    assert table["text"].tolist() == direct.df["text"].tolist()

    page.get_by_label("Score to show").select_option("pointing")
    expect(screen.script).to_contain_text("s.evaluate('pointing')")
    copied = screen.run_copied()
    with copied["llm"]:
        assert stats(copied["llm"]).visuals_encoded == 0
    assert copied["s"].df["text"].tolist() == table["text"].tolist()
    shown = cases.locator(".wb-side .wb-label:first-child b").all_text_contents()
    assert copied["cases"].df["media"].tolist() == [f"images/{name}" for name in shown]


def test_a_saved_run_opens_and_its_text_stays_text(shapes, screen, data, tmp_path):
    (data / "images" / "1.png").write_bytes(b"no picture")
    rows = [{"image": f"{n}.png", "prompt": HOSTILE, "expected": HOSTILE} for n in range(2)]
    with pytest.warns(UserWarning):
        saved = shapes.sweep(
            dataset=rows,
            media_root=data / "images",
            system=[HOSTILE, "b"],
            score={HOSTILE: "contains"},
            max_tokens=1,
            out=tmp_path / "<b>run",
        )
    page, results = screen.page, screen.page.locator("#wb-study-results")
    screen.open_tab("Study")
    page.get_by_label("Open a saved run").set_input_files(data)
    expect(screen.alert).to_contain_text("That folder has no run.json")
    page.get_by_label("Open a saved run").set_input_files(tmp_path / "<b>run")
    expect(results.locator(".cases .wb-asked")).to_have_text([HOSTILE] * 2)
    expect(page.locator("#wb-study-runs button")).to_have_text("1 <b>run")
    expect(results).to_contain_text("2 of 4 cells failed")
    assert rows_of(results.locator(".means"))[0][0] == HOSTILE
    results.get_by_role("button", name="Failed cells").first.click()
    expect(results.locator(".wb-failed")).to_have_count(1)
    assert [cell.error for cell in screen.run_copied()["cases"]] == [saved[2].error]
    page.get_by_label("Score to show").select_option("iou")
    expect(results.locator(".problem")).to_contain_text("needs an expected box")

    (data / "<i>.json").write_text(json.dumps([{"prompt": HOSTILE, HOSTILE: 1}]))
    page.get_by_label("Add files").set_input_files(data / "<i>.json")
    expect(page.locator("#wb-study .samples p")).to_have_text(HOSTILE)
    assert page.locator("img[src='x']").count() == 0


class Client:
    """Speaks to the panel as its page does."""

    numbers = count()

    def __init__(self, panel):
        self.url, self.key = panel.url, f"study-{next(self.numbers)}"

    def act(self, name, files=(), fields=(), **data):
        """The page's parts once all jobs have ended. `files` maps the names to send to the files."""
        stored = []
        for name_sent, path in dict(files).items():
            [found] = httpx.post(f"{self.url}gradio_api/upload", files={"files": path.read_bytes()}).json()
            stored.append({"stored": "/".join(found.split("/")[-2:]), "name": name_sent})
        fields = {f"study.{key}": text for key, text in ({"max_tokens": "1"} | dict(fields)).items()}
        action = {"id": str(next(self.numbers)), "name": f"study.{name}", "files": stored, "data": data}
        reply = self._sync(action=action | {"fields": fields})
        while reply["busy"]:
            reply = self._sync(digests={"": ""})
        return {part: html for part, (_, html) in reply["parts"].items()}

    def _sync(self, **message):
        return httpx.post(f"{self.url}sync", json={"visit": self.key, **message}, timeout=90).json()


def test_a_dataset_reaches_only_its_own_uploads(panel, data):
    private, table = data / "images" / "1.png", data / "rows.json"
    Client(panel).act("add", {"theirs.png": private})
    client = Client(panel)
    names = ["a.png", str(private), "../" * 20 + str(private), "theirs.png"]
    table.write_text(json.dumps([{"image": name, "prompt": "a"} for name in names]))
    page = client.act("add", {"rows.json": table, "a.png": data / "images" / "0.png"})
    assert "3 of 4 rows will fail" in page["study-dataset"] and page["study-dataset"].count("<img") == 1
    results = client.act("run")["study-results"]
    assert "3 of 4 cells failed" in results and results.count("<img") == 1

    field = page["study-dataset"].split('name="study.')[1].split('"')[0]
    for what, path in ("media_root", private.parent), ("media_root", ".."), ("dataset", table):
        page = client.act("choose", fields={field: str(path)}, what=what, field=f"study.{field}")
        assert (
            "was not uploaded" in page["study-dataset"] and "was not uploaded" in client.act("run")["notice"]
        )
    for name in "../escaped.png", str(data / "escaped.png"), "a\\..\\..\\escaped.png":
        assert "not a name inside" in client.act("add", {name: private})["notice"]


def test_a_saved_run_cannot_name_a_file_of_the_server(shapes, panel, data, tmp_path):
    shapes.sweep(data / "images" / "0.png", "a", max_tokens=1, out=(run := tmp_path / "run"))
    files = {name: run / name for name in ("run.json", "cells.jsonl")}
    # Its preview was not uploaded, and the picture that it names is on this machine.
    assert "Worst cases" in (results := Client(panel).act("add", files)["study-results"])
    assert "<img" not in results

    record = json.loads(files["cells.jsonl"].read_text())
    record["answer"]["previews"] = [str(next((run / "previews").iterdir()).with_suffix(""))]
    files["cells.jsonl"].write_text(json.dumps(record) + "\n")
    results = Client(panel).act("open", files)["study-results"]
    assert "it is damaged" in results and "<img" not in results

    files["cells.jsonl"].write_text(json.dumps(record | {"media": [1]}) + "\n")
    assert "is damaged" in Client(panel).act("open", files)["study-results"]


def test_a_run_keeps_its_files_and_takes_in_those_that_were_missing(panel, data, tmp_path):
    client, pictures = Client(panel), {f"images/{n}.png": data / "images" / f"{n}.png" for n in range(6)}
    late = {"images/5.png": pictures.pop("images/5.png")}
    client.act("add", {"rows.csv": data / "rows.csv", **pictures})
    page = client.act("run", fields={"fps": "2"})
    assert "1 of 6 cells failed" in page["study-results"]
    assert "fps: no effect" in page["study-results"]  # a warning from another thread
    folder = page["study-python"].split("wb.load_run(&#39;")[1].split("&#39;")[0]
    shutil.copytree(folder, tmp_path / "before")

    client.act("add", late)
    client.act("add", {"images/0.png": late["images/5.png"]})
    client.act("clear")
    page = client.act("resume", run=page["study-runs"].split('data-run="')[1].split('"')[0])
    before, after = wb.load_run(tmp_path / "before"), wb.load_run(folder)
    assert page["notice"] == "" and after.df["error"].isna().all()
    assert [cell.timings for cell in after[:5]] == [cell.timings for cell in before[:5]]


def test_the_word_default_stands_for_an_empty_box(panel, data):
    client = Client(panel)
    client.act("add", {"a.png": data / "images" / "0.png"})
    axes = {"system": "default\nBe brief.", "temperature": "default, 0.7", "top_p": "default, 0.5"}
    page = client.act("run", fields={"prompt": "a", "max_tokens": "1", "seed": "0,1,2"} | axes)
    table = wb.load_run(page["study-python"].split("out=&#39;")[1].split("&#39;")[0]).df
    assert len(table) == 24 and table["system"].isna().sum() == 12
    assert (set(table["temperature"]), set(table["top_p"])) == ({0, 0.7}, {1, 0.5})
    assert "stale" not in page["study-results"]
    assert "has changed since" in client.act("add", {"b.png": data / "images" / "1.png"})["study-results"]


def test_a_text_file_is_offered_as_the_table(panel, data):
    page = Client(panel).act("add", {"rows.txt": data / "rows.csv", "a.png": data / "images" / "0.png"})
    assert "rows.txt was not read" in page["notice"] and '<option value="rows.txt"' in page["study-dataset"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"max_pixels": "200,704"}, "Pixel budget: commas separate values, so write 200704"),
        ({"temperature": "0, hot"}, "Temperature is &#39;hot&#39;"),
        ({"seed": "1, 1"}, "Seed has 1 twice"),
        ({"score": "iou"}, "needs an expected box"),
        ({"json_schema": __file__}, "not valid JSON (Expecting value: line 1 column 1"),
        ({"prompt": ""}, "type one under Prompts"),
        ({"max_pixels": "3,136, 12,544"}, "write 3136 or else 3, 136"),
        ({"max_tokens": "1,024"}, "write 1024 or else"),
        ({"temperature": "0,7"}, "write 0.7 or else 0, 7"),
    ],
)
def test_a_refused_study_says_why_and_leaves_no_run(panel, data, fields, message):
    client = Client(panel)
    client.act("add", {"a.png": data / "images" / "0.png"})
    page = client.act("run", fields={"prompt": "a"} | fields)
    assert message in page["notice"] and "<button" not in page["study-runs"]
