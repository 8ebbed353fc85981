import json
import math
import random
from pathlib import Path

import pytest

import workbench as wb

LINES = Path(__file__).with_name("references.jsonl").read_bytes().splitlines()
REFERENCES = [json.loads(line) for line in LINES]  # see record.py
OPTIONS = {"options": ["a cat", "Two dogs", "3", "none of these"]}


def recorded(name):
    return [case[1:] for case in REFERENCES if case[0] == name]


@pytest.mark.parametrize("name", ["vqa", "anls", "relaxed", "choice", "yes_no"])
def test_a_text_score_equals_its_reference(name, made_up):
    cases = recorded(name)
    run = made_up([{"text": f" {text}", "expected": truth, "columns": OPTIONS} for text, truth, _ in cases])
    scores = [float(score) for *_, score in cases]
    assert len(cases) >= 300 and 0.15 < sum(scores) / len(scores) < 0.85
    assert list(run.evaluate(name).df[name]) == pytest.approx(scores, abs=1e-12)


def test_the_summary_has_popes_figures(made_up):
    run = made_up([{"text": text, "expected": truth} for text, truth, _ in recorded("yes_no")]).evaluate(
        "yes_no"
    )
    [row], [(*_, theirs)] = run.summary().to_dict("records"), recorded("pope")
    for ours, value in zip(
        ["yes_no", "precision", "recall", "f1", "yes_ratio"], theirs.values(), strict=True
    ):
        assert row[f"{ours}_low"] < row[ours] == pytest.approx(value) and row[ours] < row[f"{ours}_high"]
    assert any("count as yes without saying yes" in note for note in run.notes)


def test_pointing_equals_its_reference_and_no_point_is_a_miss(made_up):
    cases = recorded("pointing")
    cells = [{"points": [point], "expected_box": box} for point, box, _ in cases]
    run = made_up([*cells, {"expected_box": [0, 0, 9, 9]}]).evaluate()
    assert list(run.df["pointing"]) == [*(score for *_, score in cases), 0]
    assert run.worst(1)[0].scores["pointing"] == 0


@pytest.mark.parametrize(
    ("text", "expected", "exact", "inside"),
    [
        ("2", "2.0", 1, 1),
        ("1,000.", "1000", 1, 1),
        ("7", "007", 0, 0),
        ("12345678901234567890", "12345678901234567891", 0, 0),
        ("Yes, there is a dog.", "yes", 0, 1),
        ("Yes!", "yes", 0, 1),
        ("I know nothing", "no", 0, 0),
        ("There are 2.5 or 12, at -2", "2", 0, 0),
        ("I count 2.", "2.0", 0, 1),
        ("It is a Red  car", ["blue", "red car"], 0, 1),
        ("图中有一只猫。", "猫", 0, 1),
        ("red?</think>blue", "red", 0, 0),
    ],
)
def test_exact_match_and_contains(text, expected, exact, inside, made_up):
    [cell] = made_up([{"text": text, "expected": expected}]).evaluate("exact_match, contains")
    assert cell.scores == {"exact_match": exact, "contains": inside}


def test_where_mmmu_would_guess_only_a_plain_choice_counts(made_up):
    right, wrong = ["b", "**B**", "B) dogs", "two dogs."], ["dogs", "", "E", "b and more"]
    run = made_up([{"text": text, "expected": "B", "columns": OPTIONS} for text in right + wrong])
    assert list(run.evaluate().df["choice"]) == [1] * 4 + [0] * 4


def test_a_score_that_cannot_apply_says_so(made_up):
    run = made_up([{"text": "red", "expected": "red"}])
    for name, message in ("yes_no", "of yes or no"), ("box_f1", "expected box"), ("vq", "'vqa'"):
        with pytest.raises(wb.InputError, match=message):
            run.evaluate(name)
    with pytest.warns(UserWarning, match="fewer than four"):
        run.evaluate("vqa")
    with pytest.warns(UserWarning, match="'red' is none of A, B"):
        assert run.evaluate("choice")[0].scores == {}


def test_pycocotools_reads_the_export_and_matches_boxes_as_box_f1_does(made_up, tmp_path):
    coco, cocoeval = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    rng, cells, annotations = random.Random(0), [], []

    def box():
        x, y = rng.randrange(4), rng.randrange(3)
        return [x, y, x + rng.randint(3, 6), y + rng.randint(3, 6)]

    for image in range(300):
        truths = [box() for _ in range(rng.randint(1, 4))]
        boxes = [[*box(), -rng.random()] for _ in range(rng.randrange(5))]
        ids = {"image_id": image, "category_id": 7}
        cells.append({"boxes": boxes, "expected_box": truths, "columns": ids})
        for x1, y1, x2, y2 in truths:
            shape = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": 1, "iscrowd": 0}
            annotations.append({"id": len(annotations) + 1, **ids, **shape})
    truth = coco.COCO()
    truth.dataset = {"info": {}, "images": [{"id": n} for n in range(300)], "categories": [{"id": 7}]}
    truth.dataset["annotations"] = annotations
    truth.createIndex()
    run = made_up(cells).evaluate()
    found = truth.loadRes(str(run.to_coco(tmp_path / "boxes.json")))
    assert [a["score"] for a in found.anns.values()] == [math.exp(b[4]) for c in cells for b in c["boxes"]]
    judge = cocoeval.COCOeval(truth, found, "bbox")
    judge.params.iouThrs, judge.params.areaRng = [0.5], [[0, 1e10]]
    judge.evaluate()
    theirs = [2 * (e["dtMatches"] > 0).sum() / (len(e["dtIds"]) + len(e["gtIds"])) for e in judge.evalImgs]
    assert list(run.df["box_f1"]) == pytest.approx(theirs) and len(set(theirs)) > 5
    with pytest.raises(wb.InputError, match="one setting at a time"):
        run.join(run).to_coco(tmp_path / "twice.json")
    with pytest.raises(wb.InputError, match="needs an image_id"):
        made_up([{}]).to_coco(tmp_path / "none.json")
