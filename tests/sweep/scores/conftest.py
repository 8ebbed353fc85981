import json
from itertools import count
from pathlib import Path

import pytest

import workbench as wb

RELEASED = Path(__file__).parents[2] / "released" / "0.1.0" / "run"


@pytest.fixture
def made_up(tmp_path):
    """Opens a saved run of made-up cells. Each is a dict of its row, picture, budget and so on."""
    header = json.loads((RELEASED / "run.json").read_bytes())
    records = map(json.loads, (RELEASED / "cells.jsonl").read_bytes().splitlines())
    answer = next(record["answer"] for record in records if "answer" in record)
    answer |= {"boxes": [], "points": [], "previews": []}
    folders = (tmp_path / f"run{number}" for number in count())

    def record(index, row=None, picture=None, budget=1, boxes=(), points=(), text="", **more):
        row = index if row is None else row
        media = [{"name": "a.png", "sha256": str(row if picture is None else picture)}]
        regions = {
            "boxes": [{"label": "", "xyxy": box[:4], "logprob": box[4]} for box in boxes],
            "points": [{"label": "", "xy": point} for point in points],
        }
        answered = {} if "error" in more else {"answer": answer | regions | {"text": text}}
        asked = {"prompt": "q", "asked": {"max_pixels": budget}}
        return {"id": f"{index:x}", "index": index, "row": row, "media": media, **asked, **answered, **more}

    def load(cells):
        (folder := next(folders)).mkdir()
        shape = {"axes": ["row", "max_pixels"], "cells": len(cells)}
        (folder / "run.json").write_text(json.dumps(header | shape))
        lines = (json.dumps(record(index, **cell)) + "\n" for index, cell in enumerate(cells))
        (folder / "cells.jsonl").write_text("".join(lines))
        return wb.load_run(folder)

    return load
